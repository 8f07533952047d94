"""Live state as the engine sees it: named boxes of global tensors."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from threading import Event
from typing import Any, Literal, NamedTuple

import numpy as np

from anyshard.engine.device import HOST, Device
from anyshard.format.dtypes import DTYPES, VALUE, Array, as_bytes
from anyshard.layout import Box, Layout

# What it means when ranks hold the same elements with different values:
#   parameter, piece        an error; pieces may not overlap in part either
#   moment, buffer, state   each rank stores its own copy; an error if the tensor is sharded
#   own                     each rank stores its own copy, different or not
# A moment is optimizer state that is shaped like its parameter.
Kind = Literal["parameter", "piece", "moment", "buffer", "state", "own"]


class Timing(Enum):
    """When a save takes a tensor's values."""

    NOW = 0  # copied before `save` returns
    LATER = 1  # copied in the background; its owner waits for that before changing it
    STREAM = 2  # never copied, but read while the files are written; its owner waits for that


class StagingEvents(NamedTuple):
    """When a save in flight no longer needs the live state. Both open even if it fails."""

    copied: Event  # for tensors with the timing LATER
    drained: Event  # for those with STREAM


class LocalShard(NamedTuple):
    """This rank's part of a global tensor. `data` is raw, and shaped `layout.local_shape`."""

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
            return
        dtype, whole = DTYPES[self.dtype], Box.whole(tuple(view.shape))
        scratch = np.empty(min(whole.size, limit // dtype.size), dtype.raw)
        for chunk in whole.chunks(len(scratch)):
            into = scratch[: chunk.size]
            self.device.download(view[chunk.slices()], into.reshape(chunk.shape))
            self.device.wait()
            yield as_bytes(into)


class EntrySpec(NamedTuple):
    """What ranks must agree on about a name, besides its shape."""

    name: str
    dtype: str
    kind: Kind
    origin: str = ""
    key: str | None = None  # set for the weights: its name in a model file
    frozen: bool = False
    alias: str | None = None  # tied to the tensor of that name, which is stored for both
    rounded: bool = False  # not tied to `alias`, but equal to it once that is cast to `dtype`
    moment: str | None = None  # "first" or "second": one of Adam's, which may be quantized


class WriteItem(NamedTuple):
    spec: EntrySpec
    local: LocalShard


@dataclass
class SaveRequest:
    """Everything that this rank brings to a save."""

    items: list[WriteItem] = field(default_factory=list)
    extras: Mapping[str, bytes] = field(default_factory=dict)  # files beside the weights
    weights: str | None = None
    model_extras: Mapping[str, bytes] = field(default_factory=dict)  # describe the weights, and
    requires: frozenset[str] = frozenset()  # are written only if the model files have these keys
    format_tag: str = "pt"  # the `format` that readers expect in a safetensors header
    single_file: str | None = None  # the weights must be in one file, also known by this name
    layout: str = ""  # for people
    lossy: list[str] = field(default_factory=list)
    # Asked once the copies that were put off are made. Each names a tensor that changed, if any.
    checks: list[Callable[[], str | None]] = field(default_factory=list)
