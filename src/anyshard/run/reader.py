"""A checkpoint as a mapping of arrays."""

import threading
from collections.abc import Iterator, Mapping

from anyshard.engine.read.plan import read_whole
from anyshard.engine.read.source import ShardQuery, Source
from anyshard.format.dtypes import DTYPES, VALUE, Array
from anyshard.ranks.team import Team
from anyshard.run.sources import open_source
from anyshard.storage import Location


class _Arrays(Mapping[str, Array]):
    def __init__(self, team: Team, source: Source) -> None:
        self._team, self._source = team, source
        self._entries = {n: entry for n, entry in source.entries.items() if entry.dtype != VALUE}
        self._lock = threading.Lock()

    def __getitem__(self, name: str) -> Array:
        stored = self._entries[name].alias or name
        ranks = self._source.entries[stored].ranks
        with self._lock, self._team.together("open"):
            ((dtype, raw),) = read_whole(
                self._team, self._source, [ShardQuery(stored, None, ranks[0] if ranks else None)]
            )
        return raw.view(DTYPES[dtype].numpy)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors in {self._source.path!r}>"


def open(path: Location) -> Mapping[str, Array]:
    """A read-only mapping from name to whole NumPy array, each read and verified when asked for.

    It needs no framework and no process group. Where ranks stored their own copies of a tensor,
    it gives the lowest rank's.
    """
    team = Team()
    return _Arrays(team, open_source(path, team))
