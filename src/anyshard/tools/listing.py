"""A run's root from outside the run: what it holds, and pruning it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from anyshard.engine.commit.catalog import (
    Catalog,
    CheckpointInfo,
    FolderInfo,
    join,
    report,
    step_of,
)
from anyshard.engine.commit.transaction import Root
from anyshard.errors import CheckpointError, printable, some
from anyshard.format.manifest import MANIFEST, Summary
from anyshard.ranks.team import Team
from anyshard.run.retention import Keep, doomed, unknown_metric
from anyshard.storage import Location, Store, obstacle, open_store, split_location

Status = Literal["committed", "incomplete", "damaged", "unfinished", "foreign"]


class Row(NamedTuple):
    name: str
    step: int | None
    status: Status
    problem: str = ""
    summary: Summary | None = None
    nbytes: int = 0


class Pruning(NamedTuple):
    """What is, or would be, done to a root's folders."""

    removed: list[Row]
    kept: list[Row]
    failed: list[Row]


def _scan(team: Team, catalog: Catalog) -> list[FolderInfo]:
    where = printable(catalog.root.location)
    found = team.call(catalog.scan, f"listing {where}")
    if not found and not team.call(catalog.root.list, f"listing {where}"):
        why = obstacle(catalog.root) or "it is empty or does not exist"
        raise CheckpointError(f"there is no run at {where}: {why}")
    return found


def _is_checkpoint(team: Team, location: Location) -> bool:
    """A root that also holds a final save is still a root."""
    store = open_store(location)
    return team.call(lambda: MANIFEST in store.list() and not Catalog(store).names(), "listing")


def _rows(found: Sequence[FolderInfo]) -> list[Row]:
    """Committed checkpoints come last, from the oldest to the newest."""
    bad = {token for item in found if item.summary for token in item.summary.damaged}
    rows = []
    for item in found:
        name, summary, files = item.name, item.summary, item.files
        if summary is not None:
            row = Row(name, summary.step, "committed", "", summary, summary.nbytes)
            if lost := [path for path, size in summary.sizes().items() if files.get(path) != size]:
                why = f"{some(lost, 2)} missing here or of the wrong size"
                row = row._replace(status="incomplete", problem=why)
            elif summary.token in bad:
                row = row._replace(status="damaged", problem="a restore found it damaged")
        elif item.status == "damaged":
            row = Row(name, step_of(name), "damaged", item.problem)
        elif item.status == "foreign":
            row = Row(name, step_of(name), "foreign", "another tool wrote it")
        else:
            row = Row(name, step_of(name), "unfinished", "being saved, or left by a killed job")
        rows.append(row)
    return sorted(rows, key=lambda row: (row.summary.sequence if row.summary else 0, row.step or 0))


def list_run(location: Location) -> tuple[Store, list[Row]]:
    """A root and its checkpoints. Given one checkpoint, its parent and that alone."""
    team, catalog = Team(), Catalog(open_store(location))
    with team.together("ls"):
        if _is_checkpoint(team, location):
            parent, name = split_location(location)
            catalog = Catalog(open_store(parent), [name])
        return catalog.root, _rows(_scan(team, catalog))


def prune(location: Location, keep: Keep | None, dry_run: bool) -> Pruning:
    """Remove what a `Checkpointer` with this policy would, and what killed saves left."""
    team, catalog = Team(), Catalog(open_store(location))
    where = printable(catalog.root.location)
    names: list[str] = []

    def choose(saves: list[CheckpointInfo]) -> list[str]:
        if problem := unknown_metric(keep, saves):
            raise CheckpointError(f"in {where}, {problem}")
        names[:] = doomed(keep, saves)
        return names

    with team.together("prune"):
        if _is_checkpoint(team, location):
            raise CheckpointError(f"{where} is one checkpoint. Give the run's root, which holds it")
        found = _scan(team, catalog)
        choose(join([report(found)]))
        debris = [item.name for item in found if item.status == "debris" and item.unfinished]
        before, left = _rows(found), set[str]()
        if not dry_run and (names or debris):
            Root(team, catalog).prune(choose)  # which chooses again, under the root's lock
            after = team.call(catalog.scan, f"listing {where}")
            saved = {item.name for item in after if item.summary}
            debris = [name for name in debris if name not in saved]  # it was a save in flight
            left = {item.name for item in after if item.summary or item.unfinished}
    going = {*names, *debris}
    return Pruning(
        removed=[row for row in before if row.name in going - left],
        kept=[row for row in before if row.name not in going],
        failed=[row for row in before if row.name in going & left],
    )
