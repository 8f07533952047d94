"""Lists the checkpoint folders in a run's root, with the status of each."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from anyshard.engine.commit.catalog import Catalog, FolderInfo, committed_in, merge_disks
from anyshard.engine.commit.lineage import newest, superseded
from anyshard.engine.commit.named import RunCatalog, step_in
from anyshard.errors import CheckpointError, printable, some
from anyshard.format.manifest import MANIFEST, Summary
from anyshard.format.weights_only import STATE_IS_GONE, lacks_state
from anyshard.ranks.team import Team
from anyshard.run.best import find_best
from anyshard.storage import Location, Store, is_url, locate, obstacle, open_store, split_location

Status = Literal["committed", "incomplete", "damaged", "unfinished", "foreign"]


class RunFolder(NamedTuple):
    """One folder of a run, as `ls` and `prune` show it."""

    name: str
    path: str
    step: int | None
    status: Status
    problem: str  # why its status is not "committed", or why it is never pruned
    summary: Summary | None  # None if it has no readable manifest
    is_best: bool = False  # by the metric that the run was last saved under

    @property
    def nbytes(self) -> int:
        return self.summary.nbytes if self.summary else 0


def list_run(location: Location) -> tuple[str, list[RunFolder]]:
    """A root's location and its folders. Given one checkpoint, its parent and that alone."""
    team, catalog = Team(), RunCatalog(open_store(location))
    with team.together("ls"):
        if is_checkpoint(team, catalog.root):
            parent, name = split_location(location)
            one = Catalog(open_store(parent), [name])
            alone = run_folders(one.root, scan_root(team, one))
            return one.root.location, [folder._replace(is_best=False) for folder in alone]
        folders = run_folders(catalog.root, scan_root(team, catalog))
    links = {name: f"{link} links to it" for link, name in catalog.aliases.items()}
    noted = [f._replace(problem=f.problem or links.get(f.name, "")) for f in folders]
    return catalog.root.location, noted


def total_bytes(folders: Sequence[RunFolder]) -> int:
    """The size of the checkpoints together. Frozen weights that several share count once."""
    total, seen = 0, set()
    for folder in folders:
        total += folder.nbytes
        if folder.summary is None or folder.summary.frozen is None or is_url(folder.path):
            continue  # an object store has copies, not links
        store = open_store(folder.path)
        files = store.list() | {f"state/{name}": f for name, f in store.list("state").items()}
        for file in (files[f.path] for f in folder.summary.files if f.path in files):
            if file.stamp and (file.stamp, file.size) in seen:  # a hard link
                total -= file.size
            seen.add((file.stamp, file.size))
    return total


def is_checkpoint(team: Team, store: Store) -> bool:
    """Whether this is one checkpoint. A root that also holds a final save is still a root."""
    return team.call(
        lambda: MANIFEST in store.list(brief=True) and not Catalog(store).names(), "listing"
    )


def scan_root(team: Team, catalog: Catalog) -> list[FolderInfo]:
    """Look at every folder. A root with nothing at all in it is an error."""
    where = printable(catalog.root.location)
    found = team.call(catalog.scan, f"listing {where}")
    if not found and not team.call(catalog.root.list, f"listing {where}"):
        why = obstacle(catalog.root) or "it is empty or does not exist"
        raise CheckpointError(f"there is no run at {where}: {why}")
    return found


def run_folders(root: Store, found: Sequence[FolderInfo]) -> list[RunFolder]:
    """Folders with a manifest come last, from the oldest save to the newest, and by lineage."""
    bad = {token for info in found if info.summary for token in info.summary.damaged}
    checkpoints = merge_disks([committed_in(found)])
    clocks = {info.name: info.lineage.clock for info in checkpoints}
    own = (
        {i.name for i in superseded(newest(checkpoints).lineage, checkpoints)} if clocks else set()
    )
    best = find_best(None, checkpoints)
    folders = []
    for info in found:
        if info.is_vacant:
            continue
        step = info.summary.step if info.summary else step_in(info.name)
        status, problem = _status(info, bad)
        if status == "committed" and info.name not in own:
            problem = "of another lineage than the newest"
        path = locate(root, info.name)
        is_best = best is not None and best.name == info.name
        folders.append(RunFolder(info.name, path, step, status, problem, info.summary, is_best))
    return sorted(folders, key=lambda f: (f.name in own, clocks.get(f.name, -1), f.step or 0))


def _status(info: FolderInfo, damaged_tokens: set[str]) -> tuple[Status, str]:
    if (summary := info.summary) is not None:
        if lost := [path for path, size in summary.sizes().items() if info.files.get(path) != size]:
            if lacks_state(summary, lost):
                return "incomplete", STATE_IS_GONE
            return "incomplete", f"{some(lost, 2)} missing here or of the wrong size"
        if summary.token in damaged_tokens:
            return "damaged", "a restore found it damaged"
        return "committed", ""
    if info.status in ("damaged", "denied"):
        return "damaged", info.problem
    if info.status == "foreign":
        return "foreign", "another tool wrote it"
    return "unfinished", "being saved, or left by a killed job"
