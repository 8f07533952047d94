"""Tells which memory a tensor stands for, and which calls need the values in it."""

from collections.abc import Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from anyshard.engine.read.plan import targets_of
from anyshard.engine.shards import LocalShard
from anyshard.frameworks.torch import tensors
from anyshard.layout import Layout

T = TypeVar("T", bound=Tensor)

_ALIASING = frozenset({"data", "detach"})
_DESCRIBING = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "nelement", "__len__", "__hash__", "stride"}
    | {"dtype", "device", "layout", "element_size", "is_floating_point", "is_complex"}
    | {"is_meta", "is_cpu", "is_cuda", "is_sparse", "is_quantized", "is_contiguous"}
    | {"requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf"}
)


def name_of(function: Any) -> str:
    """That of a torch function, or of the attribute that it gets."""
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name)


def is_alias(function: Any) -> bool:
    """Whether it returns the same tensor in all but identity."""
    return name_of(function) in _ALIASING


def needs_values(function: Any) -> bool:
    name = name_of(function)
    return name not in _DESCRIBING and name not in _ALIASING


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Those among a call's arguments or results."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def dense_parts(tensor: Tensor) -> Iterator[Tensor]:
    """The ordinary tensors in which a tensor has its values on this rank."""
    if tensors.is_opaque(type(tensor)):
        yield from tensors.local_tensors(tensor)
        return
    tensor = tensors.local_tensor(tensor)
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        if not torch.nn.parameter.is_lazy(tensor) and tensor.layout is torch.strided:
            yield tensor
    elif hasattr(tensor, "__tensor_flatten__"):
        for attribute in tensor.__tensor_flatten__()[0]:
            yield from dense_parts(getattr(tensor, attribute))


def signature(tensor: Tensor) -> Hashable | None:
    """Equal for live tensors that are the same elements of the same memory. None if not dense."""
    if tensors.is_opaque(type(tensor)):
        return None
    local = tensors.local_tensor(tensor)
    if next(dense_parts(local), None) is not local or local.is_conj() or local.is_neg():
        return None
    placed = None if local is tensor else (tuple(tensor.shape), getattr(tensor, "placements", ()))
    where = id(local.untyped_storage()), local.storage_offset(), local.stride()
    return where, tuple(local.shape), local.dtype, placed


def release(tensor: T) -> T:
    """Make a new tensor *hollow*: it keeps its shape, and has no memory until it is needed."""
    tensors.local_tensor(tensor).untyped_storage().resize_(0)
    return tensor


def allocate(storage: Any, like: Tensor) -> Tensor:
    """Give a hollow tensor's storage its memory back. `like` is on the meta device."""
    storage.resize_(like.untyped_storage().nbytes())
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, 0, like.shape, like.stride())


def copy_into(target: LocalShard, tensor: Tensor, layout: Layout) -> None:
    """Copy the target's boxes from a local tensor that has them as `layout` says."""
    values = tensors.local_tensor(tensor).detach().to("cpu", tensors.torch_dtype(target.dtype))
    source = tensors.local_of(values, "a loaded tensor")._replace(layout=layout)
    target.device.begin()
    if target.layout.padded:
        target.device.zero(target.data)
    for box in targets_of(target):
        box.put(box.box, source.view(box.box))
    target.device.wait()
