"""A torch tensor's memory and layout, as the engine takes them."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from anyshard.engine.device import HOST
from anyshard.engine.shards import LocalShard, Timing
from anyshard.errors import CheckpointError, StateMismatchError, printable
from anyshard.format.dtypes import DTYPES, Array
from anyshard.frameworks.torch import private
from anyshard.frameworks.torch.devices import RAW, device_for
from anyshard.frameworks.torch.parallel import dtensor
from anyshard.layout import Layout, Shape
from anyshard.state.memo import per_class

NAMES = {
    getattr(torch, name): name
    for name in DTYPES
    if isinstance(getattr(torch, name, 0), torch.dtype)
}
_TYPESTR = {name: dtype.raw.str for name, dtype in DTYPES.items()}
# By the identity of a spec, which a DTensor keeps from step to step. Comparing specs is slow.
_layouts: dict[int, tuple[Any, Layout, object]] = {}
is_dtensor = dtensor.is_dtensor


def torch_dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"this PyTorch has no dtype {name}; upgrade it")
    return dtype


class _Memory:
    """Lends a tensor's memory to NumPy. `Tensor.numpy` would forbid resizing it for ever after."""

    __slots__ = ("__array_interface__", "storage")

    def __init__(self, tensor: torch.Tensor, storage: object, shape: Shape, dtype: str) -> None:
        self.storage = storage
        self.__array_interface__ = {
            "data": (tensor.data_ptr(), False),
            "shape": shape,
            "strides": None
            if tensor.is_contiguous()
            else tuple(s * DTYPES[dtype].size for s in tensor.stride()),
            "typestr": _TYPESTR[dtype],
            "version": 3,
        }


def refuse(name: str, reason: object) -> StateMismatchError:
    return StateMismatchError(f"{printable(name)} cannot be saved or loaded: {reason}")


def _layout(tensor: Any, shape: Shape, name: str) -> Layout:
    spec = private.dtensor_spec(tensor)
    key = id(spec)
    known = _layouts.get(key)
    if known is not None and known[0] is spec.placements:
        if known[1].local_shape == shape and known[1].shape == spec.shape:
            return known[1]
    try:
        layout = dtensor.layout_of(spec, shape)
    except ValueError as error:
        raise refuse(name, error) from None
    _layouts[key] = spec.placements, layout, weakref.ref(spec, lambda _: _layouts.pop(key, None))
    return layout


def local_of(tensor: torch.Tensor, name: str) -> LocalShard:
    sharded = is_dtensor(type(tensor))
    data = private.local_tensor(tensor) if sharded else tensor
    if type(data) is not torch.Tensor and type(data) is not torch.nn.Parameter:
        data = _plain(data, name)
    shape, dtype = tuple(data.shape), NAMES.get(data.dtype)
    layout = _layout(tensor, shape, name) if sharded else Layout.whole(shape)
    if dtype is None or data.layout is not torch.strided:
        raise refuse(name, f"it is a {data.layout} tensor of {data.dtype}; make it a dense one")
    if data.is_meta:
        raise refuse(name, "it is on the meta device; call to_empty(device=...) first")
    if data.is_conj() or data.is_neg():
        raise refuse(name, "it is a lazy view; call resolve_conj() and resolve_neg() on it")
    if not layout.parts:
        return LocalShard(np.empty(shape, DTYPES[dtype].raw), dtype, layout, owner=tensor)
    storage = data.untyped_storage()
    if storage.nbytes() == 0:
        raise refuse(name, "its memory has been freed")
    if data.is_cpu:
        array: Array = np.asarray(_Memory(data, storage, shape, dtype))
        return LocalShard(array, dtype, layout, HOST, Timing.NOW, tensor)
    raw = data.detach().view(RAW[data.element_size()])
    return LocalShard(raw, dtype, layout, device_for(data.device), owner=tensor)


def _plain(tensor: Any, name: str) -> torch.Tensor:
    """The ordinary tensor within a subclass."""
    if torch.nn.parameter.is_lazy(tensor):
        raise refuse(name, "it belongs to a lazy module; run one forward pass first")
    if hasattr(tensor, "trigger_wait"):  # the result of a collective
        return _plain(tensor.trigger_wait(), name)
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise refuse(name, f"it is a {type(tensor).__name__}, whose memory is not its values")
    plain: torch.Tensor = tensor
    return plain


def empty(dtype: str, shape: Shape, device: Any) -> torch.Tensor:
    return torch.empty(shape, dtype=torch_dtype(dtype), device=device)


def empty_like(like: torch.Tensor, dtype: str, shape: Shape) -> torch.Tensor:
    """On the device and the mesh of `like`; sharded and strided as it is if it has that shape."""
    if tuple(like.shape) == shape:
        return torch.empty_like(like, dtype=torch_dtype(dtype), requires_grad=False)
    return like.detach().new_empty(shape, dtype=torch_dtype(dtype))


def written(tensor: torch.Tensor) -> None:
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)


def placed_like(like: Any, local: torch.Tensor, shape: Shape, replicated: Sequence[bool]) -> Any:
    """A DTensor that is sharded as `like` is, except along the mesh dimensions in `replicated`."""
    from torch.distributed.tensor import Replicate  # not above, where it would slow every import

    pairs = zip(replicated, like.placements, strict=True)
    placements = [Replicate() if whole else placement for whole, placement in pairs]
    stride = like.stride() if shape == like.shape else torch.empty(shape, device="meta").stride()
    return type(like).from_local(
        local, like.device_mesh, placements, shape=torch.Size(shape), stride=stride
    )


def is_composite(tensor: Any) -> bool:
    """Whether it is a subclass made of inner tensors, as 8-bit optimizer state is."""
    data = private.local_tensor(tensor) if is_dtensor(type(tensor)) else tensor
    return _has_inner_tensors(type(data))


@per_class
def _has_inner_tensors(kind: type) -> bool:
    return hasattr(kind, "__tensor_flatten__") and not hasattr(kind, "trigger_wait")
