"""Which of a run's checkpoints are kept."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from anyshard.engine.commit.catalog import CheckpointInfo
from anyshard.engine.commit.cleanup import Expiry
from anyshard.engine.commit.lineage import ancestors
from anyshard.errors import log, printable, some
from anyshard.format.manifest import Best
from anyshard.run.best import ranked
from anyshard.run.checks import check_count


@dataclass(frozen=True, kw_only=True)
class Keep:
    """Which checkpoints a `Checkpointer` keeps. One stays if any of these rules keeps it.

    Args:
        last: Keep this many of the most recently saved.
        every: Keep those whose step is a multiple of this.
        best: The name of a metric given to `save`. Keep the `top` checkpoints by it.
        mode: "min" if lower values of the metric are better, "max" if higher ones are.
        top: How many of the best to keep.
        weights_every: Of those that no other rule keeps, shrink to their weights those whose step
            is a multiple of this. 1 keeps the weights of all. No run can resume from them.

    Example:
        >>> keep = anyshard.Keep(last=2, every=10_000, best="loss", top=3)
        >>> checkpoints = anyshard.Checkpointer("runs/first", keep=keep)
    """

    last: int = 1
    every: int | None = None
    best: str | None = None
    mode: Literal["min", "max"] = "min"
    top: int = 1
    weights_every: int | None = None

    def __post_init__(self) -> None:
        check_count("last", self.last)
        check_count("top", self.top)
        if self.every is not None:
            check_count("every", self.every)
        if self.weights_every is not None:
            check_count("weights_every", self.weights_every)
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


def unknown_metric(keep: Keep | None, checkpoints: Sequence[CheckpointInfo]) -> str | None:
    """Why the best cannot be told, as when its name is misspelt. Nothing is removed then."""
    known = sorted({metric for info in checkpoints for metric in info.metrics})
    if keep is None or keep.best is None or not checkpoints or keep.best in known:
        return None
    return (
        f"no checkpoint has the metric {printable(keep.best)} (they have: "
        f"{some(known) or 'none'}), so nothing was removed"
    )


def expired(
    keep: Keep | None, checkpoints: Sequence[CheckpointInfo], damaged: Collection[str] = ()
) -> Expiry:
    """The folders to remove and to shrink, given one lineage's checkpoints, newest first.

    One that is damaged or weights only takes no place among the kept, and stays until it is older
    than the last ones. After a roll-back the last ancestors stay too, since a restore falls back
    only to those.
    """
    if keep is None:
        return Expiry()
    bad = {*damaged, *(token for info in checkpoints for token in info.damaged)}
    readable = [info for info in checkpoints if info.whole and info.token not in bad]
    good = [info for info in readable if not info.weights_only]
    line = (
        {info.token for info in ancestors(checkpoints[0].lineage, checkpoints)} if good else set()
    )
    fallbacks = [info for info in good if info.token in line]
    last = [info.name for info in (*fallbacks[: keep.last], *good[: keep.last])]
    if len(good) < keep.last:
        return Expiry(counted=last)
    best: list[str] = []
    oldest = good[keep.last - 1].lineage.clock
    kept = {info.name for info in checkpoints if info.lineage.clock >= oldest}
    if keep.every is not None:
        kept.update(info.name for info in checkpoints if info.step % keep.every == 0)
    if keep.best is not None:
        rule = Best(keep.best, keep.mode)
        best = [info.name for info in ranked(rule, good)[: keep.top]]
        kept.update(info.name for info in ranked(rule, readable)[: keep.top])
    kept.update(best, last)
    others = [info for info in checkpoints if info.name not in kept]
    as_weights = [i for i in others if keep.weights_every and i.step % keep.weights_every == 0]
    return Expiry(
        expired=sorted({info.name for info in others} - {info.name for info in as_weights}),
        counted=[*best, *last],
        shrunk=[info.name for info in as_weights if not info.weights_only],
    )


def over_limit(limit: int | None, best: str, checkpoints: Sequence[CheckpointInfo]) -> Expiry:
    """The same under a trainer's total limit: `best` counts towards it, and the newest stays.

    One that is weights only does not count. It stays if it is the best, or among the recent.
    """
    whole = [info.name for info in checkpoints if info.can_resume]
    if limit is None or limit <= 0 or not whole:
        return Expiry()
    kept = {whole[0], best}.intersection(whole)
    for name in whole:
        if len(kept) < limit:
            kept.add(name)
    counted = sorted((name for name in whole if name in kept), key=lambda name: name != best)
    full_at = min(info.lineage.clock for info in checkpoints if info.name in whole[:limit])
    for info in checkpoints:
        is_recent = len(whole) < limit or info.lineage.clock > full_at
        if info.weights_only and (is_recent or info.name == best):
            kept.add(info.name)
    return Expiry([info.name for info in checkpoints if info.name not in kept], counted)


class RunRetention:
    """A Checkpointer's `keep`, held back where it looks like a mistake that would cost a run."""

    def __init__(self, keep: Keep | None) -> None:
        self._keep = keep
        self.restored = False
        self.saved: set[str] = set()  # the folders that this Checkpointer has written
        self.damaged: set[str] = set()  # the tokens that a restore has passed over
        self._warned: set[str] = set()

    @property
    def best(self) -> Best | None:
        keep = self._keep
        return None if keep is None or keep.best is None else Best(keep.best, keep.mode)

    def expired(self, checkpoints: list[CheckpointInfo]) -> Expiry:
        return self.expired_under(self._keep, checkpoints)

    def expired_under(self, keep: Keep | None, checkpoints: list[CheckpointInfo]) -> Expiry:
        has_metrics = any(info.metrics for info in checkpoints)
        if has_metrics and (problem := unknown_metric(keep, checkpoints)):
            self._warn_once(problem)
            return Expiry()
        later = {info.name for info in checkpoints if info.step > checkpoints[0].step}
        protected = set() if self.restored else later - self.saved
        if protected:
            self._warn_once(
                "the root holds later steps, and this run did not call `restore`. They are not "
                "pruned, but a save of the same step replaces one, and `restore` now takes this "
                "run's saves for the newest"
            )
        names, counted, shrunk = expired(keep, checkpoints, self.damaged)
        return Expiry(
            [name for name in names if name not in protected],
            counted,
            [name for name in shrunk if name not in protected],
        )

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning("%s", text)
