"""The device's kernels: the CPU's, queued on the current stream. Copies on the bus are logged."""

from functools import partial
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from support.simulated import memory, streams

_aten = torch.ops.aten
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_VIEWS = ("_reshape_alias", "as_strided", "unfold", "view", "view_as_complex", "view_as_real")
_libraries = []  # a registration lasts as long as its library


class Transfer(NamedTuple):
    """A copy between the host and the device."""

    inbound: bool
    nbytes: int
    is_async: bool  # which takes pinned, contiguous host memory and `non_blocking`
    is_duplex: bool  # another stream had a copy in the other direction still to run


TRANSFERS: list[Transfer] = []
LAUNCHES: list[str] = []  # the kernels, with the copies within the device
_in_flight = {}  # for each stream and direction, the position of its last transfer


def _seen_by_kernel(tensor):
    """A CPU tensor at the same address. It does not keep the device's memory from being freed."""
    if tensor.is_cpu:
        return tensor.detach().clone()  # a scalar, which a launch takes by value
    storage = tensor.untyped_storage()
    with torch.inference_mode(False):
        return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
            memory.storage_at(storage.data_ptr(), storage.nbytes(), "cpu"),
            tensor.storage_offset(),
            tensor.shape,
            tensor.stride(),
        )


def _run(operator, *args, **kwargs):
    with torch.inference_mode():  # whatever the thread that happens to wait is in
        return operator(*args, **kwargs)


_set_storage = partial(_aten.set_.source_Storage_storage_offset.redispatch, _ON_CPU)


def _set_whole_storage(tensor, storage):
    return _set_storage(tensor, storage, 0, [storage.nbytes() // tensor.itemsize], [1])


def _give_memory(tensor, like):
    storage = memory.allocate(like.untyped_storage().nbytes())
    return _set_storage(tensor, storage, 0, like.shape, like.stride())


def _empty(size, dtype=None, memory_format=None, **_):
    like = torch.empty(size, dtype=dtype, device="meta", memory_format=memory_format)
    return _give_memory(torch._C._acc.create_empty_tensor((0,), like.dtype), like)


def _empty_strided(size, stride, dtype=None, **_):
    like = torch.empty_strided(size, stride, dtype=dtype, device="meta")
    return _give_memory(torch._C._acc.create_empty_tensor((0,), like.dtype), like)


def _resize(tensor, size, memory_format=None):
    if tensor.shape == tuple(size):
        return tensor
    assert not tensor.numel(), "only empty outputs can be resized"
    return _give_memory(tensor, torch.empty(size, dtype=tensor.dtype, device="meta"))


def _copy(source, target, non_blocking=False):
    stream = streams.current()
    into, values = (t.detach() if t.is_cpu else _seen_by_kernel(t) for t in (target, source))
    if any(size > 1 and not step for size, step in zip(into.shape, into.stride(), strict=True)):
        into.copy_(values)  # raises, as torch does before a launch
    with streams.LOCK:
        stream.queue(partial(_run, into.copy_, values))
        if not (source.is_cpu or target.is_cpu):
            LAUNCHES.append("copy")
            return target
        inbound, host = source.is_cpu, source if source.is_cpu else target
        is_async = non_blocking and memory.is_pinned(host) and host.is_contiguous()
        is_duplex = any(
            other is not stream and direction != inbound and other.done < position
            for (other, direction), position in _in_flight.items()
        )
        _in_flight[stream, inbound] = stream.queued
        TRANSFERS.append(Transfer(inbound, host.nbytes, is_async, is_duplex))
    if not is_async:
        stream.synchronize()
    return target


def _launch(generator, operator, *args, **kwargs):
    """Any other operator. It is queued if its outputs exist, and else the stream is waited for."""
    schema, stream = operator._schema, streams.current()
    LAUNCHES.append(schema.name.removeprefix("aten::"))
    outputs = {a.name: kwargs[a.name] for a in schema.arguments if a.is_out}
    seen_args, seen_kwargs = tree_map_only(torch.Tensor, _seen_by_kernel, (args, kwargs))
    is_random = any(argument.name == "generator" for argument in schema.arguments)
    if is_random:
        seen_kwargs["generator"] = generator
    unsized = [name for name, output in outputs.items() if not output.numel()]
    for name in unsized:
        seen_kwargs[name] = torch.empty(outputs[name].shape, dtype=outputs[name].dtype)
    work = partial(_run, operator, *seen_args, **seen_kwargs)
    if schema.is_mutable and not unsized and not is_random:
        stream.queue(work)
    else:
        stream.synchronize()
        result = work()
        if not schema.is_mutable:
            return tree_map_only(torch.Tensor, _from_host, result)
        for name in unsized:
            _fill(_resize(outputs[name], seen_kwargs[name].shape), seen_kwargs[name])
    if not schema.returns:
        return None
    results = tuple(outputs.values()) or args[:1]
    return results if len(results) > 1 else results[0]


def _fill(tensor, values):
    """A kernel's result, which does not cross the bus."""
    streams.current().queue(partial(_run, _seen_by_kernel(tensor).copy_, values))
    return tensor


def _from_host(values):
    return _fill(torch.empty_like(values, device="sim", requires_grad=False), values)


def register(generator):
    """`generator` is the device's default one."""
    kernels, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([kernels, fallback])
    fallback.fallback(partial(_launch, generator), "PrivateUse1")
    own = {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "resize_": _resize,
        "set_.source_Storage": _set_whole_storage,
        "set_.source_Storage_storage_offset": _set_storage,
        "_copy_from": _copy,
        "_foreach_copy_": partial(_launch, generator, _aten._foreach_copy_.default),
        **{name: partial(getattr(_aten, name).default.redispatch, _ON_CPU) for name in _VIEWS},
    }
    for name, kernel in own.items():
        kernels.impl(name, kernel, "PrivateUse1")
