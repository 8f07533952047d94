"""The one order in which files become a checkpoint, on one disk or on a disk for each node.

A marker, the data, a sync, the small files, the manifest, and only then the deletion of anything
older. Each rank writes its files. One leader for each disk publishes and deletes there.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

from anyshard.engine.commit import folder as folders
from anyshard.engine.commit.catalog import CheckpointInfo, committed_in, merge_disks
from anyshard.engine.commit.cleanup import Retention, clear_unfinished, prune
from anyshard.engine.commit.copy import replicate
from anyshard.engine.commit.root import Root, new_token
from anyshard.errors import CheckpointError, printable
from anyshard.format.limits import checked_manifest
from anyshard.format.manifest import DataFile, Manifest


class Transaction:
    """One checkpoint on its way into a root. `begin` makes it; its steps go in this order.

    The ranks write data files into `folder`, with `token` in their names. Then all call
    `gather_files`, `publish` and `prune`.
    """

    def __init__(self, root: Root, name: str, token: str) -> None:
        self.root, self.name, self.token = root, name, token
        self.folder = root.store.child(name)
        self.older: list[CheckpointInfo] = []  # what the root held before, newest first
        self.sequence = 0  # above that of every older checkpoint
        self._check_lock: Callable[[], None] | None = None  # on a leader that has the lock
        self._publishing = False  # this rank may have made the checkpoint visible
        self._committed = False  # every leader has

    def gather_files(self, mine: list[DataFile]) -> dict[str, DataFile]:
        """Collective: copy this rank's files to their replicas. Leaders get all files by path."""
        leaders = set(self.root.leaders)
        if self.root.replicas > 1 and len(leaders) > 1:
            replicate(self.root, self.folder, mine)
        gathered = self.root.team.all_gather(mine, list[DataFile], to=leaders)
        return {file.path: file for files in gathered for file in files}

    def publish(self, manifest: Manifest | None, extras: Mapping[str, bytes]) -> None:
        """Collective: commit. Leaders give the manifest and the small files, other ranks None."""
        team = self.root.team

        def publish_here() -> None:
            assert self._check_lock is not None and manifest is not None
            encoded = checked_manifest(manifest, extras)
            self.folder.sync("state")
            self.folder.sync()
            self._check_lock()
            team.watchdog.tick()  # raises on a thread that has been given up on
            self._publishing = True
            folders.publish(self.folder, extras, manifest, encoded)

        if self.root.is_leader:
            self.root.call(publish_here, "committing to")
        team.barrier()
        self._committed = True

    def prune(self, retention: Retention) -> list[str]:
        """Collective: delete the expired checkpoints, and return their names."""
        assert self._committed
        return prune(self.root, retention, fresh=self.name)

    def _open(self, locks: ExitStack, extras: Collection[str]) -> list[CheckpointInfo]:
        """On a leader: lock the root, and mark the folder as unfinished."""
        root = self.root
        self._check_lock = locks.enter_context(root.lock())
        found, links = root.catalog.scan(), root.links()
        clear_unfinished(root, [info for info in found if info.name not in links])
        replaced = next((info.summary for info in found if info.name == self.name), None)
        if replaced is not None and self.name in links:
            raise CheckpointError(
                f"{printable(self.folder.location)} is a link to a checkpoint elsewhere, which "
                "this save would replace. Remove the link, or save another step"
            )
        folders.begin(self.folder, self.token, extras, replaced)
        return committed_in(found)

    def _roll_back(self) -> None:
        """Collective: delete our files, unless some disk may have published and so needs them."""
        team = self.root.team
        if self._committed or team.watchdog.failure is not None or team.any(self._publishing):
            return
        if self._check_lock is not None:
            with suppress(OSError, CheckpointError):
                self.root.call(lambda: folders.abandon(self.folder, self.token), "cleaning")


@contextmanager
def begin(
    root: Root, name: str, extras: Collection[str], token: str | None = None, above: int = 0
) -> Iterator[Transaction]:
    """Collective: a transaction for the folder `name`. It holds the root's lock until it ends.

    An error on any rank is raised on all, and rolls back what is not yet published. `extras` are
    the files that will have no token in their names. The sequence will also exceed `above`.
    """
    team = root.team
    root.find_leaders()
    transaction = Transaction(root, name, token or new_token(team))
    with ExitStack() as locks:
        try:
            with team.together(meet_at_end=False):
                seen = []
                if root.is_leader:
                    seen = root.call(lambda: transaction._open(locks, extras), "preparing")
                kind = list[CheckpointInfo]
                transaction.older = older = team.all_reduce(seen, kind, merge_disks, kind)
                transaction.sequence = 1 + max([above, *(info.sequence for info in older)])
                yield transaction
        except CheckpointError:
            transaction._roll_back()
            raise
