"""A root as a team sees it: which ranks share a disk, and which of them leads there."""

import secrets
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import TypeVar

from anyshard.engine.commit.catalog import Catalog
from anyshard.engine.commit.folder import SCRATCH
from anyshard.errors import CheckpointError, log, printable
from anyshard.ranks.team import Team
from anyshard.storage import busy

T = TypeVar("T")

PROBE = f"{SCRATCH}probe-"
_PROBE_ROUNDS = 20


class Root:
    """The folder that a team commits checkpoints to. The same path may be a disk on each node."""

    def __init__(
        self, team: Team, catalog: Catalog, replicas: int = 1, quiet: bool = False
    ) -> None:
        """Each file goes to `replicas` disks. `quiet` drops the warning that there are fewer."""
        self.team, self.catalog, self.store = team, catalog, catalog.root
        self.replicas, self._quiet = replicas, quiet
        self.leaders: list[int] = []  # for each rank, the lowest rank that sees the same disk

    @property
    def is_leader(self) -> bool:
        return self.leaders[self.team.rank] == self.team.rank

    def find_leaders(self) -> None:
        """Collective the first time: fill in `leaders`, whatever the ranks' paths or hosts."""
        if self.leaders:
            return
        self.leaders = self._probe() if self.team.size > 1 else [0]
        disks, where = len(set(self.leaders)), printable(self.store.location)
        if disks < self.replicas and self.team.rank == 0 and not self._quiet:
            log.warning("%s is on %d disk(s), too few for %d replicas", where, disks, self.replicas)

    def _probe(self) -> list[int]:
        """Collective: the leaders. Ranks that read the same claim in a probe file share a disk.

        Another job's pruning may delete the file between two claims, and one disk then looks like
        two. A new file has a new round's text, so several disks count once a round repeats them.
        """
        team = self.team
        path, mine = PROBE + new_token(team), f"{team.rank}/"
        winner, before = None, None
        try:
            for number in range(_PROBE_ROUNDS):
                winner = self.call(partial(self.store.claim, path, f"{mine}{number}"), "probing")
                disks = team.all_gather(winner or self.store.location, str)
                if len(set(disks)) == 1 or disks == before:
                    lowest: dict[str, int] = {}
                    return [lowest.setdefault(disk, rank) for rank, disk in enumerate(disks)]
                before = disks
            raise busy(self.store.location)
        finally:
            if winner and winner.startswith(mine) and team.watchdog.failure is None:
                with suppress(OSError, CheckpointError):  # the next save clears it
                    self.call(lambda: self.store.delete(path), "probing")

    def lock(self) -> AbstractContextManager[Callable[[], None]]:
        """Gives up before the watchdog does, so that the error says that the root is busy."""
        return self.store.lock(self.team.watchdog.timeout * 0.7)

    def links(self) -> set[str]:
        """Folders that lead elsewhere, perhaps into another run, and are not ours to delete."""
        return {name for name, info in self.store.list().items() if info.is_link and info.is_folder}

    def call(self, task: Callable[[], T], doing: str) -> T:
        """Use the store under the watchdog. `doing` names the work if it stalls."""
        return self.team.call(task, f"{doing} {printable(self.store.location)}")


def new_token(team: Team) -> str:
    """Collective: a random name that is the same on all ranks."""
    return team.broadcast(lambda: secrets.token_hex(6), str)
