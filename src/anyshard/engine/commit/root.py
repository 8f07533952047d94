"""A root as a team sees it: which ranks share a disk, and which of them leads there."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import TypeVar

from msgspec import msgpack

from anyshard.engine.commit.catalog import Catalog, CheckpointInfo
from anyshard.engine.commit.folder import SCRATCH
from anyshard.errors import CheckpointError, log, printable
from anyshard.format.lineage import Lineage
from anyshard.format.schema import digest
from anyshard.ranks.team import Team
from anyshard.storage import busy

T = TypeVar("T")

PROBE = f"{SCRATCH}probe-"
_PROBE_ROUNDS = 20


class Root:
    """The folder that a team commits checkpoints to. The same path may be a disk on each node."""

    def __init__(
        self,
        team: Team,
        catalog: Catalog,
        replicas: int = 1,
        *,
        quiet: bool = False,
        is_tier: bool = False,
    ) -> None:
        """Each file goes to `replicas` disks. `quiet` drops the warning that there are fewer."""
        self.team, self.catalog, self.store = team, catalog, catalog.root
        self.replicas, self._quiet, self.is_tier = replicas, quiet, is_tier
        self.over_dcp = False  # whether a save may replace a checkpoint that DCP wrote
        self._warned: set[str] = set()
        self.kept: dict[str, bytes] = {}  # on a leader: the last save's small files, by digest
        self.leaders: list[int] = []  # for each rank, the lowest rank that sees the same disk

    @property
    def is_leader(self) -> bool:
        return self.leaders[self.team.rank] == self.team.rank

    @property
    def disks(self) -> int:
        return len(set(self.leaders))

    def find_leaders(self) -> None:
        """Collective the first time: fill in `leaders`, whatever the ranks' paths or hosts."""
        if self.leaders:
            return
        self.leaders = self._probe() if self.team.size > 1 else [0]
        if self.disks < self.replicas and not self._quiet:
            text = "%s is on %d disk(s), too few for %d replicas"
            self.warn_once(text, printable(self.store.location), self.disks, self.replicas)

    def whole_on_one_disk(
        self, checkpoints: Iterable[CheckpointInfo], lineage: Lineage
    ) -> list[CheckpointInfo]:
        """The earlier jobs' checkpoints that one disk holds whole, if this job's are spread.

        A host that lacks a shared mount looks just like a disk on each node. So these checkpoints
        may be the last that the shared disk can restore.
        """
        if self.is_tier or self.disks <= self.replicas:
            return []
        return [i for i in checkpoints if i.whole and i.disks == 1 and i.lineage.job != lineage.job]

    def warn_once(self, text: str, *arguments: object) -> None:
        if self.team.rank == 0 and text not in self._warned:
            self._warned.add(text)
            log.warning(text, *arguments)

    def _probe(self) -> list[int]:
        """Collective: the leaders. Ranks that read the same claim in a probe file share a disk.

        Another job's pruning may delete the file between two claims, and one disk then looks like
        two. A new file has a new round's text, so several disks count once a round repeats them.
        """
        team = self.team
        path, mine = PROBE + team.broadcast(new_token, str), f"{team.rank}/"
        winner, before = None, list[str]()

        def settle(disks: list[str]) -> list[int] | None:
            repeated, before[:] = disks == before, disks
            return _lowest_alike(disks) if repeated or len(set(disks)) == 1 else None

        try:
            for number in range(_PROBE_ROUNDS):
                winner = self.call(partial(self.store.claim, path, f"{mine}{number}"), "probing")
                leaders = team.all_reduce(
                    winner or self.store.location, str, settle, list[int] | None
                )
                if leaders is not None:
                    return self._join_mounts(path, leaders) if any(leaders) else leaders
            raise busy(self.store.location)
        finally:
            if winner and winner.startswith(mine):
                self._delete_probe(path)

    def _join_mounts(self, probe: str, leaders: list[int]) -> list[int]:
        """Collective: the leaders, after those that list each other's files have become one.

        On a mounted bucket, an exclusive create may succeed once for each mount.
        """
        team, path = self.team, f"{probe}-{self.team.rank}"
        leads, seen = leaders[team.rank] == team.rank, []
        try:
            if leads:
                self.call(partial(self.store.claim, path, ""), "probing")
            team.barrier()
            if leads:
                listing = self.call(partial(self.store.list, brief=True), "probing")
                seen = [rank for rank in sorted(set(leaders)) if f"{probe}-{rank}" in listing]
            joined = team.all_reduce(_digest(seen), str, _see_one_another, dict[int, int])
        finally:
            if leads:
                self._delete_probe(path)
        return [joined.get(leader, leader) for leader in leaders]

    def _delete_probe(self, path: str) -> None:
        if self.team.watchdog.failure is None:
            with suppress(OSError, CheckpointError):  # the next save clears it
                self.call(lambda: self.store.delete(path), "probing")

    def lock(self) -> AbstractContextManager[Callable[[], None]]:
        """Gives up before the watchdog does, so that the error says that the root is busy."""
        return self.store.lock(self.team.watchdog.timeout * 0.7)

    def call(self, task: Callable[[], T], doing: str) -> T:
        """Use the store under the watchdog. `doing` names the work if it stalls."""
        return self.team.call(task, f"{doing} {printable(self.store.location)}")


def _lowest_alike(texts: list[str]) -> list[int]:
    """For each rank, the lowest rank with the same text."""
    lowest: dict[str, int] = {}
    return [lowest.setdefault(text, rank) for rank, text in enumerate(texts)]


def _digest(ranks: list[int]) -> str:
    return digest(msgpack.encode(ranks))


def _see_one_another(views: list[str]) -> dict[int, int]:
    """For each leader that is to follow another, that one. `views` are digests of whom each sees.

    Only those that all see one another count: a mount that caches listings may see some by luck.
    """
    alike: dict[str, list[int]] = defaultdict(list)
    for rank, view in enumerate(views):
        alike[view].append(rank)
    sets = [ranks for view, ranks in alike.items() if _digest(ranks) == view]
    return {rank: ranks[0] for ranks in sets for rank in ranks[1:]}


def new_token() -> str:
    """A random name for a save or a probe."""
    return secrets.token_hex(6)
