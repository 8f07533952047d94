"""The one order in which files become a checkpoint, on one disk or on a disk for each node.

A marker, the data, a check of its sizes, a sync, the small files, the manifest, and only then the
deletion of anything older. Each rank writes its files. One leader for each disk publishes and
deletes there.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import NamedTuple

from anyshard.engine.commit import folder as folders
from anyshard.engine.commit.catalog import CheckpointInfo, committed_in
from anyshard.engine.commit.cleanup import Commit, Retention, clear_unfinished, prune
from anyshard.engine.commit.copy import replicate
from anyshard.engine.commit.lineage import superseded
from anyshard.engine.commit.reports import DiskReport, RootReport, decide_for_disks
from anyshard.engine.commit.root import Root
from anyshard.errors import CheckpointError, log, printable, some
from anyshard.format.limits import checked_manifest
from anyshard.format.lineage import Lineage
from anyshard.format.manifest import DataFile, Manifest, file_sizes
from anyshard.storage import split_location

# Given what the root holds, newest first, the lineage of the new checkpoint. Only rank 0 asks.
ChooseLineage = Callable[[list[CheckpointInfo]], Lineage]


class Previous(NamedTuple):
    """The checkpoint that a save may take frozen files over from. See `format.manifest`."""

    name: str
    token: str
    frozen: str | None


class SaveOrder(NamedTuple):
    """How a new checkpoint stands to those that the root holds.

    Attributes:
        sequence: Above that of every other.
        previous: The newest checkpoint that it supersedes.
        damaged: The tokens that a restore has passed over, for as long as the root has them.
        shrinks: The checkpoint that it replaces, if it keeps that one's lineage as weights only.
    """

    lineage: Lineage
    sequence: int
    previous: Previous | None
    damaged: list[str]
    shrinks: CheckpointInfo | None


class Transaction:
    """One checkpoint on its way into a root. `begin` makes it; its steps go in this order.

    The ranks write data files into `folder`, with `token` in their names. Then all call
    `gather_files`, `publish` and `prune`.
    """

    order: SaveOrder

    def __init__(self, root: Root, name: str, token: str) -> None:
        self.root, self.name, self.token = root, name, token
        self.folder = root.store.child(name)
        self.committed = False  # every leader has published
        self.nbytes = 0  # the checkpoint's size, once it is committed
        self._replaced: str | None = None  # on a leader, the token of the save that was there
        self._dcp_files: list[str] = []  # on a leader, those of a DCP checkpoint that was there
        self._check_lock: Callable[[], None] | None = None  # on a leader that has the lock
        self._publishing = False  # this rank may have made the checkpoint visible

    def gather_files(self, mine: list[DataFile]) -> dict[str, DataFile]:
        """Collective: replicate and confirm this rank's files. Leaders get all files by path."""
        root = self.root
        replicas = replicate(root, self.folder, mine) if min(root.replicas, root.disks) > 1 else []
        sizes = file_sizes([*mine, *replicas])
        root.call(lambda: folders.confirm(self.folder, sizes), "checking the files in")
        gathered = root.team.all_gather_compressed(mine, list[DataFile], to=set(root.leaders))
        return {file.path: file for files in gathered for file in files}

    def publish(self, manifest: Manifest | None, extras: Mapping[str, bytes]) -> None:
        """Collective: commit. Leaders give the manifest and the small files, other ranks None."""
        team = self.root.team

        def publish_here() -> None:
            assert self._check_lock is not None and manifest is not None
            encoded = checked_manifest(manifest)
            self.folder.sync("state")
            self.folder.sync()
            self._check_lock()
            team.watchdog.tick()  # raises on a thread that has been given up on
            self._publishing = True
            folders.publish(self.folder, extras, manifest, encoded, self._dcp_files)

        if self.root.is_leader:
            self.root.call(publish_here, "committing to")
        self.nbytes = team.all_reduce(0 if manifest is None else manifest.nbytes, int, max, int)
        self.committed = True

    def prune(self, retention: Retention) -> list[str]:
        """Collective: delete the expired among the checkpoints that this one supersedes."""
        assert self.committed
        fresh = Commit(self.name, self.order.lineage, self._replaced)
        expired, others, _ = prune(self.root, retention, fresh)
        if others and self.order.shrinks is None:
            self.root.warn_once(
                "%s holds %s, which this run does not continue: they come from another root or "
                "job, or this run did not call `restore`. They are not pruned, but a save of the "
                "same step replaces one, and `restore` now takes this run's saves for the newest",
                printable(self.root.store.location),
                some(others),
            )
        return expired

    def _open(self, locks: ExitStack, extras: Collection[str]) -> DiskReport:
        """On a leader: lock the root, and mark the folder as unfinished."""
        root, catalog = self.root, self.root.catalog
        self._check_lock = locks.enter_context(root.lock())
        if (last_save := catalog.cache.last_save) is None:
            catalog.scan()
        else:
            catalog.update(again=[self.name])
            catalog.recheck([last_save.name])
        clear_unfinished(root)
        found = catalog.found
        catalog.forget(self.name)
        replaced = next((info.summary for info in found if info.name == self.name), None)
        if replaced is not None and self.name in catalog.links:
            raise CheckpointError(
                f"{printable(self.folder.location)} is a link to a checkpoint elsewhere, which "
                "this save would replace. Remove the link, or save another step"
            )
        self._replaced = None if replaced is None else replaced.token
        self._dcp_files = folders.begin(self.folder, self.token, extras, replaced, root.over_dcp)
        return DiskReport(committed_in(found), root.store.write_back)

    def _order(self, report: RootReport, choose: ChooseLineage, above: int) -> SaveOrder:
        """On rank 0, once it knows what all disks hold."""
        older = report.checkpoints
        lineage = choose(older)
        self._check_disks(self.root.whole_on_one_disk(older, lineage))
        if report.write_back:
            place = self.root.store.location  # saves to a folder each are warned of together
            _warn_of_write_back(place if self.name else split_location(place)[0])
        listed = {token for info in older for token in info.damaged}
        last = next(iter(superseded(lineage, older)), None)
        return SaveOrder(
            lineage=lineage,
            sequence=1 + max([above, *(info.sequence for info in older)]),
            previous=None if last is None else Previous(last.name, last.token, last.frozen),
            damaged=sorted(listed & {info.token for info in older}),
            shrinks=next((info for info in older if info.lineage is lineage), None),
        )

    def _check_disks(self, whole: list[CheckpointInfo]) -> None:
        """Warn that a root on one disk has become several, and refuse to replace what it held."""
        if not whole:
            return
        root, names = self.root, [info.name or self.folder.location for info in whole]
        apart = some(rank for rank, leader in enumerate(root.leaders) if leader != 0)
        change = (
            f"{printable(root.store.location)} is now on {root.disks} disks: rank {apart} cannot "
            f"see rank 0's files. It was on one when it got {some(names)}. If it is meant to be "
            "shared, a host lacks the mount, and new checkpoints are lost with that host"
        )
        if any(info.name == self.name for info in whole):
            raise CheckpointError(
                f"nothing was saved: {change}. Else delete {printable(self.folder.location)}, "
                "which this save would replace"
            )
        root.warn_once("%s. Those older ones are not pruned", change)

    def _roll_back(self) -> None:
        """Collective: delete our files, unless some disk may have published and so needs them."""
        team = self.root.team
        if self.committed or team.watchdog.failure is not None or team.any(self._publishing):
            return
        if self._check_lock is not None:
            with suppress(OSError, CheckpointError):
                self.root.call(lambda: folders.abandon(self.folder, self.token), "cleaning")


@cache
def _warn_of_write_back(location: str) -> None:
    log.warning(
        "%s is on a mount that uploads files after it reports them as synced, so a save that has "
        "ended can still be lost with this host. Checkpoints are pruned a save late. For saves "
        "that are durable, give the bucket's own URL",
        printable(location),
    )


@contextmanager
def begin(
    root: Root,
    name: str,
    extras: Collection[str],
    choose: ChooseLineage,
    *,
    token: str,
    above: int = 0,
) -> Iterator[Transaction]:
    """Collective: a transaction for the folder `name`. It holds the root's lock until it ends.

    An error on any rank is raised on all, and rolls back what is not yet published. `extras` are
    the files that will not have the `token` in their names. The sequence will also exceed `above`.
    """
    team = root.team
    root.find_leaders()
    transaction = Transaction(root, name, token)
    with ExitStack() as locks:
        try:
            with team.together(meet_at_end=False):
                seen = DiskReport()
                if root.is_leader:
                    seen = root.call(lambda: transaction._open(locks, extras), "preparing")
                order = partial(transaction._order, choose=choose, above=above)
                transaction.order = decide_for_disks(team, seen, order, SaveOrder)
                yield transaction
        except CheckpointError:
            transaction._roll_back()
            raise
