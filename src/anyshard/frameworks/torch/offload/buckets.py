"""Cuts a step into buckets that give the same bits as the whole."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyshard.frameworks.torch import tensors
from anyshard.frameworks.torch.offload import memory

# Bytes of state. On a CPU a small bucket stays in the cache; a GPU needs long kernels.
HOST_BUCKET = 16 << 20
DEVICE_BUCKET = 64 << 20
_LANES = 128  # elements: a multiple of every CPU's vector loop
_GRAIN = 32768  # elements: torch gives a thread no fewer


@dataclass(slots=True, eq=False)
class ParamUpdate:
    """One parameter's update."""

    parameter: Tensor
    grad: Tensor
    state: dict[str, Any]  # as it was before the step
    master: Tensor | None
    local: bool  # it is stepped as plain memory, which needs no other rank and may be cut
    spare: dict[str, Tensor] = field(default_factory=dict)  # room for what a first step makes

    def homes(self) -> list[Tensor]:
        found: tuple[Any, ...] = (*self.state.values(), *self.spare.values(), self.master)
        return [memory.local(value) for value in found if memory.is_offloadable(value)]


class Segment(NamedTuple):
    job: ParamUpdate
    cut: slice | None  # of the local elements
    last: bool = True


class UpdateBucket(NamedTuple):
    group: dict[str, Any]
    device: torch.device
    units: list[Segment]


def can_be_local(parameter: Any, grad: Any, state: dict[str, Any]) -> bool:
    """The answer is the same on all ranks."""
    if grad.layout is not torch.strided or not parameter.dim() or tensors.is_composite(parameter):
        return False
    if not tensors.is_dtensor(type(parameter)):
        return True
    shaped = (grad, *(v for v in state.values() if isinstance(v, Tensor) and v.dim()))
    return all(getattr(tensor, "placements", None) == parameter.placements for tensor in shaped)


def _cuts(job: ParamUpdate, limit: int) -> list[slice] | None:
    """None if the parameter is stepped whole."""
    weight, homes = memory.local(job.parameter), job.homes()
    size, width = weight.numel(), sum(home.itemsize for home in homes)
    if not job.local or size * width <= limit:
        return None
    # Kernels walk tensors of one dense order as one run, and others in ways of their own.
    dense = torch.empty_like(weight, device="meta")
    for other in (weight, memory.local(job.grad), *homes):
        if other.shape != weight.shape or not memory.same_order(dense, other):
            return None
    # A CPU kernel rounds differently in the scalar loop that ends each thread's share. So either
    # no share has such an end, or there is one thread and the end stays where it is.
    threads = torch.get_num_threads() if weight.is_cpu else 1
    if threads > 1 and (size % (threads * _LANES) or size < threads * _GRAIN):
        return None
    least = threads * _GRAIN if threads > 1 else _LANES
    step = max(limit // width // least, 1) * least
    starts = list(range(0, max(size - least, 0) + 1, step))
    return [slice(a, b) for a, b in zip(starts, [*starts[1:], size], strict=True)]


def _units(job: ParamUpdate, limit: int) -> Iterator[tuple[Segment, int]]:
    """With each, the bytes that it counts for."""
    homes, cuts = job.homes(), _cuts(job, limit)
    if cuts is not None:
        width = sum(home.itemsize for home in homes)
        for cut in cuts:
            yield Segment(job, cut, cut is cuts[-1]), (cut.stop - cut.start) * width
    elif _collective(job):  # ranks must fill their buckets alike, whatever their shards' sizes
        parameter: Any = job.parameter
        shards = 1
        for axis, placement in enumerate(parameter.placements):
            shards *= 1 if placement.is_replicate() else parameter.device_mesh.size(axis)
        yield Segment(job, None), 12 * parameter.numel() // shards
    else:
        yield Segment(job, None), sum(home.nbytes for home in homes)


def _collective(job: ParamUpdate) -> bool:
    return not job.local and tensors.is_dtensor(type(job.parameter))


def buckets(group: dict[str, Any], jobs: list[ParamUpdate]) -> list[UpdateBucket]:
    kinds: dict[tuple[torch.device, bool], list[ParamUpdate]] = {}
    for job in jobs:
        kinds.setdefault((memory.local(job.parameter).device, _collective(job)), []).append(job)
    found: list[UpdateBucket] = []
    for (device, _), members in kinds.items():
        limit, used = HOST_BUCKET if device.type == "cpu" else DEVICE_BUCKET, None
        for unit, size in (unit for job in members for unit in _units(job, limit)):
            if used is None or used + size > limit:
                found.append(UpdateBucket(group, device, []))
                used = 0
            found[-1].units.append(unit)
            used += size
    return found
