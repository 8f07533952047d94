"""A checkpoint as the engine reads it: named tensors, stored as boxes in files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anyshard.engine.read.fetch import Fetcher
from anyshard.errors import CorruptCheckpointError, printable
from anyshard.format.dtypes import Array
from anyshard.format.manifest import Role
from anyshard.format.sidecar import BLOCK_BYTES
from anyshard.layout import Box, Shape, tiles


class Entry(NamedTuple):
    dtype: str
    shape: Shape
    role: Role = "state"
    origin: str = ""
    alias: str | None = None  # tied to the entry of that name, which is stored for both
    ranks: Sequence[int] | None = None  # these ranks each stored their own copy


class ShardQuery(NamedTuple):
    name: str  # never an alias
    boxes: Sequence[Box] | None = None  # None: all of it
    rank: int | None = None  # whose copy; needed if the entry has `ranks`


@dataclass(slots=True)
class StoredShard:
    """A box of a tensor, lying row-major in a file as a sequence of blocks.

    A value is stored as a one-dimensional box of bytes.
    """

    box: Box
    dtype: str
    path: str
    offset: int
    checksums: str | None = None  # 16 hex digits a block
    block_bytes: int = BLOCK_BYTES  # of elements, before any encoding
    lengths: Sequence[int] | None = None  # each block's size in the file, if it is encoded
    decode: Callable[[Array, int], Array] | None = (
        None  # a block's bytes and number -> raw elements
    )
    axes: tuple[int, ...] | None = None  # the box's dimensions from slowest to fastest in the file
    window: Box | None = None  # the part of the box that counts, if not all of it
    data: Array | None = None  # the box's bytes, for what is computed and in no file

    @property
    def is_plain(self) -> bool:
        """Whether the file holds just the box's elements, in row-major order."""
        return self.data is None and not (self.decode or self.axes or self.window or self.lengths)

    @property
    def region(self) -> Box:
        return self.window or self.box


class StateOutline(NamedTuple):
    """The live state in outline, for sources whose files leave something open."""

    keys: Sequence[str]  # top-level
    modules: Sequence[str]
    shapes: Mapping[str, Shape]  # of the modules' tensors, by name
    groups: Mapping[str, list[list[tuple[str, bool]]]]  # by optimizer: names, and if trainable
    schedulers: Sequence[str] = ()
    rename: Callable[[str], str | None] | None = None  # what the load will do to the names


class Source(ABC):
    path: str
    files: Fetcher
    entries: Mapping[str, Entry]
    step: int = 0
    world_size: int = 1
    weights: str | None = None  # the top-level key of the model's weights
    lossy: Sequence[str] = ()
    layout: str = ""
    format: str = "anyshard"

    @abstractmethod
    def locate(self, queries: Sequence[ShardQuery]) -> list[list[StoredShard]]:
        """Collective: for each query, pieces that cover it once."""

    def fit(self, destination: Callable[[], StateOutline]) -> "Source":
        """Collective: this source with the names that the live state would have given it."""
        return self


class ListedSource(Source):
    """A source whose pieces are all known from the start, as other tools' checkpoints are."""

    def __init__(self, path: str, files: Fetcher, format: str) -> None:
        self.path, self.files, self.format = path, files, format
        self.entries: dict[str, Entry] = {}
        self.pieces: dict[tuple[str, int | None], list[StoredShard]] = {}

    def add(
        self, name: str, entry: Entry, pieces: list[StoredShard], rank: int | None = None
    ) -> None:
        self.entries[name] = entry
        self.pieces[name, rank] = pieces

    def locate(self, queries: Sequence[ShardQuery]) -> list[list[StoredShard]]:
        found = [self.pieces[query.name, query.rank] for query in queries]
        for query, pieces in zip(queries, found, strict=True):
            entry = self.entries[query.name]
            if entry.dtype != "value" and entry.ranks is None:
                check_cover([piece.region for piece in pieces], entry.shape, query.name, self.path)
        return found


def check_cover(boxes: Sequence[Box], shape: Shape, name: str, path: str) -> None:
    if not tiles(boxes, shape):
        raise CorruptCheckpointError(
            f"the pieces of {printable(name)} in {printable(path)} leave a gap or overlap. "
            "Use another copy of the checkpoint, or an older one"
        )
