"""Which of a run's checkpoints are kept."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from anyshard.engine.commit.catalog import CheckpointInfo
from anyshard.errors import printable, some
from anyshard.run.checks import check_count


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
        if not isinstance(self.best, str | None):
            raise TypeError(f"Keep's `best` is the name of a metric, not {self.best!r}")
        if self.best is None and (self.mode, self.top) != ("min", 1):
            raise ValueError("Keep's `mode` and `top` describe `best`; give that too")


def as_policy(keep: int | Keep | None) -> Keep | None:
    if keep is None or isinstance(keep, Keep):
        return keep
    return Keep(last=check_count("keep", keep))


def unknown_metric(keep: Keep | None, saves: Sequence[CheckpointInfo]) -> str | None:
    """Why the best cannot be told, as when its name is misspelt. Nothing is removed then."""
    known = sorted({metric for save in saves for metric in save.metrics})
    if keep is None or keep.best is None or not saves or keep.best in known:
        return None
    return (
        f"no checkpoint has the metric {printable(keep.best)} (they have: "
        f"{some(known) or 'none'}), so nothing was removed"
    )


def doomed(
    keep: Keep | None, saves: Sequence[CheckpointInfo], damaged: Collection[str] = ()
) -> list[str]:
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
