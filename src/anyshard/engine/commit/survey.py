"""What all ranks together find in a run's roots, and which checkpoints the run continues from."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from anyshard.engine.commit import folder as folders
from anyshard.engine.commit.catalog import (
    Catalog,
    CheckpointInfo,
    committed_in,
    merge_disks,
    step_of,
)
from anyshard.engine.commit.lineage import ancestors, heads, superseded
from anyshard.errors import CheckpointError, CorruptCheckpointError, log, printable, some
from anyshard.format.lineage import UNKNOWN_JOB, Lineage, TierNote
from anyshard.format.manifest import MANIFEST
from anyshard.format.schema import parse
from anyshard.ranks.team import Team
from anyshard.storage import Store, read_metadata

TIER_NOTE = f"{folders.SCRATCH}in-fast-tier"


class Survey(NamedTuple):
    """What a run's roots hold. Checkpoints come newest first.

    Attributes:
        checkpoints: All that are committed.
        resumable: The run's newest save and its ancestors, which a restore tries in turn.
        orphans: Those in a fast tier that are of a run which the durable root knows nothing of.
        clock: The highest that any save is known to have had.
        unreadable: The folders whose manifest no rank can read, and why.
        denied: Those of them that this user may not read.
        foreign: What other tools left in the root.
    """

    checkpoints: list[CheckpointInfo]
    resumable: list[CheckpointInfo]
    orphans: list[CheckpointInfo]
    clock: int
    unreadable: dict[str, str]
    denied: list[str]
    foreign: list[str]

    @property
    def without_orphans(self) -> list[CheckpointInfo]:
        tokens = {info.token for info in self.orphans}
        return [info for info in self.checkpoints if info.token not in tokens]


class _View(NamedTuple):
    """What one rank sees."""

    roots: list[list[CheckpointInfo]]  # the durable root's come last
    note: TierNote | None
    unreadable: dict[str, str]
    denied: list[str]
    foreign: list[str]


def survey(team: Team, catalogs: Sequence[Catalog]) -> Survey:
    """Collective: what is in the roots, of which the last is durable.

    One rank looks for each distinct view of them.
    """
    activity = f"listing {catalogs[0].root.location}"
    key = team.call(lambda: " ".join(catalog.fingerprint() for catalog in catalogs), activity)

    def look(_: str) -> _View:
        return team.call(lambda: _look(catalogs), activity)

    views = list(team.all_gather_unique([key], look, _View).values())
    checkpoints = merge_disks(found for view in views for found in view.roots)
    durable = [info for view in views for info in view.roots[-1]]
    # A note does not outlive the checkpoints that were beside it: the root has been emptied.
    notes = [v.note.lineage for v in views if v.note and (durable or v.note.root_was_empty)]
    note = max(notes, key=lambda lineage: lineage.clock, default=None)
    readable = {info.name for info in checkpoints}
    unreadable = {n: why for v in views for n, why in v.unreadable.items() if n not in readable}
    orphans = _orphans(checkpoints, durable, note)
    found = Survey(
        checkpoints=checkpoints,
        resumable=[],
        orphans=orphans,
        clock=max([0, *(x.clock for x in notes), *(info.lineage.clock for info in checkpoints)]),
        unreadable=unreadable,
        denied=sorted({name for view in views for name in view.denied} - readable),
        foreign=sorted({name for view in views for name in view.foreign}),
    )
    return found._replace(resumable=_resumable(found.without_orphans, note))


def _look(catalogs: Sequence[Catalog]) -> _View:
    scans = [catalog.scan() for catalog in catalogs]
    found = [info for scan in scans for info in scan]
    foreign = [info.name for info in found if info.status == "foreign"]
    for catalog, scan in zip(catalogs, scans, strict=True):
        if not any(info.summary for info in scan):
            foreign += _foreign_checkpoints(catalog.root)
    return _View(
        roots=[committed_in(scan) for scan in scans],
        note=read_tier_note(catalogs[-1]),
        unreadable={f.name: f.problem for f in found if f.status in ("damaged", "denied")},
        denied=[info.name for info in found if info.status == "denied"],
        foreign=foreign,
    )


def read_tier_note(catalog: Catalog) -> TierNote | None:
    """The note in a root that has been listed. Without one, a fast tier's saves are only kept."""
    if TIER_NOTE in catalog.listing:
        with suppress(FileNotFoundError, PermissionError, CorruptCheckpointError):
            return parse(read_metadata(catalog.root, TIER_NOTE), TierNote, TIER_NOTE)
    return None


def _foreign_checkpoints(root: Store, depth: int = 2) -> list[str]:
    """Checkpoints under names other than ours."""
    found = []
    for name, item in root.list(brief=True).items():
        if not item.is_folder:
            if name == MANIFEST or folders.looks_like_checkpoint(name):
                found.append(name)
        elif depth and step_of(name) is None and not name.startswith("."):
            with suppress(PermissionError):  # such as a new volume's lost+found
                inside = _foreign_checkpoints(root.child(name), depth - 1)
                found += [f"{name}/{first}" for first in inside[:1]]
    return found


def _orphans(
    checkpoints: list[CheckpointInfo], durable: list[CheckpointInfo], note: Lineage | None
) -> list[CheckpointInfo]:
    """Scratch disks outlive runs. What descends from no job that the root knows is a past run's."""
    tokens = {info.token for info in durable}
    if all(info.token in tokens for info in checkpoints):
        return []
    known = [info.lineage for info in durable] + ([note] if note else [])
    jobs = {job for one in known for job in (one.job, *one.ancestors, *one.rolled_back)}
    return [
        info
        for info in checkpoints
        if info.lineage.job != UNKNOWN_JOB
        and info.token not in tokens
        and jobs.isdisjoint([info.lineage.job, *info.lineage.ancestors])
    ]


def _resumable(checkpoints: list[CheckpointInfo], note: Lineage | None) -> list[CheckpointInfo]:
    if not checkpoints:
        return []
    newest = checkpoints[0].lineage
    if note is not None and note.clock > newest.clock:
        # The newest save is in a tier that we do not have. What it left behind stays so.
        if superseded(note, checkpoints):
            newest = note
    return ancestors(newest, checkpoints)


def require_resumable(found: Survey, where: str) -> None:
    """Raise if the run's newest checkpoint may be out of reach, or only abandoned ones are left."""
    last = found.resumable[0].step if found.resumable else -1
    for name in found.denied:
        if (step_of(name) or 0) > last:
            raise CheckpointError(
                f"{found.unreadable[name]}. It may be the newest checkpoint. Get permission to "
                "read it, or choose another by its step"
            )
    if not found.resumable and not found.unreadable and found.without_orphans:
        raise CorruptCheckpointError(
            f"the last saves of the run in {printable(where)} were only in a fast tier, and are "
            f"gone{left_behind(found)}"
        )


def left_behind(found: Survey) -> str:
    """For an error's end: the checkpoints that a restore takes only when it is asked to."""
    tokens = {info.token for info in found.resumable}
    others = [info.name for info in found.checkpoints if info.token not in tokens]
    if not others:
        return ""
    return (
        f". The run has not continued {some(others)}, so they are not resumed unless you choose "
        "one, with restore(state, step=...) or by its path"
    )


def announce(found: Survey, chosen: CheckpointInfo | None, where: str) -> None:
    """Warn of the other lineages beside the checkpoint that was taken."""
    if orphans := [info.name for info in found.orphans if info != chosen]:
        log.warning(
            "the fast tier holds %s of a run that %s knows nothing of, as after that root "
            "was deleted. They are not pruned. Resume one with restore(state, step=...), or "
            "delete them",
            some(orphans),
            printable(where),
        )
    if chosen is None or len(found_heads := heads(found.without_orphans)) < 2:
        return
    others = [
        head.name
        for head in found_heads
        if head != chosen and chosen not in superseded(head.lineage, found.checkpoints)
    ]
    log.warning(
        "the checkpoints of %s are of %d lineages, as after a folder was moved in or a run has "
        "branched. Taking %s. %s, and what only they continue, are not pruned, but a save of the "
        "same step replaces one. Choose one with restore(state, step=...), or delete them",
        printable(where),
        len(found_heads),
        printable(chosen.name),
        some(others or [head.name for head in found_heads]),
    )
