"""Which of a run's checkpoints are kept."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from anyshard.engine.catalog import Save


@dataclass(frozen=True, kw_only=True)
class Keep:
    """Keep the `last` N checkpoints, those whose step is a multiple of `every`, and the best.

    `best` names a metric given to `save`; the `top` checkpoints with its lowest values are kept,
    or with `mode="max"` its highest.
    """

    last: int = 1
    every: int | None = None
    best: str | None = None
    mode: Literal["min", "max"] = "min"
    top: int = 1

    def __post_init__(self) -> None:
        for name in ("last", "top", *(["every"] if self.every is not None else [])):
            check_count(name, getattr(self, name))
        if self.mode not in ("min", "max"):
            raise ValueError(f"Keep's `mode` must be 'min' or 'max', not {self.mode!r}")


def as_policy(keep: int | Keep | None) -> Keep | None:
    if keep is None or isinstance(keep, Keep):
        return keep
    check_count("keep", keep)
    return Keep(last=keep)


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"`{name}` must be a whole number from {least}, not {value!r}")


def doomed(keep: Keep | None, saves: Sequence[Save], damaged: Collection[str] = ()) -> list[str]:
    """The folders to remove, given a root's saves from the newest on.

    A damaged save takes no place among the kept, and stays until it is older than the last ones.
    """
    if keep is None:
        return []
    bad = {*damaged, *(token for save in saves for token in save.damaged)}
    good = [save for save in saves if save.whole and save.token not in bad]
    if len(good) < keep.last:
        return []
    kept = {save.name for save in saves if save.sequence >= good[keep.last - 1].sequence}
    if keep.every is not None:
        kept.update(save.name for save in saves if save.step % keep.every == 0)
    if keep.best is not None:
        sign = 1 if keep.mode == "min" else -1
        scored = [
            (sign * value, save.sequence, save.name)
            for save in good
            if (value := save.metrics.get(keep.best)) is not None
        ]
        kept.update(name for _, _, name in sorted(scored)[: keep.top])
    return sorted({save.name for save in saves} - kept)
