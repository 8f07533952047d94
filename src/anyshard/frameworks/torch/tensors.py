"""A torch tensor as the engine takes it: as its memory and layout, or else as inner tensors."""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from anyshard.engine.shards import HOST, LocalShard, Timing
from anyshard.errors import CheckpointError, printable, refuse
from anyshard.format.dtypes import DTYPES, Array
from anyshard.frameworks.torch import private
from anyshard.frameworks.torch.devices import RAW, device_for
from anyshard.frameworks.torch.parallel import distributed
from anyshard.frameworks.torch.shardlist import ShardList
from anyshard.layout import Layout, Shape
from anyshard.state.frontend.framework import per_class

NAMES = {v: name for name, v in vars(torch).items() if name in DTYPES and type(v) is torch.dtype}
_TYPESTR = {name: dtype.raw.str for name, dtype in DTYPES.items()}


def torch_dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"this PyTorch has no dtype {name}; upgrade it")
    return dtype


def _as_array(tensor: torch.Tensor, storage: object, shape: Shape, dtype: str) -> Array:
    """A CPU tensor's memory, kept alive. `Tensor.numpy` would forbid resizing it for ever after."""
    strides = None
    if not tensor.is_contiguous():
        strides = tuple(stride * DTYPES[dtype].size for stride in tensor.stride())
    data, typestr = (tensor.data_ptr(), False), _TYPESTR[dtype]
    spec = {"data": data, "shape": shape, "strides": strides, "typestr": typestr, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=spec, storage=storage))


def disown(array: Any, holder: object) -> None:
    """Make an array from `local_of` keep `holder` alive, in place of the tensor's memory."""
    if array.base is not None:  # else it is that of a shard without elements
        array.base.storage = holder


def raw_view(tensor: torch.Tensor) -> torch.Tensor:
    """An accelerator's tensor as `Device` takes it."""
    return tensor.detach().view(RAW[tensor.element_size()])


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """A distributed tensor's local one. Anything else is returned as it is."""
    handler = distributed(type(tensor))
    return tensor if handler is None else handler.local_tensor(tensor)


def local_tensors(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    """The same, for a tensor that may have several on this rank."""
    local: object = local_tensor(tensor)
    return local.tensors if isinstance(local, ShardList) else [local_tensor(tensor)]


@per_class
def is_opaque(kind: type) -> bool:
    """Whether it is a distributed tensor that refuses most operations, even `is_cpu`."""
    return bool(getattr(distributed(kind), "opaque", False))


def local_of(tensor: torch.Tensor, name: str) -> LocalShard:
    """This rank's shard of a tensor. Its data is the tensor's own memory, never a copy."""
    handler = distributed(type(tensor))
    data = tensor if handler is None else handler.local_tensor(tensor)
    if type(data) is not torch.Tensor and type(data) is not torch.nn.Parameter:
        if isinstance(data, ShardList):
            return _join(data, tensor, name)
        data = _plain(data, name)
    shape, dtype = tuple(data.shape), NAMES.get(data.dtype)
    try:
        layout = Layout.whole(shape) if handler is None else handler.layout(tensor, shape)
    except ValueError as error:
        raise refuse(name, error) from None
    if dtype is None or data.layout is not torch.strided:
        if data.is_quantized:
            raise refuse(name, f"it is packed as {data.dtype}; save the model before converting it")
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
        array = _as_array(data, storage, shape, dtype)
        return LocalShard(array, dtype, layout, HOST, Timing.NOW, tensor)
    return LocalShard(raw_view(data), dtype, layout, device_for(data.device), owner=tensor)


def _join(several: ShardList, owner: torch.Tensor, name: str) -> LocalShard:
    if len({(tensor.device, tensor.dtype) for tensor in several.tensors}) > 1:
        raise refuse(name, "this rank's shards of it differ in device or dtype; make them alike")
    if [tuple(tensor.shape) for tensor in several.tensors] != [box.shape for box in several.boxes]:
        raise refuse(name, "this rank's shards of it are not shaped as its metadata says")
    return several.joined([local_of(tensor, name) for tensor in several.tensors], owner)


def _plain(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """A tensor whose memory holds the values of this instance of a subclass."""
    if torch.nn.parameter.is_lazy(tensor):
        raise refuse(name, "it belongs to a lazy module; run one forward pass first")
    if hasattr(tensor, "trigger_wait"):  # the result of a collective
        return _plain(tensor.trigger_wait(), name)
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise refuse(name, f"it is a {type(tensor).__name__}, whose memory is not its values")
    return tensor


def empty(dtype: str, shape: Shape, device: torch.device | str) -> torch.Tensor:
    return torch.empty(shape, dtype=torch_dtype(dtype), device=device)


def empty_like(like: torch.Tensor, dtype: str, shape: Shape) -> torch.Tensor:
    """A tensor on the device and mesh of `like`, and if of its shape, sharded and strided alike."""
    if is_opaque(type(like)):  # no rank could make another alone, so it has to fit as it is
        return like
    if tuple(like.shape) == shape:
        return torch.empty_like(like, dtype=torch_dtype(dtype), requires_grad=False)
    return like.detach().new_empty(shape, dtype=torch_dtype(dtype))


def version(tensor: torch.Tensor) -> tuple[int, int]:
    """A value that changes with each operation in place, on the tensor or on its local one."""
    if is_opaque(type(tensor)):
        return 0, sum(map(private.version, local_tensors(tensor)))
    return private.version(tensor), private.version(local_tensor(tensor))


def written(tensor: torch.Tensor) -> None:
    """Tell autograd that the tensor's memory has changed."""
    if is_opaque(type(tensor)):
        for local in local_tensors(tensor):
            written(local)
    elif not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)


def is_composite(tensor: Any) -> bool:
    """Whether it is a subclass made of inner tensors, as 8-bit optimizer state is."""
    return _has_inner_tensors(type(local_tensor(tensor)))


@per_class
def _has_inner_tensors(kind: type) -> bool:
    return hasattr(kind, "__tensor_flatten__") and not hasattr(kind, "trigger_wait")


def take_apart(tensor: Any) -> dict[str, Any]:
    """A composite's inner tensors, and the plain values that `put_together` needs besides."""
    attributes, context = tensor.__tensor_flatten__()
    return {
        "class": _class_name(type(tensor)),
        "context": context,
        "shape": list(tensor.shape),
        "stride": list(tensor.stride()),
        "inner": {attribute: getattr(tensor, attribute) for attribute in attributes},
    }


def put_together(parts: dict[str, Any]) -> Any:
    """Undo `take_apart`. The class must be defined already: a checkpoint never causes an import."""
    for kind in _subclasses(torch.Tensor):
        if _class_name(kind) == parts["class"] and hasattr(kind, "__tensor_unflatten__"):
            shape, stride = torch.Size(parts["shape"]), tuple(parts["stride"])
            return kind.__tensor_unflatten__(parts["inner"], parts["context"], shape, stride)
    raise CheckpointError(
        f"the checkpoint holds a {printable(str(parts['class']))}; import that class before loading"
    )


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _subclasses(kind: Any) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
