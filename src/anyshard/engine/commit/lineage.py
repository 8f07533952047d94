"""Orders checkpoints by their lineages: which supersede which, and what a new job continues.

Checkpoints are given newest first. A save's clock is above those of all that it supersedes, so one
pass in that order follows a lineage back through the checkpoints that are still there.
"""

import secrets
import time
from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from anyshard.engine.commit.catalog import CheckpointInfo
from anyshard.format.lineage import Lineage, Saves

# The most jobs that a manifest lists. Older ones are found through the manifests of these.
_MOST_PRESENT = 512
_MOST_ABSENT = 64  # they have no checkpoint in sight, but a disk that comes back may have one


def superseded(lineage: Lineage, checkpoints: Sequence[CheckpointInfo]) -> list[CheckpointInfo]:
    """The checkpoints that a save supersedes, after the save itself if it is among them."""
    saves = _history(lineage, checkpoints, with_rolled_back=True)
    return [info for info in checkpoints if _is_among(info, saves)]


def ancestors(lineage: Lineage, checkpoints: Sequence[CheckpointInfo]) -> list[CheckpointInfo]:
    """The same without those that were rolled back, which a run must not fall back to."""
    saves = _history(lineage, checkpoints, with_rolled_back=False)
    return [info for info in checkpoints if _is_among(info, saves)]


def heads(checkpoints: Sequence[CheckpointInfo]) -> list[CheckpointInfo]:
    """The checkpoints that no other supersedes. There is one for each lineage."""
    found: list[CheckpointInfo] = []
    saves: Saves = {}
    for info in checkpoints:
        if not _is_among(info, saves):
            found.append(info)
        _add(saves, info.lineage, with_rolled_back=True)
    return found


def newest(checkpoints: Sequence[CheckpointInfo]) -> CheckpointInfo:
    """The checkpoint that a root stands for: as a rule, the one that was saved last.

    If that save knew nothing of an unrelated, resumable one with a higher step, one was moved in.
    Going on from the lower would overwrite the other's checkpoints, so the higher is taken.
    """
    last = checkpoints[0]
    if not last.records_lineage:
        return last
    known = {*_history(last.lineage, checkpoints, with_rolled_back=True), *last.lineage.beside}

    def reach(head: CheckpointInfo) -> int:
        line = ancestors(head.lineage, checkpoints)
        return next((info.step for info in line if info.can_resume), -1)

    unknown = [head for head in heads(checkpoints) if known.isdisjoint(_jobs(head.lineage))]
    return max((head for head in unknown if reach(head) > last.step), key=reach, default=last)


def new_job(
    parent: CheckpointInfo | None,
    checkpoints: Sequence[CheckpointInfo],
    clock: int = 0,
    in_tier_only: Collection[str] = (),
) -> Lineage:
    """The lineage of a job that continues from `parent` or starts afresh, and has seen `clock`.

    If `parent` has been superseded, the job rolls back what came after it. That is not assumed if
    the run has branched since, because nothing says which branch the job was meant to replace.

    `in_tier_only` are the tokens that only a fast tier has. Hosts that come and go would fill it
    with abandoned branches, so all of those but the last are rolled back too.
    """
    job = secrets.token_hex(6)
    if parent is None:
        return _having_seen(Lineage(job, clock), checkpoints)
    before, ends = _history(parent.lineage, checkpoints, with_rolled_back=False), heads(checkpoints)
    above = [head for head in ends if parent in superseded(head.lineage, checkpoints)]
    last = above[0] if len(above) == 1 else parent
    left = _history(last.lineage, checkpoints, with_rolled_back=True)
    abandoned = [
        head.lineage
        for head in ends
        if head.token in in_tier_only
        and head.lineage.clock < parent.lineage.clock
        and not before.keys().isdisjoint(_jobs(head.lineage))
    ]
    for branch in abandoned[1:]:
        _add(left, branch, with_rolled_back=False)
    rolled_back = {name: end for name, end in left.items() if end > before.get(name, -1)}
    present = {info.lineage.job for info in checkpoints}
    lineage = Lineage(
        job,
        clock,
        ancestors=_shortened(before, present),
        rolled_back=_shortened(rolled_back, present),
        beside=parent.lineage.beside,
    )
    return _having_seen(lineage, checkpoints)


def likely_parent(step: int, checkpoints: Sequence[CheckpointInfo]) -> CheckpointInfo | None:
    """What a job that did not call `restore` is taken to continue, when it first saves `step`.

    That is the newest checkpoint that is not ahead of it, unless another lineage is nearer.
    """
    parent = next((info for info in checkpoints if info.step <= step), None)
    if parent is None or any(parent.step < head.step < step for head in heads(checkpoints)):
        return None
    return parent


def next_save(lineage: Lineage, checkpoints: Sequence[CheckpointInfo]) -> Lineage:
    """The lineage of a job's next save, which is the newest however wrong this host's time is."""
    seen = max([lineage.clock, *(info.lineage.clock for info in checkpoints[:1])])
    clock = max(seen + 1, time.time_ns() // 1000)
    return _having_seen(replace(lineage, clock=clock), checkpoints)


def _having_seen(lineage: Lineage, checkpoints: Sequence[CheckpointInfo]) -> Lineage:
    saves = _history(lineage, checkpoints, with_rolled_back=True)
    others = [info.lineage.job for info in checkpoints if not _is_among(info, saves)]
    return replace(lineage, beside=list(dict.fromkeys([*others, *lineage.beside]))[:_MOST_ABSENT])


def _jobs(lineage: Lineage) -> list[str]:
    return [lineage.job, *lineage.ancestors]


def _history(
    lineage: Lineage, checkpoints: Iterable[CheckpointInfo], with_rolled_back: bool
) -> Saves:
    saves: Saves = {}
    _add(saves, lineage, with_rolled_back)
    followed = {lineage.job}  # all saves of a job list the same others
    for info in checkpoints:
        if info.lineage.job not in followed and _is_among(info, saves):
            followed.add(info.lineage.job)
            _add(saves, info.lineage, with_rolled_back)
    return saves


def _add(saves: Saves, lineage: Lineage, with_rolled_back: bool) -> None:
    rolled_back = lineage.rolled_back if with_rolled_back else {}
    own = (lineage.job, lineage.clock)
    for job, clock in (own, *lineage.ancestors.items(), *rolled_back.items()):
        if clock > saves.get(job, -1):
            saves[job] = clock


def _is_among(info: CheckpointInfo, saves: Saves) -> bool:
    if not info.records_lineage:  # its clock is worked out anew each time
        return info.token in saves
    return info.lineage.clock <= saves.get(info.lineage.job, -1)


def _shortened(saves: Saves, present: set[str]) -> Saves:
    jobs = sorted(saves, key=saves.__getitem__, reverse=True)
    listed = [job for job in jobs if job in present][:_MOST_PRESENT]
    listed += [job for job in jobs if job not in present][:_MOST_ABSENT]
    return {job: saves[job] for job in listed}
