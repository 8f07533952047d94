"""Where one optimizer's state and master weights live."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from anyshard.errors import CheckpointError
from anyshard.frameworks.torch import private
from anyshard.frameworks.torch.offload import algorithms, memory, segment
from anyshard.frameworks.torch.offload.buckets import (
    ParamUpdate,
    UpdateBucket,
    buckets,
    can_be_local,
)
from anyshard.frameworks.torch.offload.prefetcher import Bounces, PartialUpdateError
from anyshard.frameworks.torch.offload.private import UNSCALES
from anyshard.offloading.scratch import Readers, Scratch, Space

HALF = (torch.bfloat16, torch.float16)


def parameters(optimizer: Any) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _version(parameter: Tensor) -> tuple[int, int]:
    return private.version(parameter), private.version(memory.local(parameter))


class OffloadManager:
    """The state stays in `optimizer.state`, as host tensors over the space's memory.

    So `state_dict`, and whatever else looks at it, sees true values. The manager never refers to
    its optimizer, so that both end when the program drops the optimizer.
    """

    def __init__(self) -> None:
        self.readers = Readers()
        self.space: Space | None = None  # None: with the parameters
        self.wants_masters = False
        self.masters: dict[Tensor, Tensor] = {}
        self.partly_updated = False
        self.unscales = False  # for GradScaler, which leaves fp16 gradients to the optimizer
        self._versions: dict[Tensor, tuple[int, int]] = {}  # when the master last matched
        self._bounces: Bounces = {}
        self._known: tuple[int, set[int]] = 0, set()  # how many parameters it had, and which

    def room(self, parameter: Tensor, like: Tensor, dtype: torch.dtype) -> Tensor:
        return memory.room(self.space, like, dtype, memory.local(parameter).device)

    def needs_master(self, parameter: Tensor) -> bool:
        wanted = self.wants_masters and parameter.requires_grad and parameter.dtype in HALF
        return wanted and not memory.local(parameter).is_meta

    def state_dtype(self, parameter: Tensor, dtype: torch.dtype) -> torch.dtype:
        wide = parameter in self.masters or self.needs_master(parameter)
        return torch.float32 if wide and dtype in HALF else dtype

    def lacks_master(self, optimizer: Any, parameter: Tensor) -> bool:
        """Whether it is the optimizer's, and has been added or unfrozen since the last step."""
        if parameter in self.masters or not self.needs_master(parameter):
            return False
        count = sum(len(group["params"]) for group in optimizer.param_groups)
        if count != self._known[0]:
            self._known = count, set(map(id, parameters(optimizer)))
        return id(parameter) in self._known[1]

    def replace_masters(self, masters: dict[Tensor, Tensor]) -> None:
        """The weights that go with them may be loaded later. `migrate` makes the missing ones."""
        self.masters = masters
        self._versions = {parameter: _version(parameter) for parameter in masters}

    def check_intact(self) -> None:
        if self.partly_updated:
            raise CheckpointError(
                "the offload folder failed in the middle of a step, so the optimizer's state is "
                "partly updated. Restore a checkpoint"
            )

    @torch.no_grad()
    def migrate(self, optimizer: Any) -> None:
        """Move in what is elsewhere, and make missing masters. If room runs out, nothing moves."""
        moves: list[tuple[dict[Any, Tensor], Any, Tensor, torch.dtype]] = []
        for parameter in parameters(optimizer):
            if parameter in self.masters:
                if self._misplaced(parameter, self.masters[parameter]):
                    moves.append((self.masters, parameter, parameter, torch.float32))
            elif self.needs_master(parameter):
                moves.append((self.masters, parameter, parameter, torch.float32))
            state = optimizer.state.get(parameter, {})
            for field, value in state.items():
                if isinstance(value, Tensor) and value.layout is torch.strided:
                    dtype = self.state_dtype(parameter, value.dtype)
                    if dtype != value.dtype or self._misplaced(parameter, value):
                        moves.append((state, field, parameter, dtype))
        # Room in files takes no memory, so all is claimed first. Otherwise each old tensor is
        # dropped before the next is made.
        rooms: Any = (self.room(p, owner.get(key, p), dtype) for owner, key, p, dtype in moves)
        if isinstance(self.space, Scratch):
            rooms = list(rooms)
        for (owner, key, parameter, _), room in zip(moves, rooms, strict=True):
            if key not in owner:
                self._versions[parameter] = _version(parameter)
            owner[key] = memory.copy(owner.get(key, parameter), room)
        if not getattr(optimizer, UNSCALES, False):
            self.unscales = any(parameter.dtype is torch.float16 for parameter in self.masters)
            if self.unscales:
                setattr(optimizer, UNSCALES, True)

    def _misplaced(self, parameter: Tensor, value: Tensor) -> bool:
        if not memory.is_offloadable(value):
            return False
        if memory.space_of(value) is not self.space:
            return True
        return self.space is None and memory.local(value).device != memory.local(parameter).device

    @torch.no_grad()
    def current_master(self, parameter: Tensor) -> Tensor:
        """The master, in line with whatever was written to the parameter since the last step."""
        master = self.masters[parameter]
        same_shape = memory.local(master).shape == memory.local(parameter).shape
        if same_shape and self._versions.get(parameter) != _version(parameter):
            for weight, run in memory.runs(parameter, master):
                values = memory.read(run).to("cpu", copy=True)
                if segment.follow(values, weight.cpu()):
                    self.readers.wait()
                    memory.write(values, run)
            self._versions[parameter] = _version(parameter)
        return master

    @torch.no_grad()
    def step(self, optimizer: Any) -> None:
        self.check_intact()
        unscale = None
        if self.unscales and (overflow := getattr(optimizer, "found_inf", None)) is not None:
            if overflow.item():
                return
            if optimizer.grad_scale is not None:
                unscale = optimizer.grad_scale.double().reciprocal().float()
        self.readers.wait()
        # Only a step is sure to see each parameter as it trains, and not gathered for a while.
        for parameter, master in list(self.masters.items()):
            reshaped = memory.local(master).shape != memory.local(parameter).shape
            if reshaped or parameter.dtype not in HALF:
                del self.masters[parameter]
        self.migrate(optimizer)
        plan = [bucket for g in optimizer.param_groups for bucket in self._plan(optimizer, g)]
        try:
            segment.run(optimizer, plan, self._bounces, unscale)
        except PartialUpdateError as error:
            self.partly_updated = True
            raise CheckpointError(
                f"{error}. The step was cut short, so restore a checkpoint before you train on"
            ) from error.__cause__
        stepped = [unit.job for bucket in plan for unit in bucket.units]
        self._versions.update(
            (job.parameter, _version(job.parameter)) for job in stepped if job.master is not None
        )
        if not all(job.state for job in stepped):  # new factored state has no room yet
            with suppress(CheckpointError):  # the next step reports it, before it changes anything
                self.migrate(optimizer)
        if isinstance(self.space, Scratch):
            self.space.trim()

    def _plan(self, optimizer: Any, group: dict[str, Any]) -> list[UpdateBucket]:
        """Room for a first step's state is made here, before any parameter changes."""
        stepped = [parameter for parameter in group["params"] if parameter.grad is not None]
        if not stepped:
            return []
        weights = [self._weight(parameter) for parameter in stepped]
        new = [w for p, w in zip(stepped, weights, strict=True) if not optimizer.state.get(p)]
        settings = algorithms.settings(optimizer, group, weights, new)
        is_elementwise, jobs = algorithms.is_elementwise(optimizer), []
        known: dict[Any, dict[str, Tensor]] = {}
        for parameter, weight in zip(stepped, weights, strict=True):
            state, grad = dict(optimizer.state.get(parameter, {})), parameter.grad
            local = is_elementwise and can_be_local(parameter, grad, state)
            jobs.append(ParamUpdate(parameter, grad, state, self.masters.get(parameter), local))
            if not any(map(memory.is_offloadable, state.values())) and memory.is_offloadable(
                parameter
            ):
                kind = weight.dim(), weight.dtype, weight.device, grad.is_sparse
                if kind not in known:
                    known[kind] = algorithms.first_state(optimizer, settings, weight, kind[-1])
                for field, value in known[kind].items():
                    # Scalars too: made among a bucket's temporaries, they would keep the heap
                    # from reusing that room, which then grows by a third of the state.
                    jobs[-1].spare[field] = (
                        self.room(parameter, parameter, value.dtype)
                        if value.dim()
                        else torch.empty_like(value)
                    )
        return buckets(settings, jobs)

    def _weight(self, parameter: Tensor) -> Tensor:
        """Something with the dtype, device and dimensions of what the optimizer will update."""
        if parameter not in self.masters:
            return parameter
        device = memory.local(parameter).device
        return torch.empty((), dtype=torch.float32, device=device).expand(parameter.shape)
