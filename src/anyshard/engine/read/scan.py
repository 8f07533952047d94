"""Reads a whole checkpoint in one process, a window at a time."""

import threading
from collections.abc import Iterator
from functools import cached_property
from math import prod
from typing import NamedTuple, TypeVar

from anyshard.engine.read.index import EntryIndex
from anyshard.engine.read.plan import ReadRequest, ReadTarget, array_target, plan_load, read_whole
from anyshard.engine.read.source import ShardQuery, Source
from anyshard.errors import CheckpointError, CorruptCheckpointError
from anyshard.format import values
from anyshard.format.dtypes import DTYPES, VALUE, Array
from anyshard.format.records import Record, record_kind
from anyshard.layout import Box, Shape
from anyshard.ranks.team import Team

WINDOW = 8 << 20  # elements

R = TypeVar("R", bound=Record)


class Progress:
    """Receives the progress of a long read, from any thread. This base class ignores it."""

    def expect(self, nbytes: int) -> None:
        """Add to the number of bytes that will be read."""

    def advance(self, nbytes: int) -> None:
        """Add to the number of bytes that have been read."""


QUIET = Progress()


class Copy(NamedTuple):
    """One stored tensor or value: an entry's only copy, or one of its per-rank copies."""

    name: str  # never a tie
    rank: int | None  # None for the only copy
    dtype: str
    shape: Shape

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * DTYPES[self.dtype].size


class Scanner:
    """Reads a source's tensors and values in one process, with no live state to load them into.

    The offline tools and the writers of other formats read through it. Any thread may call it;
    reads take turns. `team` is this process alone.
    """

    def __init__(self, source: Source, progress: Progress = QUIET) -> None:
        self.source, self.progress, self.team = source, progress, Team()
        self.index = EntryIndex(source.entries)
        self._lock = threading.Lock()
        self._copies: dict[str, list[Copy]] = {}
        self._checked: set[str] = set()

    def copies(self, name: str) -> list[Copy]:
        """What is stored for a name, lowest rank first. Dtypes and shapes may differ by rank."""
        name = self.index.stored_name(name)
        entry = self.source.entries[name]
        if entry.ranks is None:
            if name not in self._checked:
                self.source.require_stored(name)
                self._checked.add(name)
            return [Copy(name, None, entry.dtype, entry.shape)]
        with self._lock:
            if name not in self._copies:
                queries = [ShardQuery(name, rank=rank) for rank in entry.ranks]
                found = self.source.locate(self.team, queries)
                self._copies[name] = [
                    Copy(name, rank, shard.dtype, () if shard.dtype == VALUE else shard.box.shape)
                    for rank, (shard, *_) in zip(entry.ranks, found, strict=True)
                ]
            return self._copies[name]

    @cached_property
    def refused(self) -> frozenset[str]:
        """The names of another tool's values that cannot be read without running a pickle."""
        if self.source.format == "anyshard":
            return frozenset()
        names = set()
        for name, entry in self.source.entries.items():
            if entry.dtype == VALUE and entry.ranks is None and record_kind(name) is None:
                try:
                    self.source.locate(self.team, [ShardQuery(name)])
                except CorruptCheckpointError:
                    raise
                except CheckpointError as error:
                    if isinstance(error.__cause__, OSError):
                        raise
                    names.add(name)
        return frozenset(names)

    def stored(self) -> list[Copy]:
        """Every tensor and readable value once: ties are left out, and per-rank copies are not."""
        names = [name for name in self.source.entries if self.index.tied_to(name) is None]
        return [copy for name in names if name not in self.refused for copy in self.copies(name)]

    def read(self, copy: Copy, box: Box | None = None) -> Array:
        """A box of a tensor, by default all of it, as a new raw array."""
        array, target = array_target(box or Box.whole(copy.shape), copy.dtype)
        if array.size:
            self.fill(copy, target)
            self.progress.advance(array.nbytes)
        return array

    def fill(self, copy: Copy, target: ReadTarget) -> None:
        """Deliver a box of a tensor to a target, which gets each element once, and checked."""
        request = ReadRequest(copy.name, [target], copy.rank)
        with self._lock:
            plan_load(self.team, self.source, [request]).run(self.team)

    def windows(self, copy: Copy, box: Box | None = None) -> Iterator[Array]:
        """What `read` gives, in row-major order, as flat arrays of at most `WINDOW` elements."""
        for window in (box or Box.whole(copy.shape)).chunks(WINDOW):
            yield self.read(copy, window).reshape(-1)

    def encoded(self, copy: Copy) -> bytes:
        """A value's bytes as they are stored."""
        query = ShardQuery(copy.name, rank=copy.rank)
        with self._lock:
            ((_, data),) = read_whole(self.team, self.source, [query])
        return data.tobytes()

    def value(self, copy: Copy) -> object:
        """A plain value, with placeholders for its children and for frameworks' objects."""
        return values.decode(self.encoded(copy), copy.name)

    def read_record(self, copy: Copy, kind: type[R]) -> R:
        """A record, as `GroupRecord` or `ScheduleRecord`. Anything else there is damage."""
        value = self.value(copy) if copy.dtype == VALUE else None
        return kind.from_value(value, copy.name, self.source.path)
