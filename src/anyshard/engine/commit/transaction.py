"""The one order in which a checkpoint becomes real, on one disk or on a disk for each node.

Marker, data, sync, extras, manifest, and only then the deletion of anything older. Each disk has
one keeper, the only rank that commits or deletes there.
"""

import logging
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import NamedTuple

from anyshard.engine.commit import folder as folders
from anyshard.engine.commit.catalog import Catalog, CheckpointInfo, FolderInfo, join, report
from anyshard.engine.commit.copy import copy_files
from anyshard.engine.read.fetch import Fetcher
from anyshard.errors import CheckpointError, printable, some
from anyshard.format.manifest import DataFile, Manifest
from anyshard.ranks.team import Team
from anyshard.storage import Store
from anyshard.storage.lock import busy

log = logging.getLogger("anyshard")

_PROBE = f"{folders.SCRATCH}probe-"
_PROBE_ROUNDS = 20


class Begun(NamedTuple):
    """A save that may now write its files."""

    name: str
    folder: Store
    token: str
    older: list[CheckpointInfo]  # what the root held before, newest first

    @property
    def sequence(self) -> int:
        return 1 + max((save.sequence for save in self.older), default=0)


class Content(NamedTuple):
    """What a keeper publishes."""

    manifest: Manifest
    extras: Mapping[str, bytes]


class Root:
    """A place that the team commits checkpoints to."""

    def __init__(
        self, team: Team, catalog: Catalog, replicas: int = 1, quiet: bool = False
    ) -> None:
        """`quiet`: having fewer disks than `replicas` is to be expected."""
        self._replicas, self._quiet = replicas, quiet
        self.team, self.catalog, self.store = team, catalog, catalog.root
        self.leaders: list[int] = []  # for each rank, the keeper of the disk that it sees

    @property
    def is_leader(self) -> bool:
        return self.leaders[self.team.rank] == self.team.rank

    def probe(self) -> None:
        """Collective: find out which ranks see the same disk, whatever their paths or hosts."""
        team = self.team
        if not self.leaders:
            self.leaders = self._find_keepers() if team.size > 1 else [0]
            disks = len(set(self.leaders))
            if disks < self._replicas and team.rank == 0 and not self._quiet:
                where = printable(self.store.location)
                log.warning(
                    "%s is on %d disk(s), too few for %d replicas", where, disks, self._replicas
                )

    def _find_keepers(self) -> list[int]:
        """Ranks that read the same claim in a probe file share a disk.

        Another job's `_tidy` may delete the file between two claims, and one disk then looks like
        two. A new file has a new round's text, so several disks count once a round repeats them.
        """
        team, doing = self.team, self._at("probing")
        path, mine = _PROBE + _new_token(team), f"{team.rank}/"
        winner, before = None, None
        try:
            for number in range(_PROBE_ROUNDS):
                winner = team.call(partial(self.store.claim, path, f"{mine}{number}"), doing)
                disks = team.all_gather(winner or self.store.location, str)
                if len(set(disks)) == 1 or disks == before:
                    lowest: dict[str, int] = {}
                    return [lowest.setdefault(disk, rank) for rank, disk in enumerate(disks)]
                before = disks
            raise busy(self.store.location)
        finally:
            if winner and winner.startswith(mine) and team.watchdog.failure is None:
                with suppress(OSError, CheckpointError):  # the next save clears it
                    team.call(lambda: self.store.delete(path), doing)

    def commit(
        self,
        name: str,
        extras: Collection[str],
        write: Callable[[Begun], list[DataFile]],
        describe: Callable[[Begun, list[DataFile]], Content],
        *,
        token: str | None = None,
        doomed: Callable[[list[CheckpointInfo]], Collection[str]] = lambda _: (),
    ) -> None:
        """Collective. Every rank `write`s; leaders `describe` the result and prune the `doomed`."""
        team = self.team
        self.probe()
        token = token or _new_token(team)
        folder, keeper = self.store.child(name), self.is_leader
        with ExitStack() as stack:
            published = False
            check_lock: Callable[[], None] | None = None

            def begin() -> list[CheckpointInfo]:
                nonlocal check_lock
                check_lock = stack.enter_context(self.store.lock(team.watchdog.timeout * 0.7))
                found, links = self.catalog.scan(), self._links()
                self._clear_debris([f for f in found if f.name not in links])
                replaced = next((f.summary for f in found if f.name == name), None)
                if replaced is not None and name in links:
                    raise CheckpointError(
                        f"{printable(folder.location)} is a link to a checkpoint elsewhere, which "
                        "this save would replace. Remove the link, or save another step"
                    )
                folders.begin(folder, token, extras, replaced)
                return report(found)

            def publish(content: Content) -> None:
                nonlocal published
                assert check_lock is not None
                folder.sync("state")
                folder.sync()
                check_lock()
                team.watchdog.tick()
                published = True
                folders.publish(folder, content.extras, content.manifest)

            try:
                with team.together():
                    seen = team.call(begin, self._at("preparing")) if keeper else []
                    begun = Begun(
                        name,
                        folder,
                        token,
                        team.all_reduce(seen, list[CheckpointInfo], join, list[CheckpointInfo]),
                    )
                    mine = write(begun)
                    self._replicate(folder, mine)
                    written = team.all_gather(mine, list[DataFile], to=set(self.leaders))
                    if keeper:
                        content = describe(begun, [file for files in written for file in files])
                        team.call(lambda: publish(content), self._at("committing to"))
            except CheckpointError:
                # With several disks, another one may have committed, and it needs our files.
                if team.watchdog.failure is None and not team.any(published) and check_lock:
                    with suppress(OSError, CheckpointError):
                        team.call(lambda: folders.abandon(folder, token), self._at("cleaning"))
                raise
            self._tidy(name, doomed)

    def prune(self, doomed: Callable[[list[CheckpointInfo]], Collection[str]]) -> None:
        """Collective: clear debris and remove the doomed, outside a save."""
        self.probe()
        with ExitStack() as stack:
            if self.is_leader:
                lock = self.store.lock(self.team.watchdog.timeout * 0.7)
                self.team.call(lambda: stack.enter_context(lock), self._at("locking"))
            self._tidy(None, doomed)

    def _replicate(self, folder: Store, mine: list[DataFile]) -> None:
        """Ranks on the next disks in the ring fetch this rank's files."""
        team, disks = self.team, sorted(set(self.leaders))
        if min(self._replicas, len(disks)) == 1:
            return
        ranks: dict[int, list[int]] = {keeper: [] for keeper in disks}
        for rank, keeper in enumerate(self.leaders):
            ranks[keeper].append(rank)
        home = self.leaders[team.rank]
        others = [disks[(disks.index(home) + i) % len(disks)] for i in range(1, len(disks))]
        place = ranks[home].index(team.rank)
        partners = [ranks[d][place % len(ranks[d])] for d in others[: self._replicas - 1]]
        theirs = team.all_to_all(dict.fromkeys(partners, mine), list[DataFile])
        owner = {
            p: rank
            for rank, files in theirs.items()
            for f in files
            for p in (f.path, f.sidecar_path)
        }
        copies: dict[str, list[Store]] = {
            p: [folder] for f in mine for p in (f.path, f.sidecar_path)
        } | {p: [] for p in owner}
        files = Fetcher(team, folder, copies, lambda path: [owner[path]])
        files.share_reads = False
        copy_files(files, [file for found in theirs.values() for file in found], folder)

    def _links(self) -> set[str]:
        """Folders that lead elsewhere, perhaps into another run, and are not ours to delete."""
        return {name for name, item in self.store.list().items() if item.is_link and item.is_folder}

    def _at(self, doing: str) -> str:
        return f"{doing} {printable(self.store.location)}"

    def _tidy(
        self, fresh: str | None, doomed: Callable[[list[CheckpointInfo]], Collection[str]]
    ) -> None:
        """The checkpoint is safe by now, so what goes wrong here is only a warning."""
        team, found = self.team, []
        if self.is_leader:
            with _warning(self._at("listing")):
                found = team.call(self.catalog.scan, self._at("listing"))

        def judge(reports: list[list[CheckpointInfo]]) -> tuple[list[str], dict[str, str]]:
            saves = join(reports)
            return list(doomed(saves)), {
                save.name: save.token if save.whole else "" for save in reversed(saves)
            }

        names, committed = team.all_reduce(
            report(found), list[CheckpointInfo], judge, tuple[list[str], dict[str, str]]
        )

        def delete() -> None:
            links = self._links()
            for item in (f for f in found if f.name == fresh or f.name not in links):
                folder = self.store.child(item.name)
                with _warning(f"removing files of {printable(folder.location)}"):
                    if item.summary is not None and item.name in names:
                        folders.remove(folder, item.summary)
                    elif item.summary is not None and item.name == fresh:
                        folders.clean(folder, item.summary)
                    elif item.summary is not None and item.unfinished:
                        newest = committed[item.name] == item.summary.token
                        if newest and folders.untouched(folder, item.summary):
                            folders.clean(folder, item.summary)
                    elif item.status == "debris" and item.unfinished:
                        if item.name in names or item.name not in committed:
                            folders.clean(folder, None)
            for path in self.store.list() if fresh is not None else ():
                if path.startswith(_PROBE):  # a killed job's; a living one probes again
                    self.store.delete(path)

        if found:
            with _warning(self._at("pruning")):
                team.call(delete, self._at("pruning"))

    def _clear_debris(self, found: Sequence[FolderInfo]) -> None:
        """Before a save, so that debris cannot keep the disk full for ever.

        With several disks, a folder without a manifest may be part of a save that another disk has
        committed. That is left to `_tidy`, which knows.
        """
        if len(set(self.leaders)) == 1:
            debris = [f.name for f in found if f.status == "debris" and f.unfinished]
            with _warning(f"clearing {some(debris)}"):
                for name in debris:
                    folders.clean(self.store.child(name), None)


def _new_token(team: Team) -> str:
    return team.all_reduce(None, None, lambda _: secrets.token_hex(6), str)


@contextmanager
def _warning(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        log.warning("%s failed: %s", doing, printable(error))
