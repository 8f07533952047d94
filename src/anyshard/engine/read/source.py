"""`Source`: a checkpoint as the engine reads it, whoever wrote it and wherever it lies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from anyshard.engine.read.blocks import Block
from anyshard.engine.read.fetch import Fetcher
from anyshard.errors import CorruptCheckpointError, printable
from anyshard.format.dtypes import VALUE, Array, as_bytes
from anyshard.format.manifest import Manifest, Role
from anyshard.format.sidecar import BLOCK_BYTES
from anyshard.layout import Box, Shape, tiles
from anyshard.ranks.team import Team
from anyshard.storage import Store


class Entry(NamedTuple):
    """A named tensor or value in a checkpoint. A value has the dtype `VALUE` and no shape."""

    dtype: str
    shape: Shape
    role: Role = "state"
    origin: str = ""  # the framework that saved it
    alias: str | None = None  # tied to the entry of that name, which is stored for both
    ranks: Sequence[int] | None = None  # these ranks each stored their own copy

    @property
    def is_large(self) -> bool:
        """Whether its shape must be checked against the files before memory is allocated by it."""
        return prod(self.shape) > 1 << 20


class ShardQuery(NamedTuple):
    """Asks a source where some boxes of an entry are stored."""

    name: str  # never a tie
    boxes: Sequence[Box] | None = None  # None: all of it
    rank: int | None = None  # whose copy; needed if the entry has `ranks`


Expect = Callable[[ShardQuery], None]  # tells a source of boxes that are about to be requested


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
    # Turns a block's bytes, given with its number, into raw elements.
    decode: Callable[[Array, int], Array] | None = None
    axes: tuple[int, ...] | None = None  # the box's dimensions from slowest to fastest in the file
    crop: Box | None = None  # the part of the box that counts, if not all of it
    data: Array | None = None  # the box's bytes, for what is computed and in no file

    @staticmethod
    def of_array(array: Array, dtype: str) -> "StoredShard":
        """A whole tensor that is in memory."""
        return StoredShard(Box.whole(array.shape), dtype, path="", offset=0, data=as_bytes(array))

    @staticmethod
    def of_value(encoded: bytes) -> "StoredShard":
        return StoredShard.of_array(np.frombuffer(encoded, np.uint8), VALUE)

    @property
    def is_plain(self) -> bool:
        """Whether the file holds just the box's elements, in row-major order."""
        return self.data is None and not (self.decode or self.axes or self.crop or self.lengths)

    @property
    def region(self) -> Box:
        return self.crop or self.box

    def checksum(self, block: int) -> str | None:
        return self.checksums and self.checksums[16 * block : 16 * block + 16]


class LiveKey(NamedTuple):
    """A key of a dict in the live state, or a position in a list."""

    path: tuple[str, ...]  # the `str` of each key, from the top down to this one
    literal: str  # its `repr`
    kind: str  # its value's class, if that is a list or one of Python's own subclasses of dict
    is_empty: bool  # whether its value holds nothing but empty dicts


class StateOutline(NamedTuple):
    """The live state's names and shapes, for a source that cannot name its entries without them.

    For example, `torch.save` knows an optimizer's parameters only by position.
    """

    keys: Sequence[str]  # top-level
    modules: Sequence[str]
    shapes: Mapping[str, Shape]  # of the modules' tensors, by name
    groups: Mapping[str, list[list[tuple[str, bool]]]]  # by optimizer: names, and if trainable
    schedulers: Sequence[str] = ()
    has_code: bool = False  # a module's own loading code may take keys and values of any kind
    rename: Callable[[str], str | None] | None = None  # what the load will do to the names
    models: Any = None  # this rank's live models, for `interop` to ask about a Hugging Face folder
    find_keys: Callable[[], list[LiveKey]] = list  # this rank's; it calls objects' `state_dict`


class Source(ABC):
    """A checkpoint that can be read: its entries, where their shards are, and how to get bytes.

    Loading, inspecting, comparing and converting all go through this, so a new format or a new
    place to read from only implements `entries`, `locate` and `fetch`. It need not be files: a
    shard's `path` means something only to the source's own `fetch`. All ranks of a team must see
    the same entries.
    """

    path: str  # for messages and reports
    entries: Mapping[str, Entry]
    format: str = "anyshard"
    step: int = 0
    world_size: int = 1
    weights: str | None = None  # the top-level key of the model's weights
    layout: str = ""  # for people
    lossy: Sequence[str] = ()
    metrics: Mapping[str, float | None] = {}
    folder: Store | None = None  # where its files are, if it has any
    manifest: Manifest | None = None  # only for a checkpoint of ours, presented as it is stored
    modules: Mapping[str, str] | None = None  # as `Manifest.modules`; None if it records none
    model_files: str | None = None  # as `Manifest.model_files`; COPIED for such a folder itself
    absent: Sequence[str] = ()  # files that no rank has at the right size
    positional: Sequence[str] = ()  # optimizers left as plain values, for lack of parameter names
    includes_base: bool = False  # if its weights are a PEFT adapter's, the frozen base is with them

    @abstractmethod
    def locate(self, team: Team, queries: Sequence[ShardQuery]) -> list[list[StoredShard]]:
        """Collective: for each query, stored shards that cover its boxes exactly once."""

    @abstractmethod
    def fetch(self, team: Team, blocks: Iterable[Block]) -> None:
        """Collective: have every block `accept` its bytes, or raise."""

    def fit(self, team: Team, outline: Callable[[], StateOutline]) -> "Source":
        """Collective: this source with the names that the live state would have given it."""
        return self

    def as_stored(self) -> "Source":
        """For a folder that DCP wrote, its items exactly as stored. Any other source is itself.

        Each of DCP's dotted FQNs is then a top-level key, so the entries are those of our own save
        of `{fqn: item}`. Nothing is regrouped, renamed or tied, and `fit` changes nothing.
        """
        return self

    def check_whole(self) -> None:  # noqa: B027
        """For a reader with no live shapes: raise or warn if the tensors may be cut short."""

    def share_reads(self, share: bool) -> None:  # noqa: B027
        """Choose whether ranks that need the same bytes fetch them once and pass them on."""

    def reading_ahead(self, team: Team) -> AbstractContextManager[Expect]:
        """A block in which the source may start to read what it is told to expect."""
        return nullcontext(lambda query: None)

    def require_stored(self, name: str) -> None:  # noqa: B027
        """Raise if an entry `is_large`, and the files cannot hold all of it. This reads nothing."""

    def is_gone(self) -> bool:
        """Whether this rank's stores show that it was removed or replaced since it was opened."""
        return False

    def provided_assets(self) -> dict[str, bytes] | None:
        """The config and such that describe the weights. None: look for them in `folder`."""
        return None


class FileSource(Source):
    """A source whose shards lie in the files of one folder."""

    folder: Store

    def __init__(self, path: str, fetcher: Fetcher) -> None:
        self.path, self.fetcher, self.folder = path, fetcher, fetcher.folder

    def fetch(self, team: Team, blocks: Iterable[Block]) -> None:
        self.fetcher.fetch(team, blocks)

    def share_reads(self, share: bool) -> None:
        self.fetcher.share_reads = share


def check_cover(boxes: Sequence[Box], shape: Shape, name: str, path: str) -> None:
    if not tiles(boxes, shape):
        raise CorruptCheckpointError(
            f"the pieces of {printable(name)} in {printable(path)} leave a gap or overlap. "
            "Use another copy of the checkpoint, or an older one"
        )
