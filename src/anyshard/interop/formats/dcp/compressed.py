"""Items that DCP's extension `ZStandard` compressed. Each is unpacked and read in memory."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from anyshard.engine.read.source import StoredShard
from anyshard.format.codecs import require_zstandard
from anyshard.format.dtypes import DTYPES, Array
from anyshard.format.schema import damaged
from anyshard.interop.files import Folder
from anyshard.interop.pickles.torchfile import TORCH_NAMES, read_torch
from anyshard.interop.tensors import LazyTensor
from anyshard.storage import FileInfo, Store

MAX_RATIO = 1 << 15  # zstd spends at least 4 bytes on a block of 128 KiB
_PORTION = 1 << 20


class _Unpacked:
    """An unpacked item, as much of a `Store` and of a `Reader` as `read_torch` uses."""

    def __init__(self, location: str, data: bytearray) -> None:
        self.location, self.data, self.size = location, data, len(data)

    def list(self, path: str) -> dict[str, FileInfo]:
        return {}

    def open(self, path: str) -> "_Unpacked":
        return self

    def read_into(self, offset: int, buffers: Sequence[Array]) -> None:
        (buffer,) = buffers
        if offset + len(buffer) > self.size:
            raise EOFError
        buffer[:] = np.frombuffer(self.data, np.uint8, len(buffer), offset)

    def close(self) -> None:
        pass


def read_item(
    folder: Folder,
    name: str,
    packed: bytes | memoryview,
    limit: int,
    allowed: Mapping[str, Any] = TORCH_NAMES,
) -> Any:
    """The item in these bytes of a file. Its tensors are in memory. `limit` bounds its size."""
    unpacked = _Unpacked(folder.where(), _decompress(packed, limit, folder.where(name)))

    def in_memory(rebuild: Callable[..., LazyTensor]) -> Callable[..., LazyTensor]:
        return lambda *args: _in_memory(rebuild(*args), unpacked.data)

    rebuilders = (key for key in TORCH_NAMES if key.startswith("torch._utils._rebuild_tensor"))
    allowed = {**allowed, **{key: in_memory(TORCH_NAMES[key]) for key in rebuilders}}
    return read_torch(Folder(folder.team, cast(Store, unpacked)), name, allowed)


def _decompress(packed: bytes | memoryview, limit: int, where: str) -> bytearray:
    zstandard, data = require_zstandard(), bytearray()
    try:
        stream = zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True)
        while portion := stream.read(_PORTION):
            data += portion
            if len(data) > limit:
                raise damaged(where, f"an item in it unpacks to more than {limit} bytes")
    except zstandard.ZstdError as error:
        raise damaged(where, f"an item in it cannot be unpacked ({error})") from None
    return data


def _in_memory(tensor: LazyTensor, data: bytearray) -> LazyTensor:
    view = tensor.view
    if view is None or not tensor.shards:
        return tensor
    if tensor.doubt:
        raise ValueError(tensor.doubt)
    dtype = DTYPES[view.dtype]
    start = view.storage.start() + view.offset * dtype.size
    strides = [step * dtype.size for step in view.strides]
    array = np.ndarray(view.shape, dtype.raw, data, start, strides)
    return LazyTensor.of_stored(StoredShard.of_array(np.asarray(array, order="C"), view.dtype))
