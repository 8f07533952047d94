"""An offloaded step, from top to bottom: prepare, plan the buckets, and update one at a time."""

from contextlib import closing, suppress
from typing import Any

import torch
from torch import Tensor

from anyshard.errors import CheckpointError
from anyshard.frameworks.torch.offload import algorithms, buckets, memory
from anyshard.frameworks.torch.offload.buckets import ParamUpdate, UpdateBucket
from anyshard.frameworks.torch.offload.manager import HALF, OffloadManager
from anyshard.frameworks.torch.offload.prefetcher import PartialUpdateError, Prefetcher, Swap
from anyshard.frameworks.torch.offload.segment import StagedSegment, prefetch
from anyshard.frameworks.torch.tensors import local_tensor
from anyshard.offloading.backends import DiskBackend


@torch.no_grad()
def step(optimizer: Any, manager: OffloadManager) -> None:
    """Update every parameter that has a gradient, as the optimizer's own step would."""
    manager.check_intact()
    unscale = None
    if manager.unscales and (overflow := getattr(optimizer, "found_inf", None)) is not None:
        if overflow.item():
            return
        if optimizer.grad_scale is not None:
            unscale = optimizer.grad_scale.double().reciprocal().float()
    manager.saves.wait()
    # Only a step is sure to see each parameter as it trains, and not gathered for a while.
    for parameter, master in list(manager.masters.items()):
        reshaped = local_tensor(master).shape != local_tensor(parameter).shape
        if reshaped or parameter.dtype not in HALF:
            del manager.masters[parameter]
    manager.migrate(optimizer)
    plan = [bucket for g in optimizer.param_groups for bucket in _plan(optimizer, manager, g)]
    try:
        _run(optimizer, plan, unscale)
    except PartialUpdateError as error:
        manager.partly_updated = True
        raise CheckpointError(
            f"{error}. The step was cut short, so restore a checkpoint before you train on"
        ) from error.__cause__
    updates = [segment.update for bucket in plan for segment in bucket.segments]
    manager.mark_synced(update.parameter for update in updates if update.master is not None)
    if not all(update.state for update in updates):  # new factored state is still on the device
        with suppress(CheckpointError):  # the next step reports it, before it changes anything
            manager.migrate(optimizer)
    if isinstance(manager.backend, DiskBackend):
        manager.backend.trim()


def _plan(optimizer: Any, manager: OffloadManager, group: dict[str, Any]) -> list[UpdateBucket]:
    """One group's buckets. A first step's state is allocated here, before any weight changes.

    That includes its scalars. Made among a bucket's temporaries, they would keep the heap from
    reusing that memory, and it would grow by a third of the state.
    """
    stepped = [parameter for parameter in group["params"] if parameter.grad is not None]
    if not stepped:
        return []
    weights = [_like_master(p) if p in manager.masters else p for p in stepped]
    new = [w for p, w in zip(stepped, weights, strict=True) if not optimizer.state.get(p)]
    settings = algorithms.settings(optimizer, group, weights, new)
    elementwise, updates = algorithms.is_elementwise(optimizer), []
    probed: dict[object, dict[str, Tensor]] = {}  # the first state of each kind of weight
    for parameter, weight in zip(stepped, weights, strict=True):
        state, grad = dict(optimizer.state.get(parameter, {})), parameter.grad
        local = elementwise and buckets.can_be_local(parameter, grad, state)
        update = ParamUpdate(parameter, grad, state, manager.masters.get(parameter), local=local)
        updates.append(update)
        if not any(map(memory.is_offloadable, state.values())) and memory.is_offloadable(parameter):
            kind = weight.dim(), weight.dtype, weight.device, grad.is_sparse
            if kind not in probed:
                probed[kind] = algorithms.first_state(optimizer, settings, weight, grad.is_sparse)
            for field, value in probed[kind].items():
                if value.dim():
                    update.new_state[field] = manager.zeros(parameter, parameter, value.dtype)
                else:
                    update.new_state[field] = torch.empty_like(value)
    return buckets.fill(settings, updates)


def _like_master(parameter: Tensor) -> Tensor:
    """A placeholder with the dtype, device and shape that the master has when it is updated."""
    device = local_tensor(parameter).device
    return torch.empty((), dtype=torch.float32, device=device).expand(parameter.shape)


def _run(optimizer: Any, plan: list[UpdateBucket], unscale: Tensor | None) -> None:
    """While one bucket is updated, the one before is written back and the one after is fetched."""
    with closing(Prefetcher(duplex=buckets.three_fit(plan))) as prefetcher:
        fetching = [prefetch(prefetcher, 0, plan[0])] if plan else []
        updated: list[Swap] = []
        for turn, bucket in enumerate(plan):
            prefetcher.wait()
            prefetcher.start(updated, inbound=False)
            if turn + 1 < len(plan):
                fetching.append(prefetch(prefetcher, turn + 1, plan[turn + 1]))
            updated = _update(optimizer, bucket, fetching.pop(0), unscale)
        prefetcher.start(updated, inbound=False)


def _update(
    optimizer: Any, bucket: UpdateBucket, segments: list[StagedSegment], unscale: Tensor | None
) -> list[Swap]:
    """Step a bucket that has arrived on the device, and return the state to write back."""
    states = dict(segment.before_step(unscale) for segment in segments)
    algorithms.step(optimizer, bucket.settings, states)
    swaps = []
    for segment, (weight, state) in zip(segments, states.items(), strict=True):
        swaps += segment.after_step(weight, state)
        if segment.last and state:
            optimizer.state[segment.update.parameter].update(state)
    return swaps
