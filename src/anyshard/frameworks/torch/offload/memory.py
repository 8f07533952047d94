"""Tensors over an offload backend's memory, and copies that leave files' pages out of memory.

A *run* is a one-dimensional, contiguous view of a tensor's elements, in their order in memory.
"""

import weakref
from typing import Any, TypeGuard

import torch
from torch import Tensor

from anyshard.format.dtypes import Array
from anyshard.frameworks.torch.offload.private import dtensor_like
from anyshard.frameworks.torch.parallel.dtensor import is_dtensor
from anyshard.frameworks.torch.tensors import is_composite, local_tensor
from anyshard.offloading.backends import DiskBackend, OffloadBackend

_WINDOW = 1 << 20  # elements

_backends: dict[int, OffloadBackend] = {}  # by the address of a storage


def placements(tensor: Tensor) -> object:
    return getattr(tensor, "placements", None)


def distribute_like(like: Tensor, data: Tensor) -> Tensor:
    """`data` as this rank's shard of a tensor that is distributed as `like` is."""
    return dtensor_like(like, data) if is_dtensor(type(like)) else data


def is_offloadable(value: Any) -> TypeGuard[Tensor]:
    """Whether it is a dense tensor worth moving. Scalars stay where the optimizer put them."""
    if not isinstance(value, Tensor):
        return False
    data = local_tensor(value)
    plain = data.layout is torch.strided and not data.is_meta
    return plain and data.dim() > 0 and data.numel() > 0 and not is_composite(data)


def backend_of(tensor: Tensor) -> OffloadBackend | None:
    """The backend whose memory the tensor lies in, if any."""
    data = local_tensor(tensor)
    if not data.is_cpu or data.layout is not torch.strided:
        return None
    return _backends.get(data.untyped_storage().data_ptr())


def zeros_like(
    like: Tensor, dtype: torch.dtype, backend: OffloadBackend | None, device: torch.device
) -> Tensor:
    """Zeros shaped, strided and distributed as `like` is: in the backend, or else on the device."""
    data = local_tensor(like)
    if backend is None or not data.dim() or not data.numel():
        return distribute_like(like, torch.zeros_like(data, dtype=dtype, device=device))
    reserved = backend.reserve(data.numel() * dtype.itemsize)
    storage = torch.from_numpy(reserved).untyped_storage()
    _backends[storage.data_ptr()] = backend
    weakref.finalize(reserved, _backends.pop, storage.data_ptr(), None).atexit = False
    strides = torch.empty_like(data, device="meta").stride()
    empty = torch.empty(0, dtype=dtype, device="cpu")
    return distribute_like(like, empty.set_(storage, 0, data.shape, strides))


def flat(dense: Tensor) -> Tensor:
    """A run of all the elements."""
    return dense.as_strided((dense.numel(),), (1,))


def raw(run: Tensor) -> Array:
    """The bytes of a run on the CPU, without a copy."""
    return run.view(torch.uint8).numpy()


def same_order(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape keep their elements in the same order in memory."""
    return all(n == 1 or s == t for n, s, t in zip(a.shape, a.stride(), b.stride(), strict=True))


def read(run: Tensor) -> Tensor:
    """The values of a run: a copy if it lies in a file, or else the run itself."""
    backend = backend_of(run)
    if not isinstance(backend, DiskBackend):
        return run
    values = torch.empty_like(run)
    backend.download(raw(run), raw(values))
    return values


def write(values: Tensor, run: Tensor) -> None:
    """Copy values of any dtype and device into a run, wherever that lies."""
    backend = backend_of(run)
    if isinstance(backend, DiskBackend):
        backend.upload(raw(values.to("cpu", run.dtype, copy=True)), raw(run))
    else:
        run.copy_(values)


def windows(source: Tensor, target: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Pairs of short runs that hold the same elements of `source` and of the dense `target`."""
    data, into = local_tensor(source).detach(), local_tensor(target).detach()
    if not same_order(into, data):
        data = data.new_empty_strided(into.shape, into.stride()).copy_(data)
    pairs = zip(torch.split(flat(data), _WINDOW), torch.split(flat(into), _WINDOW), strict=True)
    return list(pairs)


def copy(source: Tensor, target: Tensor) -> Tensor:
    """Fill `target` from `source`, a window at a time, and return it."""
    for values, into in windows(source, target):
        write(read(values), into)
    return target
