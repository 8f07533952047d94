"""Prunes a run's root from outside the run."""

from typing import NamedTuple

from anyshard.engine.commit.catalog import CheckpointInfo
from anyshard.engine.commit.cleanup import Expiry, expire, lock_and_prune, report_disk
from anyshard.engine.commit.named import RunCatalog, without_repeats
from anyshard.engine.commit.reports import RootReport
from anyshard.engine.commit.root import Root
from anyshard.errors import CheckpointError, printable
from anyshard.ranks.team import Team
from anyshard.run.retention import Keep, expired, unknown_metric
from anyshard.storage import Location, open_store
from anyshard.storage.holds import HOLD, clear_dead_holds, is_held
from anyshard.tools.in_use import in_use
from anyshard.tools.ls import RunFolder, is_checkpoint, run_folders, scan_root


class Pruning(NamedTuple):
    """What was done to a root's folders, or in a dry run what would be."""

    root: str
    removed: list[RunFolder]
    kept: list[RunFolder]
    failed: list[RunFolder]  # should have been removed, and are still there
    shrunk: list[RunFolder]


def prune_run(location: Location, keep: Keep | None, dry_run: bool) -> Pruning:
    """Remove what a `Checkpointer` with this policy would, and what killed saves left.

    In a Lightning run, what ModelCheckpoint or a link refers to stays as well.
    """
    team, catalog = Team(), RunCatalog(open_store(location))
    where = printable(catalog.root.location)
    needed: dict[str, str] = {}

    def retention(checkpoints: list[CheckpointInfo]) -> Expiry:
        if problem := unknown_metric(keep, checkpoints):
            raise CheckpointError(f"in {where}, {problem}")
        expiry = expired(keep, without_repeats(checkpoints))
        due = [*expiry.expired, *expiry.shrunk]
        reasons = in_use(catalog, checkpoints) if due else {}
        if any(HOLD in path for path in catalog.listing):
            held = [name for name in due if is_held(catalog.root.child(name))]
            reasons |= dict.fromkeys(held, "a follower holds it")
        needed.update((name, reasons[name]) for name in due if name in reasons)
        return expiry._replace(
            expired=[name for name in expiry.expired if name not in reasons],
            shrunk=[name for name in expiry.shrunk if name not in reasons],
        )

    with team.together("prune"):
        if is_checkpoint(team, catalog.root):
            raise CheckpointError(f"{where} is one checkpoint. Give the run's root, which holds it")
        found = scan_root(team, catalog)
        root = Root(team, catalog)
        report = root.call(lambda: report_disk(catalog), "listing")
        decision = expire(root, RootReport.of_one(report), retention)
        names, shrunk = decision.pruned.expired, set(decision.to_shrink)
        leftovers = {info.name for info in found if info.is_leftover}
        remaining: set[str] = set()
        # A step that was saved again may still have the files that a follower was reading.
        is_untidy = any(info.unfinished for info in found) and not report.write_back
        if not dry_run and any(path.startswith(HOLD) for path in catalog.listing):
            root.call(lambda: clear_dead_holds(catalog.root), "pruning")
        if not dry_run and (names or leftovers or shrunk or is_untidy):
            names = lock_and_prune(root, retention)  # decided again, under the lock
            after = team.call(catalog.scan, f"listing {where}")
            leftovers -= {info.name for info in after if info.summary}  # these were being saved
            shrunk &= {info.name for info in after if info.summary and info.summary.weights_only}
            remaining = {info.name for info in after if info.summary or info.unfinished}
    before, going = run_folders(catalog.root, found), {*names, *leftovers}
    return Pruning(
        root=catalog.root.location,
        removed=[folder for folder in before if folder.name in going - remaining],
        kept=[
            folder._replace(problem=needed.get(folder.name, folder.problem))
            for folder in before
            if folder.name not in going and folder.name not in shrunk
        ],
        failed=[folder for folder in before if folder.name in going & remaining],
        shrunk=[folder for folder in before if folder.name in shrunk],
    )
