"""A Paddle tensor's memory and layout, as the engine takes them."""

from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from anyshard.engine.shards import HOST, LocalShard
from anyshard.errors import CheckpointError, refuse
from anyshard.format.dtypes import DTYPES, Array
from anyshard.frameworks.paddle import private
from anyshard.frameworks.paddle.devices import ACCELERATOR, BoxView
from anyshard.layout import Box, Layout, Shape

_FOUND = {name: getattr(paddle, name, None) for name in DTYPES if name != "uint16"}
NAMES = {kind: name for name, kind in _FOUND.items() if isinstance(kind, paddle.dtype)}
HALF = (paddle.float16, paddle.bfloat16)


def _as_array(tensor: Any, shape: Shape, dtype: str) -> Array:
    """A CPU tensor's memory as a raw array, which keeps it alive. `Tensor.numpy` would copy it."""
    kind = DTYPES[dtype]
    strides = None if tensor.is_contiguous() else tuple(s * kind.size for s in tensor.strides)
    data, memory = (tensor.data_ptr(), False), private.keep_memory(tensor)
    spec = {"data": data, "shape": shape, "strides": strides, "typestr": kind.raw.str, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=spec, memory=memory))


def _layout(tensor: Any, shape: Shape, name: str) -> Layout:
    """What this rank holds of a tensor on a mesh."""
    mesh, rank = tensor.process_mesh, dist.get_rank()
    ranks, counts = mesh.process_ids, tuple(mesh.shape)
    if rank not in ranks:
        return Layout(shape, (0,), ())
    dims: list[int | None] = []
    for placement, count in zip(tensor.placements, counts, strict=True):
        if placement.is_replicated() or count == 1:
            dims.append(None)
            continue
        if not placement.is_shard():
            raise refuse(name, f"it is placed as {placement}; reshard it to Shard or Replicate")
        if placement.get_dim() in dims or placement.get_split_factor() > 1:
            raise refuse(name, "co-sharding and split factors are not supported; reshard it")
        dims.append(placement.get_dim())
    return _cut(shape, tuple(dims), counts, ranks.index(rank))


@lru_cache(maxsize=4096)
def _cut(whole: Shape, dims: tuple[int | None, ...], counts: Shape, position: int) -> Layout:
    """The layout at `position` in a mesh whose axis i cuts `dims[i]` in `counts[i]`."""
    offset, shape = [0] * len(whole), list(whole)
    for dim, count, index in zip(dims, counts, np.unravel_index(position, counts), strict=True):
        if dim is not None:
            step = -(-shape[dim] // count)
            offset[dim] = min(int(index) * step, shape[dim])
            shape[dim] = min(step, shape[dim] - offset[dim])
    return Layout.box(whole, Box(tuple(offset), tuple(shape)))


def local_of(tensor: Any, name: str) -> LocalShard:
    """This rank's shard of a tensor, over the tensor's own memory. `name` is for errors."""
    shape, dtype, data = tuple(tensor.shape), NAMES.get(tensor.dtype), tensor
    if dtype is None or not (tensor.is_dense() or tensor.is_dist()):
        raise refuse(name, f"it is not a dense tensor of numbers ({tensor.dtype})")
    layout = Layout.whole(shape)
    if tensor.is_dist():
        layout = _layout(tensor, shape, name)
        data = private.local_tensor(tensor) if layout.parts else None
    if not layout.parts:
        nothing = np.empty(layout.local_shape, DTYPES[dtype].raw)
        return LocalShard(nothing, dtype, layout, owner=tensor)
    if not private.has_memory(data):
        raise refuse(name, "it has no memory; if it was built under LazyGuard, call initialize()")
    if tuple(data.shape) != layout.local_shape:
        raise refuse(name, f"its placements give this rank {layout.local_shape}, not {data.shape}")
    if data.place.is_cpu_place():
        array = _as_array(data, layout.local_shape, dtype)
        return LocalShard(array, dtype, layout, HOST, owner=tensor)
    return LocalShard(BoxView.of(data, dtype), dtype, layout, ACCELERATOR, owner=tensor)


def nothing(dtype: str, shape: Shape) -> LocalShard:
    """The shard of a rank that holds no part of a tensor."""
    return LocalShard(np.empty(0, DTYPES[dtype].raw), dtype, Layout(shape, (0,), ()))


def empty(dtype: str, shape: Shape, place: Any = None) -> Any:
    kind = getattr(paddle, dtype, None)
    if NAMES.get(kind) != dtype:
        raise CheckpointError(f"Paddle has no dtype {dtype}; leave that value out of the state")
    return paddle.empty(list(shape), kind, device=place)


def empty_like(like: Any, dtype: str, shape: Shape) -> Any:
    """A new tensor on the device or mesh of `like`, sharded as that is if it has that shape."""
    if not like.is_dist():
        return empty(dtype, shape, like.place)
    if tuple(like.shape) != shape:
        return replicated(like, dtype, shape)
    return dist.shard_tensor(empty(dtype, shape), like.process_mesh, like.placements)


def replicated(like: Any, dtype: str, shape: Shape) -> Any:
    """A new tensor that is whole on every rank of the mesh that `like` is on."""
    mesh = like.process_mesh
    return dist.shard_tensor(empty(dtype, shape), mesh, [dist.Replicate()] * mesh.ndim)
