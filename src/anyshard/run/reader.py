"""A checkpoint as a mapping of arrays."""

import threading
from collections.abc import Iterator, Mapping

from anyshard.engine.read.index import EntryIndex
from anyshard.engine.read.plan import read_whole
from anyshard.engine.read.source import ShardQuery, Source
from anyshard.format.dtypes import DTYPES, VALUE, Array
from anyshard.interop.translate.quantized import warn_of_codes
from anyshard.ranks.team import Team
from anyshard.run.sources import open_source
from anyshard.storage import Location


class _Arrays(Mapping[str, Array]):
    """A source's tensors, each read anew when it is asked for. Threads take turns."""

    def __init__(self, team: Team, source: Source) -> None:
        self._team, self._source = team, source
        self._index = EntryIndex(source.entries)
        self._names = {name: None for name, entry in source.entries.items() if entry.dtype != VALUE}
        self._lock = threading.Lock()

    def __getitem__(self, name: str) -> Array:
        if name not in self._names:
            raise KeyError(name)
        query = ShardQuery(self._index.stored_name(name), rank=self._index.lowest_rank(name))
        with self._lock, self._team.together("open"):
            ((dtype, raw),) = read_whole(self._team, self._source, [query])
        return raw.view(DTYPES[dtype].numpy)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors in {self._source.path!r}>"


def open(path: Location) -> Mapping[str, Array]:
    """Look at a checkpoint's tensors as NumPy arrays, with no framework and no process group.

    Args:
        path: A checkpoint's folder or URL; a run's root, which stands for its newest checkpoint;
            or another tool's checkpoint.

    Returns:
        A read-only mapping from name to whole array. An array is read and verified each time that
        it is asked for. Where ranks stored their own copies of a tensor, it is the lowest rank's.
        Plain values are left out.

    Raises:
        CorruptCheckpointError: The checkpoint is damaged. Looking up an array may raise it too.
        CheckpointError: There is no checkpoint at `path`.

    Example:
        tensors = anyshard.open("runs/demo")
        print(list(tensors))
        weight = tensors["model/head.weight"]
    """
    team = Team()
    source = open_source(path, team)
    warn_of_codes(source)
    return _Arrays(team, source)
