"""Live state as the engine sees it: local shards of named global tensors, on their devices."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from threading import Event
from typing import Any, Literal, NamedTuple

import numpy as np

from anyshard.format.dtypes import DTYPES, VALUE, Array, DType, as_bytes
from anyshard.layout import Box, Layout, Shape
from anyshard.layout.strided import StridedBox
from anyshard.storage.pages import allocate

# An entry's kind says what happens when ranks hold the same elements with different values:
#   parameter, piece        it is an error; an `anyshard.Piece` may not overlap another in part
#   moment, buffer, state   each rank stores its own copy; it is an error if the tensor is sharded
#   own                     each rank stores its own copy, whether they differ or not
# A moment is optimizer state that is shaped like its parameter.
Kind = Literal["parameter", "piece", "moment", "buffer", "state", "own"]

WaitForCopies = Callable[[], None]


class Device:
    """Copies between host arrays and views of live tensors. This base class is host memory.

    A view has a `shape`, and NumPy's slicing and `reshape`. Host arrays and views both hold raw
    elements (see `format.dtypes`). Copies may be asynchronous, and any thread may start them. They
    come after a call of `begin`, and have happened only when `wait` has returned.
    """

    def begin(self) -> None:
        """On the training thread: order our copies after the work queued so far."""

    def allocate(self, size: int) -> Array:
        """Page-aligned zero bytes on the host, which this device copies to and from quickly."""
        return allocate(size)

    def download(self, view: Any, into: Array) -> None:
        """Start a copy; `into` is valid after `wait`."""
        np.copyto(into, view)

    def upload(self, data: Array, view: Any) -> None:
        """Start a copy into a live tensor. `data` may be reused on return."""
        np.copyto(view, data)

    def upload_kept(self, data: Array, view: Any) -> None:
        """The same for `data` that stays as it is until `wait`, which may save a copy."""
        self.upload(data, view)

    def stream(self, view: Any, dtype: DType, limit: int) -> Iterator[Array]:
        """A view's bytes in row-major order, through at most `limit` bytes of host memory.

        Each array is valid until the next.
        """
        whole = Box.whole(tuple(view.shape))
        scratch = np.empty(min(whole.size, limit // dtype.size), dtype.raw)
        for window in whole.chunks(len(scratch)):
            into = scratch[: window.size]
            self.download(view[window.slices()], into.reshape(window.shape))
            self.wait()
            yield as_bytes(into)

    def zero(self, view: Any) -> None:
        view[...] = 0

    def record_event(self) -> WaitForCopies | None:
        """A `wait` for just the downloads started so far. None if downloads block, as these do."""
        return None

    def wait(self) -> None:
        """Until every copy started so far has ended."""


HOST = Device()


class Timing(Enum):
    """When a save reads a live tensor."""

    NOW = 0  # copied before `save` returns
    LATER = 1  # copied in the background; its owner waits for that before changing it
    STREAM = 2  # never copied, but read while the files are written; its owner waits for that


class StagingEvents(NamedTuple):
    """Set when a background save no longer reads the live state, also if the save fails."""

    copied: Event  # for tensors with the timing LATER
    drained: Event  # for those with STREAM

    @staticmethod
    def new() -> "StagingEvents":
        return StagingEvents(Event(), Event())

    def set(self) -> None:
        self.copied.set()
        self.drained.set()


class LocalShard(NamedTuple):
    """This rank's memory of a global tensor, and which boxes of that tensor it holds.

    `data` is a view on `device` of shape `layout.local_shape`, with raw elements (see
    `format.dtypes`). For a plain value it is the encoded bytes.
    """

    data: Any
    dtype: str
    layout: Layout
    device: Device = HOST
    timing: Timing = Timing.NOW
    owner: Any = None  # the framework's tensor, which the engine never looks at

    @staticmethod
    def of_value(encoded: bytes) -> "LocalShard":
        return LocalShard(np.frombuffer(encoded, np.uint8), VALUE, Layout.whole(()))

    def view(self, box: Box) -> Any:
        return self.data if self.dtype == VALUE else self.layout.view(self.data, box)

    def stream(self, view: Any, limit: int = 8 << 20) -> Iterator[Array]:
        """A view's bytes in row-major order, in arrays that are each valid until the next."""
        if self.device is HOST and view.flags.c_contiguous:
            yield as_bytes(view)
        else:
            yield from self.device.stream(view, DTYPES[self.dtype], limit)


LocalShards = Mapping[str, LocalShard]  # by entry name


class MappedBox(NamedTuple):
    """A box of an entry, and its place in a model file's tensor that is not just that entry."""

    key: str  # that tensor's
    shape: Shape  # likewise
    place: StridedBox
    zeros: int = 0  # the number of that tensor's elements that are padding, and from no entry


class EntrySpec(NamedTuple):
    """What the ranks tell each other about an entry, besides its shape and their boxes of it."""

    name: str
    dtype: str
    kind: Kind
    origin: str = ""  # the framework and class to rebuild it as
    key: str | None = None  # set for the weights: its name in a model file
    frozen: bool = False
    alias: str | None = None  # tied to the tensor of that name, which is stored for both
    rounded: bool = False  # not tied to `alias`, but equal to it once that is cast to `dtype`
    moment: str | None = None  # "first" or "second": one of Adam's, which may be quantized
    mapped: tuple[MappedBox, ...] = ()  # if set, the model files hold these in place of `key`


class WriteItem(NamedTuple):
    """One entry that this rank offers to a save. The plan may have a replica write it instead."""

    spec: EntrySpec
    local: LocalShard


class RankCopies(NamedTuple):
    """What one process needs to write a checkpoint of several ranks, as a conversion does."""

    world_size: int
    shards: Mapping[str, Mapping[int, LocalShard]]  # the per-rank copies, by entry and rank


def copy_name(name: str, rank: int) -> str:
    """The name of one of `RankCopies.shards` while it is written. No entry can have it."""
    return f"/{rank}/{name}"


@dataclass
class SaveRequest:
    """Everything that this rank brings to a save."""

    items: list[WriteItem] = field(default_factory=list)
    extras: Mapping[str, bytes] = field(default_factory=dict)  # files beside the weights
    weights: str | None = None  # the top-level key whose tensors go into model files
    # Files that describe the weights. They are written only if the model files have `requires`.
    model_extras: Mapping[str, bytes] = field(default_factory=dict)
    requires: frozenset[str] = frozenset()
    format_tag: str = "pt"  # the `format` that readers expect in a safetensors header
    single_file: str | None = None  # the weights must be in one file, also known by this name
    max_file_bytes: int | None = None  # of a model file, if not the default
    rank_copies: RankCopies | None = None
    layout: str = ""  # the kinds of parallelism, for people
    lossy: set[str] = field(default_factory=set)
    modules: dict[str, str] | None = field(default_factory=dict)  # see `Manifest.modules`
    transformed: bool = False  # see `Manifest.transformed`
    model_files: str | None = None  # see `Manifest.model_files`
    by_fqn: bool = False  # see `Manifest.by_fqn`
    weights_only: bool = False  # see `Manifest.weights_only`
    twins: Mapping[str, str] = field(default_factory=dict)  # weights on another's memory; whose
    replicas_may_differ: bool = False  # also those of a sharded tensor: any one is then stored
    is_guarded: bool = True  # the owners of the LATER tensors are sure to wait for their copies
    # Called once the LATER copies are made. Each returns the name of a tensor that changed, if any.
    checks: list[Callable[[], str | None]] = field(default_factory=list)

    def shards_by_name(self) -> dict[str, LocalShard]:
        shards = {spec.name: local for spec, local in self.items}
        if self.rank_copies is not None:
            for name, copies in self.rank_copies.shards.items():
                shards.update((copy_name(name, rank), local) for rank, local in copies.items())
        return shards
