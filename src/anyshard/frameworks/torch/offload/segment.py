"""The step itself: the optimizer's own code, run on one bucket after another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard.frameworks.torch import tensors
from anyshard.frameworks.torch.offload import algorithms, memory
from anyshard.frameworks.torch.offload.buckets import Segment, UpdateBucket
from anyshard.frameworks.torch.offload.prefetcher import (
    Bounces,
    Prefetcher,
    Transfer,
    conveyor,
    must_travel,
)


def follow(master: Tensor, weight: Tensor) -> bool:
    """Make a master take the weights that something other than the step has changed."""
    rounded = master.to(weight.dtype)
    if master.is_cpu and _same_bits(rounded, weight):  # on a GPU, asking would stall the queue
        return False
    torch.where(rounded == weight, master, weight, out=master)
    return True


def _same_bits(a: Tensor, b: Tensor) -> bool:
    if a.is_contiguous() and b.is_contiguous() and not (a.numel() % 4 or b.storage_offset() % 4):
        a, b = a.view(-1).view(torch.int64), b.view(-1).view(torch.int64)  # four times as fast
    return torch.equal(a, b)


class StagedSegment:
    """A unit while it is on the device."""

    def __init__(self, unit: Segment) -> None:
        self.job, self.cut, self.last = unit
        self.staged: dict[int, Tensor] = {}  # by the identity of the stored local tensor

    def run(self, home: Tensor) -> Tensor:
        return memory.flat(home)[self.cut or slice(None)]

    def present(self, value: Tensor) -> Tensor:
        """This unit's share of a tensor, on the device, in the form that the optimizer gets."""
        data = memory.local(value)
        staged = self.staged.get(id(data))
        if self.cut is not None:
            return self.run(data.detach()) if staged is None else staged
        if staged is None:
            return (data if self.job.local else value).detach()
        data = staged.as_strided(data.shape, data.stride())
        return data if self.job.local else memory.distribute_like(value, data)

    def before(self, unscale: Tensor | None) -> tuple[Tensor, dict[str, Any]]:
        """The weight to update, with its gradient, and its state."""
        job = self.job
        if job.master is None and not job.local:
            weight, grad = job.parameter, job.grad
        else:
            weight, grad = self.present(job.parameter), self.present(job.grad)
            if job.master is not None:
                master = self.present(job.master)
                follow(memory.local(master), memory.local(weight))
                weight, grad = master, grad.float()
            if weight.dtype != grad.dtype:
                weight.grad_dtype = None
            weight.grad = grad
        if unscale is not None:
            memory.local(grad).mul_(unscale.to(grad.device))
        state = dict(job.state)
        for field, value in state.items():
            if isinstance(value, Tensor) and value.dim() and value.layout is torch.strided:
                state[field] = self.present(value)
            elif isinstance(value, Tensor) and not self.last:  # every cut starts from one count
                state[field] = value.clone()
        return weight, state

    def after(self, weight: Tensor, state: dict[str, Any]) -> list[Transfer]:
        """Put the results in their places, and return what has to be carried home."""
        job, homes = self.job, []
        if job.master is not None:
            memory.local(self.present(job.parameter)).copy_(memory.local(weight))
            homes.append(job.master)
        for field, value in state.items():
            if not isinstance(value, Tensor):
                continue
            if not value.dim():
                if self.last and type(value) is Tensor and field in job.spare:
                    state[field] = job.spare[field].copy_(value)
                continue
            home = job.spare.get(field, job.state.get(field))
            if home is not None and self._keep(memory.local(value), home):
                homes.append(home)
                # An operation in place may have changed the placements.
                moved = not job.local and _placements(value) != _placements(home)
                state[field] = memory.distribute_like(value, memory.local(home)) if moved else home
            elif job.local:
                assert self.cut is None, f"no room was made for {field}"
                state[field] = memory.distribute_like(job.parameter, value)
            elif memory.is_offloadable(value):  # it may be a view of the conveyor's buffer
                state[field] = value.clone()
        if self.last and weight is not job.parameter:
            tensors.written(job.parameter)
        travelling = (data for data in map(memory.local, homes) if id(data) in self.staged)
        return [Transfer(self.run(data), self.staged[id(data)]) for data in travelling]

    def _keep(self, value: Tensor, home: Tensor) -> bool:
        if value.layout is not torch.strided or home.layout is not torch.strided:
            return False
        place = memory.local(self.present(home))
        if (value.shape, value.dtype) != (place.shape, place.dtype):
            return False
        if value.data_ptr() != place.data_ptr():
            place.copy_(value)
        return True


def _placements(tensor: Tensor) -> Any:
    return getattr(tensor, "placements", None)


def _fetch(prefetcher: Prefetcher, turn: int, bucket: UpdateBucket) -> list[StagedSegment]:
    parts = [StagedSegment(unit) for unit in bucket.units]
    away = [(p, home) for p in parts for home in p.job.homes() if must_travel(home, bucket.device)]
    runs = [part.run(home) for part, home in away]
    loads = []
    for (part, home), run, staged in zip(
        away, runs, prefetcher.stage(turn, bucket.device, runs), strict=True
    ):
        part.staged[id(home)] = staged
        if not any(home is memory.local(spare) for spare in part.job.spare.values()):
            loads.append(Transfer(run, staged))
    prefetcher.start(loads, inbound=True)
    return parts


def _update(
    optimizer: Any, bucket: UpdateBucket, parts: list[StagedSegment], unscale: Tensor | None
) -> list[Transfer]:
    states = dict(part.before(unscale) for part in parts)
    algorithms.step(optimizer, bucket.group, states)
    loads = []
    for part, (weight, state) in zip(parts, states.items(), strict=True):
        loads += part.after(weight, state)
        if part.last and state:
            optimizer.state[part.job.parameter].update(state)
    return loads


def run(
    optimizer: Any, buckets: Sequence[UpdateBucket], bounces: Bounces, unscale: Tensor | None
) -> None:
    with conveyor(bounces) as prefetcher:
        coming = [_fetch(prefetcher, 0, bucket) for bucket in buckets[:1]]
        done: list[Transfer] = []
        for turn, bucket in enumerate(buckets):
            prefetcher.wait()
            prefetcher.start(done, inbound=False)
            if turn + 1 < len(buckets):
                coming.append(_fetch(prefetcher, turn + 1, buckets[turn + 1]))
            done = _update(optimizer, bucket, coming.pop(0), unscale)
        prefetcher.start(done, inbound=False)
