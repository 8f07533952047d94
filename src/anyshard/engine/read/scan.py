"""Goes through a whole checkpoint in one process, a window at a time."""

import threading
from collections.abc import Iterator, Mapping
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from anyshard.engine.read.plan import LoadPlan, ReadRequest, array_target, read_whole
from anyshard.engine.read.source import ShardQuery, Source
from anyshard.errors import CheckpointError, CorruptCheckpointError, printable
from anyshard.format import values
from anyshard.format.dtypes import DTYPES, VALUE, Array
from anyshard.format.names import GROUP, SCHEDULE
from anyshard.layout import Box, Shape

WINDOW = 8 << 20  # elements

_FIELDS: Mapping[str, Mapping[str, type]] = {
    GROUP: {"params": list, "settings": dict},
    SCHEDULE: {"groups": list, "state": dict},
}


class Progress:
    """Is told how long work is going, from any thread. This base ignores it."""

    def expect(self, nbytes: int) -> None:
        """That many more bytes are to be gone through."""

    def advance(self, nbytes: int) -> None:
        """That many more have been."""


QUIET = Progress()


class Copy(NamedTuple):
    """One stored tensor or value: the only copy, or one rank's own."""

    name: str  # never an alias
    rank: int | None
    dtype: str
    shape: Shape

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * DTYPES[self.dtype].size


class Scanner:
    """A source's tensors and values. Any thread may read; they take turns."""

    def __init__(self, source: Source, progress: Progress = QUIET) -> None:
        self.source, self.progress = source, progress
        self._lock = threading.Lock()
        self._copies: dict[str, list[Copy]] = {}

    def copies(self, name: str) -> list[Copy]:
        """What is stored for a name, lowest rank first. Ranks' copies may differ in form."""
        name = self.source.entries[name].alias or name
        entry = self.source.entries[name]
        if entry.ranks is None:
            return [Copy(name, None, entry.dtype, entry.shape)]
        with self._lock:
            if name not in self._copies:
                found = self.source.locate([ShardQuery(name, None, rank) for rank in entry.ranks])
                self._copies[name] = [
                    Copy(name, rank, p.dtype, () if p.dtype == VALUE else p.box.shape)
                    for rank, (p, *_) in zip(entry.ranks, found, strict=True)
                ]
            return self._copies[name]

    @cached_property
    def refused(self) -> frozenset[str]:
        """Another tool's values that only running their pickles would give."""
        names = set()
        for name, entry in () if self.source.format == "anyshard" else self.source.entries.items():
            if entry.dtype == VALUE and entry.ranks is None and record_kind(name) is None:
                try:
                    self.source.locate([ShardQuery(name)])
                except CorruptCheckpointError:
                    raise
                except CheckpointError as error:
                    if isinstance(error.__cause__, OSError):
                        raise
                    names.add(name)
        return frozenset(names)

    def stored(self) -> list[Copy]:
        """Every tensor and readable value once."""
        names = [name for name, entry in self.source.entries.items() if entry.alias is None]
        return [copy for name in names if name not in self.refused for copy in self.copies(name)]

    def read(self, copy: Copy, box: Box | None = None) -> Array:
        """A box of a tensor, by default all of it, as a new raw array."""
        array, target = array_target(box or Box.whole(copy.shape), copy.dtype)
        if array.size:
            with self._lock:
                LoadPlan(self.source).want([ReadRequest(copy.name, [target], copy.rank)]).run()
            self.progress.advance(array.nbytes)
        return array

    def windows(self, copy: Copy, box: Box | None = None) -> Iterator[Array]:
        """The same in row-major order, as flat raw arrays of bounded size."""
        for window in (box or Box.whole(copy.shape)).chunks(WINDOW):
            yield self.read(copy, window).reshape(-1)

    def encoded(self, copy: Copy) -> bytes:
        with self._lock:
            ((_, data),) = read_whole(self.source, [ShardQuery(copy.name, None, copy.rank)])
        return data.tobytes()

    def value(self, copy: Copy) -> Any:
        """A plain value, with placeholders for its children and for frameworks' objects."""
        return values.decode(self.encoded(copy), copy.name)

    def record(self, copy: Copy, kind: str) -> dict[str, Any]:
        """An optimizer's group or a scheduler's state."""
        record = self.value(copy) if copy.dtype == VALUE else None
        fields = _FIELDS[kind].items()
        if not isinstance(record, dict) or not all(isinstance(record.get(k), t) for k, t in fields):
            raise CorruptCheckpointError(
                f"{printable(copy.name)} in {printable(self.source.path)} is not a record"
            )
        return record


def record_kind(name: str) -> tuple[str, str] | None:
    """For a record's name: the optimizer or scheduler that it belongs to, and which it is."""
    prefix, _, kind = name.rpartition("/")[0].rpartition("/")
    return (prefix, kind) if kind in _FIELDS else None


def is_float(dtype: str) -> bool:
    """Whether NumPy can compute with it, and it can be NaN."""
    return ("float" in dtype or "complex" in dtype) and DTYPES[dtype].numpy.name == dtype
