"""Which ranks see the same files, found out without writing any, as a reader must."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from anyshard.errors import CorruptCheckpointError, printable
from anyshard.format.schema import digest
from anyshard.ranks.team import Team
from anyshard.storage import Store

MOST_SPLITS = 3  # how often to look again with `split_disks`
_MOST_PROBED = 3


class Disks(NamedTuple):
    """Who looks into each of some stores, and into the folders below them, for whom.

    In doubt one disk counts as several, which costs a listing each. Several never count as one.
    """

    leaders: list[list[int]]  # by store and by rank: the lowest rank that sees the same files

    def led_by(self, rank: int) -> list[int]:
        """The positions of the stores that this rank looks into."""
        return [number for number, leaders in enumerate(self.leaders) if leaders[rank] == rank]


def find_disks(team: Team, stores: Sequence[Store]) -> Disks:
    """Collective, one round. Ranks give as many stores, but may give different paths."""
    if team.size == 1:
        return Disks([[0] for _ in stores])

    def identify() -> list[str]:
        return [digest(store.identity().encode(errors="backslashreplace")) for store in stores]

    mine = team.call(identify, f"listing {printable(stores[0].location)}")
    return team.all_reduce(mine, list[str], _group, Disks)


def split_disks(
    team: Team, stores: Sequence[Store], disks: Disks, lacking: Mapping[str, int | None]
) -> Disks:
    """Collective: the disks, with the ranks that see files which no leader has listed set apart.

    A network file system may show new files late to some hosts, and a leader may be on one.
    `lacking` has those files' sizes, if they are known. A rank tries only the first few.
    """
    if all(leaders == list(range(team.size)) for leaders in disks.leaders):
        return disks

    def probe() -> list[str]:
        marks, files = [], list(lacking.items())[:_MOST_PROBED]
        for store, leaders in zip(stores, disks.leaders, strict=True):
            leader = leaders[team.rank]
            seen = [path for path, size in files if leader != team.rank and _has(store, path, size)]
            marks.append(repr((leader, seen)))
        return marks

    mine = team.call(probe, f"listing {printable(stores[0].location)}")
    return team.all_reduce(mine, list[str], _group, Disks)


def _has(store: Store, path: str, size: int | None) -> bool:
    with suppress(OSError, CorruptCheckpointError), closing(store.open(path)) as reader:
        return size in (None, reader.size)
    return False


def _group(everyone: list[list[str]]) -> Disks:
    """Ranks that give the same text for a store share its disk."""
    disks = Disks([])
    for texts in zip(*everyone, strict=True):
        lowest: dict[str, int] = {}
        disks.leaders.append([lowest.setdefault(text, rank) for rank, text in enumerate(texts)])
    return disks
