"""What all ranks together find in a run's roots, and which checkpoints the run continues from."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from anyshard.engine.commit import folder as folders
from anyshard.engine.commit.catalog import (
    Catalog,
    CheckpointInfo,
    committed_in,
    merge_disks,
    step_of,
)
from anyshard.engine.commit.disks import MOST_SPLITS, Disks, find_disks, split_disks
from anyshard.engine.commit.lineage import ancestors, heads, new_job, newest, superseded
from anyshard.engine.commit.named import step_at_most
from anyshard.errors import CheckpointError, CorruptCheckpointError, log, printable, some
from anyshard.format.lineage import Lineage, TierNote
from anyshard.format.manifest import MANIFEST
from anyshard.format.schema import parse
from anyshard.ranks.team import Team
from anyshard.storage import Store, read_metadata

TIER_NOTE = "anyshard-tier.json"  # not hidden, so that `rm -r root/*` removes it too

_UNREADABLE = ("damaged", "denied")


class Survey(NamedTuple):
    """What a run's roots hold. Checkpoints come newest first.

    Attributes:
        checkpoints: All that are committed.
        line: The run's newest save and its ancestors.
        orphans: Those in a fast tier that are of a run which the durable root knows nothing of.
        in_tier_only: The tokens of all that the durable root lacks.
        clock: The highest that any save is known to have had.
        unreadable: The folders whose manifest no rank can read, and why.
        denied: Those of them that this user may not read.
        foreign: What other tools left in the root.
        unfinished: The folders that a save has begun, and that no disk has committed.
        disks: Which ranks see the same files in each root.
    """

    checkpoints: list[CheckpointInfo]
    line: list[CheckpointInfo]
    orphans: list[CheckpointInfo]
    in_tier_only: set[str]
    clock: int
    unreadable: dict[str, str]
    denied: list[str]
    foreign: list[str]
    unfinished: list[str]
    disks: Disks

    @property
    def resumable(self) -> list[CheckpointInfo]:
        """Those that a restore tries in turn."""
        return [info for info in self.line if not info.weights_only]

    @property
    def without_orphans(self) -> list[CheckpointInfo]:
        tokens = {info.token for info in self.orphans}
        return [info for info in self.checkpoints if info.token not in tokens]

    def continuing(self, parent: CheckpointInfo | None) -> Lineage:
        """The lineage of a job that goes on from `parent`, or starts afresh."""
        return new_job(parent, self.checkpoints, self.clock, self.in_tier_only)


class _View(NamedTuple):
    """What a leader sees in one root."""

    is_durable: bool
    checkpoints: list[CheckpointInfo]
    note: TierNote | None
    unreadable: dict[str, str]
    denied: list[str]
    foreign: list[str]
    unfinished: list[str]


def survey(
    team: Team, catalogs: Sequence[Catalog], disks: Disks | None = None, *, thorough: bool = False
) -> Survey:
    """Collective: what is in the roots, of which the last is durable. One rank looks on each disk.

    Only a `thorough` survey lists the data files, and so can say that a checkpoint is `whole`.
    Given the roots' `disks`, it takes one round as a rule.
    """
    roots = [catalog.root for catalog in catalogs]
    found = _survey(team, catalogs, disks or find_disks(team, roots), thorough)
    for _ in range(MOST_SPLITS):
        manifests = dict.fromkeys(f"{name}/{MANIFEST}" for name in found.unfinished)
        finer = split_disks(team, roots, found.disks, manifests) if manifests else found.disks
        if finer == found.disks:
            break
        found = _survey(team, catalogs, finer, thorough)
    if not thorough and _has_rival(found.without_orphans):
        return _survey(team, catalogs, found.disks, thorough=True)
    return found


def _survey(team: Team, catalogs: Sequence[Catalog], disks: Disks, thorough: bool) -> Survey:
    mine = disks.led_by(team.rank)
    views = team.call(
        lambda: [_look(catalogs[i], i == len(catalogs) - 1, thorough) for i in mine],
        f"listing {printable(catalogs[0].root.location)}",
    )
    return team.all_reduce(views, list[_View], partial(_combine, disks), Survey)


def _has_rival(checkpoints: list[CheckpointInfo]) -> bool:
    """Whether `newest` may prefer another lineage to the last save's, if that one is whole."""
    is_ahead = any(info.step > checkpoints[0].step for info in checkpoints)
    return is_ahead and len(heads(checkpoints)) > 1


def _combine(disks: Disks, by_rank: list[list[_View]]) -> Survey:
    views = [view for of_rank in by_rank for view in of_rank]
    checkpoints = merge_disks(view.checkpoints for view in views)
    durable = [info for view in views if view.is_durable for info in view.checkpoints]
    in_tier_only = {info.token for info in checkpoints} - {info.token for info in durable}
    # What the durable root cannot read, it may know.
    in_doubt = any(view.is_durable and view.unreadable for view in views)
    # A note does not outlive the checkpoints that were beside it: the root has been emptied.
    notes = [
        view.note.lineage
        for view in views
        if view.note and (durable or in_doubt or view.note.root_was_empty)
    ]
    note = max(notes, key=lambda lineage: lineage.clock, default=None)
    orphans = [] if in_doubt or not in_tier_only else _orphans(checkpoints, durable, note)
    others = [info for info in checkpoints if info not in orphans]
    readable = {info.name for info in others}
    unfinished = {name for view in views for name in view.unfinished} - readable
    return Survey(
        checkpoints=checkpoints,
        line=line_of(others, note),
        orphans=orphans,
        in_tier_only=in_tier_only,
        clock=max([0, *(x.clock for x in notes), *(info.lineage.clock for info in checkpoints)]),
        unreadable={n: why for v in views for n, why in v.unreadable.items() if n not in readable},
        denied=sorted({name for view in views for name in view.denied} - readable),
        foreign=sorted({name for view in views for name in view.foreign}),
        unfinished=sorted(unfinished, key=lambda name: step_of(name) or 0, reverse=True),
        disks=disks,
    )


def _look(catalog: Catalog, is_durable: bool, thorough: bool) -> _View:
    if not thorough:
        catalog.cache.folders.clear()  # so that the next save does not rely on an older look
        catalog = type(catalog)(catalog.root, brief=True)
    found = catalog.scan()
    foreign = [info.name for info in found if info.status == "foreign"]
    if not any(info.summary for info in found):
        foreign += _foreign_checkpoints(catalog.root)
    return _View(
        is_durable=is_durable,
        checkpoints=committed_in(found),
        note=read_tier_note(catalog) if is_durable else None,
        unreadable={info.name: info.problem for info in found if info.status in _UNREADABLE},
        denied=[info.name for info in found if info.status == "denied"],
        foreign=foreign,
        unfinished=[info.name for info in found if info.is_leftover],
    )


def read_tier_note(catalog: Catalog) -> TierNote | None:
    """The note in a root that has been listed, if it has one that can be read."""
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
    """Scratch disks outlive runs. A root that has forgotten a noted job is a new one."""
    known = [info.lineage for info in durable] + ([note] if note else [])
    jobs = {job for one in known for job in (one.job, *one.ancestors, *one.rolled_back)}
    forgotten = [i for i in checkpoints if jobs.isdisjoint([i.lineage.job, *i.lineage.ancestors])]
    orphans = {
        old.token
        for head in heads([info for info in forgotten if info.lineage.noted])
        for old in superseded(head.lineage, forgotten)
    }
    return [info for info in forgotten if info.token in orphans]


def resumable(checkpoints: list[CheckpointInfo], note: Lineage | None) -> list[CheckpointInfo]:
    return [info for info in line_of(checkpoints, note) if not info.weights_only]


def line_of(checkpoints: list[CheckpointInfo], note: Lineage | None) -> list[CheckpointInfo]:
    """The run's newest checkpoint and its ancestors. `note` is of a job with a fast tier."""
    if not checkpoints:
        return []
    last = checkpoints[0].lineage
    if note and note.ancestors and note.clock > last.clock:
        if last.job in note.beside or superseded(note, checkpoints):
            return ancestors(note, checkpoints)  # its saves are out of sight, but its choice stands
    return ancestors(newest(checkpoints).lineage, checkpoints)


def require_resumable(found: Survey, where: str) -> None:
    """Raise unless the run goes on from one of `found.resumable`, or has not begun."""
    require_newest(found, where)
    if not found.resumable:
        refuse_weights_only(found, where)


def refuse_weights_only(found: Survey, where: str) -> None:
    """For a root with nothing to resume from: raise if the run has left weights there."""
    if shrunk := [info.name for info in found.line if info.weights_only]:
        damage = "".join(f"; {why}" for why in list(found.unreadable.values())[:3])
        raise CheckpointError(
            f"the run in {printable(where)} has no checkpoint to resume from, and is not a fresh "
            f"run: what it has is weights only ({some(shrunk)}){damage}"
            f"{left_behind(found)}. To start a new run from those weights, choose an empty root, "
            'and call anyshard.load(path, {"model": model})'
        )


def require_newest(found: Survey, where: str) -> None:
    """Raise if the run's newest checkpoint may be out of reach, or only abandoned ones are left."""
    last = found.line[0].step if found.line else -1
    for name in found.denied:
        if step_at_most(name) > last:
            raise CheckpointError(
                f"{found.unreadable[name]}. It may be the newest checkpoint. Get permission to "
                "read it, or choose another by its step"
            )
    if not found.line and not found.unreadable and found.without_orphans:
        raise CorruptCheckpointError(
            f"the last saves of the run in {printable(where)} were only in a fast tier, and are "
            f"gone{left_behind(found)}"
        )


def left_behind(found: Survey) -> str:
    """For an error's end: the checkpoints that a restore takes only when it is asked to."""
    tokens = {info.token for info in found.line}
    others = [i.name for i in found.checkpoints if i.token not in tokens and not i.weights_only]
    if not others:
        return ""
    return (
        f". The run has not continued {some(others)}, so they are not resumed unless you choose "
        "one, with restore(state, step=...) or by its path"
    )


def announce(found: Survey, chosen: CheckpointInfo | None, where: str) -> None:
    """Warn of the other lineages beside the checkpoint that was taken, and of later weights."""
    if chosen in found.resumable[:1] and chosen != found.line[0]:
        later = found.line[: found.line.index(chosen)]
        log.warning(
            "passed over what is weights only in %s: %s. A save of the same step replaces one",
            printable(where),
            some(info.name for info in later),
        )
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
