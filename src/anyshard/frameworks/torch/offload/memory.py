"""Tensors whose memory is in an offload space, and copies that keep such memory paged out."""

import weakref
from typing import Any

import torch
from torch import Tensor

from anyshard.format.dtypes import Array
from anyshard.frameworks.torch import tensors
from anyshard.frameworks.torch.offload.private import dtensor_like
from anyshard.frameworks.torch.private import local_tensor
from anyshard.offloading.scratch import Scratch, Space

CHUNK = 1 << 20  # elements

_spaces: dict[int, Space] = {}  # by the address of a storage


def local(tensor: Tensor) -> Tensor:
    return local_tensor(tensor) if tensors.is_dtensor(type(tensor)) else tensor


def distribute_like(like: Tensor, data: Tensor) -> Tensor:
    """`data` as this rank's part of a tensor that is distributed as `like` is."""
    return dtensor_like(like, data) if tensors.is_dtensor(type(like)) else data


def is_offloadable(value: Any) -> bool:
    """Whether it is worth moving. Scalars stay where the optimizer put them."""
    if not isinstance(value, Tensor):
        return False
    data = local(value)
    plain = data.layout is torch.strided and not data.is_meta
    return plain and data.dim() > 0 and data.numel() > 0 and not tensors.is_composite(data)


def space_of(tensor: Tensor) -> Space | None:
    data = local(tensor)
    if not data.is_cpu or data.layout is not torch.strided:
        return None
    return _spaces.get(data.untyped_storage().data_ptr())


def room(space: Space | None, like: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros shaped, strided and distributed like `like`: in the space, or else on the device."""
    data = local(like)
    if space is None or not data.dim() or not data.numel():
        return distribute_like(like, torch.zeros_like(data, dtype=dtype, device=device))
    memory = space.reserve(data.numel() * dtype.itemsize)
    storage = torch.from_numpy(memory).untyped_storage()
    _spaces[storage.data_ptr()] = space
    weakref.finalize(memory, _spaces.pop, storage.data_ptr(), None).atexit = False
    strides = torch.empty_like(data, device="meta").stride()
    empty = torch.empty(0, dtype=dtype, device="cpu")
    return distribute_like(like, empty.set_(storage, 0, data.shape, strides))


def flat(dense: Tensor) -> Tensor:
    """The elements in the order that they have in memory."""
    return dense.as_strided((dense.numel(),), (1,))


def raw(run: Tensor) -> Array:
    return run.view(torch.uint8).numpy()


def same_order(a: Tensor, b: Tensor) -> bool:
    return all(n == 1 or s == t for n, s, t in zip(a.shape, a.stride(), b.stride(), strict=True))


def ordered_as(model: Tensor, data: Tensor) -> Tensor:
    """`data`, with its elements in the same order in memory as those of the dense `model`."""
    if same_order(model, data):
        return data
    return data.new_empty_strided(model.shape, model.stride()).copy_(data)


def read(run: Tensor) -> Tensor:
    """The values of a flat run, in memory."""
    space = space_of(run)
    if not isinstance(space, Scratch):
        return run
    values = torch.empty_like(run)
    space.download(raw(run), raw(values))
    return values


def write(values: Tensor, run: Tensor) -> None:
    space = space_of(run)
    if isinstance(space, Scratch):
        space.upload(raw(values.to("cpu", run.dtype, copy=True)), raw(run))
    else:
        run.copy_(values)


def runs(source: Tensor, target: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Short flat runs of a tensor and of the dense `target`, which correspond."""
    into = local(target).detach()
    data = ordered_as(into, local(source).detach())
    return list(zip(torch.split(flat(data), CHUNK), torch.split(flat(into), CHUNK), strict=True))


def copy(source: Tensor, target: Tensor) -> Tensor:
    for values, into in runs(source, target):
        write(read(values), into)
    return target
