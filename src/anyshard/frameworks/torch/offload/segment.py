"""A segment on the device: the tensors that the optimizer gets, and where its results go."""

from typing import Any

import torch
from torch import Tensor

from anyshard.frameworks.torch.offload import memory
from anyshard.frameworks.torch.offload.buckets import Segment, UpdateBucket
from anyshard.frameworks.torch.offload.manager import sync_master
from anyshard.frameworks.torch.offload.prefetcher import Prefetcher, Swap, must_copy
from anyshard.frameworks.torch.tensors import local_tensor, written


class StagedSegment:
    """A `Segment` during its bucket's turn, with the device's copies of its offloaded tensors.

    `copies` has those as runs, by the identity of the offloaded local tensor. A tensor that is
    not in it is already on the device, and is updated in place.
    """

    def __init__(self, segment: Segment) -> None:
        self.update, self.cut, self.last = segment
        self.copies: dict[int, Tensor] = {}

    def run_of(self, data: Tensor) -> Tensor:
        """This segment's elements of a local tensor."""
        return memory.flat(data)[self.cut or slice(None)]

    def _on_device(self, value: Tensor) -> Tensor:
        """This segment's share of a tensor, on the device, in the form that the optimizer gets."""
        data = local_tensor(value)
        copy = self.copies.get(id(data))
        if self.cut is not None:
            return self.run_of(data.detach()) if copy is None else copy
        if copy is None:
            return (data if self.update.local else value).detach()
        data = copy.as_strided(data.shape, data.stride())
        return data if self.update.local else memory.distribute_like(value, data)

    def before_step(self, unscale: Tensor | None) -> tuple[Tensor, dict[str, Any]]:
        """The weight to update, which is the master if there is one, and its state."""
        update = self.update
        weight, grad = update.parameter, update.grad
        if update.master is not None or update.local:
            weight, grad = self._on_device(weight), self._on_device(grad)
            if update.master is not None:
                master = self._on_device(update.master)
                sync_master(local_tensor(master), local_tensor(weight))
                weight, grad = master, grad.float()
            if weight.dtype != grad.dtype:
                weight.grad_dtype = None
            weight.grad = grad
        if unscale is not None:
            local_tensor(grad).mul_(unscale.to(grad.device))
        state = dict(update.state)
        for field, value in state.items():
            if isinstance(value, Tensor) and value.dim() and value.layout is torch.strided:
                state[field] = self._on_device(value)
            elif isinstance(value, Tensor) and not self.last:  # segments start from one step count
                state[field] = value.clone()
        return weight, state

    def after_step(self, weight: Tensor, state: dict[str, Any]) -> list[Swap]:
        """Round a master into its parameter, and return the swaps that write results back.

        In `state`, the device's tensors are replaced by those that `optimizer.state` is to keep.
        """
        update, changed = self.update, []
        if update.master is not None:
            local_tensor(self._on_device(update.parameter)).copy_(local_tensor(weight))
            changed.append(update.master)
        for field, value in state.items():
            if not isinstance(value, Tensor):
                continue
            if not value.dim():
                if self.last and type(value) is Tensor and field in update.new_state:
                    state[field] = update.new_state[field].copy_(value)
                continue
            kept = update.new_state.get(field, update.state.get(field))
            if kept is not None and self._copy_if_fits(local_tensor(value), kept):
                changed.append(kept)
                # An operation in place may have changed the placements.
                if not update.local and memory.placements(value) != memory.placements(kept):
                    kept = memory.distribute_like(value, local_tensor(kept))
                state[field] = kept
            elif update.local:
                assert self.cut is None, f"no room was made for {field}"
                state[field] = memory.distribute_like(update.parameter, value)
            elif memory.is_offloadable(value):  # it may be a view of the prefetcher's buffer
                state[field] = value.clone()
        if self.last and weight is not update.parameter:
            written(update.parameter)
        copied = (data for data in map(local_tensor, changed) if id(data) in self.copies)
        return [Swap(self.run_of(data), self.copies[id(data)]) for data in copied]

    def _copy_if_fits(self, value: Tensor, kept: Tensor) -> bool:
        """Put a result in the device's copy of `kept`, unless its layout, shape or dtype differ."""
        if value.layout is not torch.strided or kept.layout is not torch.strided:
            return False
        target = local_tensor(self._on_device(kept))
        if (value.shape, value.dtype) != (target.shape, target.dtype):
            return False
        if value.data_ptr() != target.data_ptr():
            target.copy_(value)
        return True


def prefetch(prefetcher: Prefetcher, turn: int, bucket: UpdateBucket) -> list[StagedSegment]:
    """Start to bring a bucket's state to its device. New state gets room there, but no copy."""
    segments = [StagedSegment(segment) for segment in bucket.segments]
    away = [(s, t) for s in segments for t in s.update.offloaded() if must_copy(t, bucket.device)]
    runs = [segment.run_of(data) for segment, data in away]
    copies, swaps = prefetcher.reserve(turn, bucket.device, runs), []
    for (segment, data), run, copy in zip(away, runs, copies, strict=True):
        segment.copies[id(data)] = copy
        if not any(data is local_tensor(new) for new in segment.update.new_state.values()):
            swaps.append(Swap(run, copy))
    prefetcher.start(swaps, inbound=True)
    return segments
