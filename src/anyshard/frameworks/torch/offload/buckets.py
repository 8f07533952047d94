"""Divides a step into buckets of bounded size, which together give the same bits as the whole."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyshard.frameworks.torch.offload import memory
from anyshard.frameworks.torch.parallel.dtensor import is_dtensor
from anyshard.frameworks.torch.tensors import is_composite, local_tensor

# Bytes of state. On a CPU a small bucket stays in the cache; a GPU needs long kernels.
HOST_BUCKET = 16 << 20
DEVICE_BUCKET = 42 << 20
_LANES = 128  # elements: a multiple of every CPU's vector loop
_GRAIN = 32768  # elements: torch gives a thread no fewer
_STATE_BYTES = 12  # an estimate for each element: two moments and a master, in fp32


@dataclass(slots=True, eq=False)
class ParamUpdate:
    """What one parameter's update reads and writes.

    Attributes:
        state: The parameter's state as it was before the step.
        local: Whether it is stepped as plain local memory, which needs no other rank and may be
            cut into segments. Otherwise the optimizer gets it whole, and as a DTensor if it is one.
        new_state: Tensors allocated in advance for the state that a first step creates.
    """

    parameter: Tensor
    grad: Tensor
    state: dict[str, Any]
    master: Tensor | None
    local: bool
    new_state: dict[str, Tensor] = field(default_factory=dict)

    @property
    def collective(self) -> bool:
        """Whether the optimizer may communicate with other ranks while it updates this."""
        return not self.local and is_dtensor(type(self.parameter))

    def offloaded(self) -> list[Tensor]:
        """The local tensors of the state and the master, without the scalars."""
        found = (*self.state.values(), *self.new_state.values(), self.master)
        return [local_tensor(value) for value in found if memory.is_offloadable(value)]


class Segment(NamedTuple):
    """The part of a parameter's update that is done in one bucket.

    `cut` is a range of the local elements in their order in memory, or None for the whole
    parameter. `last` says that no other segment of the parameter follows.
    """

    update: ParamUpdate
    cut: slice | None = None
    last: bool = True


class UpdateBucket(NamedTuple):
    """Segments of one parameter group and device that one call of the optimizer's step updates."""

    settings: dict[str, Any]
    device: torch.device
    segments: list[Segment]
    sizes: list[int]  # the bytes of each segment's state


def can_be_local(parameter: Any, grad: Any, state: dict[str, Any]) -> bool:
    """Whether an elementwise update can work on the local tensors. All ranks answer alike."""
    if grad.layout is not torch.strided or not parameter.dim() or is_composite(parameter):
        return False
    if not is_dtensor(type(parameter)):
        return True
    shaped = (grad, *(v for v in state.values() if isinstance(v, Tensor) and v.dim()))
    return all(memory.placements(tensor) == parameter.placements for tensor in shaped)


def fill(settings: dict[str, Any], updates: list[ParamUpdate]) -> list[UpdateBucket]:
    """Pack a group's updates into buckets, in order. Collective ones get buckets of their own."""
    kinds: dict[tuple[torch.device, bool], list[ParamUpdate]] = {}
    for update in updates:
        device = local_tensor(update.parameter).device
        kinds.setdefault((device, update.collective), []).append(update)
    buckets: list[UpdateBucket] = []
    for (device, _), members in kinds.items():
        limit, used = HOST_BUCKET if device.type == "cpu" else DEVICE_BUCKET, None
        for update in members:
            for segment, size in _segments(update, limit):
                if used is None or used + size > limit:
                    buckets.append(UpdateBucket(settings, device, [], []))
                    used = 0
                buckets[-1].segments.append(segment)
                buckets[-1].sizes.append(size)
                used += size
    return buckets


def three_fit(plan: list[UpdateBucket]) -> bool:
    """Whether an accelerator has room for three buckets. A tensor that is not cut may be larger."""
    limit = DEVICE_BUCKET + DEVICE_BUCKET // 64  # the last segment of a tensor may be a bit longer
    return all(bucket.device.type != "cpu" and sum(bucket.sizes) <= limit for bucket in plan)


def _segments(update: ParamUpdate, limit: int) -> Iterator[tuple[Segment, int]]:
    """An update's segments, each with the bytes that it counts for in a bucket."""
    offloaded = update.offloaded()
    if (cuts := _cuts(update, offloaded, limit)) is not None:
        width = sum(data.itemsize for data in offloaded)
        for cut in cuts:
            yield Segment(update, cut, last=cut is cuts[-1]), (cut.stop - cut.start) * width
    elif update.collective:  # ranks must fill their buckets alike, whatever their shards' sizes
        parameter: Any = update.parameter
        axes = (axis for axis, p in enumerate(parameter.placements) if not p.is_replicate())
        shards = prod(parameter.device_mesh.size(axis) for axis in axes)
        yield Segment(update), _STATE_BYTES * parameter.numel() // shards
    else:
        yield Segment(update), sum(data.nbytes for data in offloaded)


def _cuts(update: ParamUpdate, offloaded: list[Tensor], limit: int) -> list[slice] | None:
    """Ranges of elements whose state is about `limit` bytes, or None to step the parameter whole.

    A CPU kernel rounds differently in the scalar loop that ends each thread's share. So a cut keeps
    the bits only if no share has such an end, or there is one thread and the end stays where it is.
    """
    weight = local_tensor(update.parameter)
    size, width = weight.numel(), sum(data.itemsize for data in offloaded)
    if not update.local or size * width <= limit:
        return None
    # Kernels walk tensors of one dense order as one run, and others in ways of their own.
    dense = torch.empty_like(weight, device="meta")
    for other in (weight, local_tensor(update.grad), *offloaded):
        if other.shape != weight.shape or not memory.same_order(dense, other):
            return None
    threads = torch.get_num_threads() if weight.is_cpu else 1
    if threads > 1 and (size % (threads * _LANES) or size < threads * _GRAIN):
        return None
    least = threads * _GRAIN if threads > 1 else _LANES
    step = max(limit // width // least, 1) * least
    starts = list(range(0, max(size - least, 0) + 1, step))
    return [slice(a, b) for a, b in zip(starts, [*starts[1:], size], strict=True)]
