"""A checkpoint as a mapping of arrays."""

import threading
from collections.abc import Iterator, Mapping
from functools import partial

from anyshard.engine.read.index import EntryIndex
from anyshard.engine.read.plan import read_whole
from anyshard.engine.read.removal import noticing_removal, removed, require_unchanged
from anyshard.engine.read.source import ShardQuery, Source
from anyshard.errors import RemovedError
from anyshard.format.dtypes import DTYPES, VALUE, Array
from anyshard.interop.translate.quantized import warn_of_codes
from anyshard.ranks.team import Team
from anyshard.run.newest import try_newest
from anyshard.run.sources import Candidate
from anyshard.storage import Location, open_store


class _Arrays(Mapping[str, Array]):
    """A source's tensors, each read anew when it is asked for. Threads take turns.

    For a root it moves on to a newer checkpoint only until it has handed out its first array, so
    all its arrays are of one step.
    """

    def __init__(self, path: Location) -> None:
        self._team, self._location = Team(), open_store(path).location
        self._source = try_newest(self._team, self._location, self._open)
        self._index = EntryIndex(self._source.entries)
        self._names = _tensor_names(self._source)
        self._lock = threading.Lock()
        warn_of_codes(self._source)

    def _open(self, candidate: Candidate) -> Source:
        self._may_move = candidate.token is not None
        with self._team.together("open"):
            return candidate.open()

    def __getitem__(self, name: str) -> Array:
        if name not in self._names:
            raise KeyError(name)
        with self._lock:
            try:
                return self._read(name)
            except RemovedError:
                if not self._may_move:
                    raise
            return try_newest(self._team, self._location, partial(self._read_newer, name))

    def _read_newer(self, name: str, candidate: Candidate) -> Array:
        source = self._open(candidate)
        if _tensor_names(source) != self._names:  # the caller may be iterating over them
            raise removed(self._source.path)
        self._source, self._index = source, EntryIndex(source.entries)
        return self._read(name)

    def _read(self, name: str) -> Array:
        team, source = self._team, self._source
        query = ShardQuery(self._index.stored_name(name), rank=self._index.lowest_rank(name))
        with noticing_removal(team, source.path, source.is_gone), team.together("open"):
            ((dtype, raw),) = read_whole(team, source, [query])
            require_unchanged(team, source)
        self._may_move = False
        return raw.view(DTYPES[dtype].numpy)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors in {self._source.path!r}>"


def _tensor_names(source: Source) -> dict[str, None]:
    return {name: None for name, entry in source.entries.items() if entry.dtype != VALUE}


def open(path: Location) -> Mapping[str, Array]:
    """Look at a checkpoint's tensors as NumPy arrays, with no framework and no process group.

    Args:
        path: A checkpoint's folder or URL; a run's root, which stands for its newest checkpoint;
            or another tool's checkpoint.

    Returns:
        A read-only mapping from name to whole array. An array is read and verified each time that
        it is asked for. Where ranks stored their own copies of a tensor, it is the lowest rank's.
        Plain values are left out. All its arrays are of one checkpoint: if a running job prunes
        that before the first array is read, a root moves on to the newer one.

    Raises:
        CorruptCheckpointError: The checkpoint is damaged, or has been removed or replaced since.
            Looking up an array may raise it too.
        CheckpointError: There is no checkpoint at `path`.

    Example:
        tensors = anyshard.open("runs/demo")
        print(list(tensors))
        weight = tensors["model/head.weight"]
    """
    return _Arrays(path)
