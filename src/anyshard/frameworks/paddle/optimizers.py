"""A Paddle optimizer's state, by parameter."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import paddle
import paddle.distributed as dist

from anyshard.engine.shards import LocalShard, StagingEvents
from anyshard.format.adam import FROM_PADDLE, POWERS
from anyshard.frameworks.paddle import masters, parallel, private, tensors
from anyshard.frameworks.paddle.offload import OffloadedAdam, offloaded_shard
from anyshard.frameworks.paddle.parallel import custom, described_optimizers
from anyshard.frameworks.paddle.parallel.sharding import Sharding, Slot
from anyshard.frameworks.paddle.settings import group_settings, load_settings
from anyshard.layout import Layout, Shape
from anyshard.offloading.backends import PendingSaves
from anyshard.state.frontend.modules import ModuleTensor
from anyshard.state.frontend.optimizers import (
    Allocation,
    LoadedSettings,
    LoadedStates,
    OptimizerView,
    ParamGroup,
)

_SAVES = "_anyshard_saves"  # an attribute of the optimizer


class _StateSlot(NamedTuple):
    """Where a member's state is on this rank, and which elements of the global tensor it has."""

    path: str
    slot: Slot
    layout: Layout


class PaddleOptimizer(OptimizerView):
    """The view of a Paddle optimizer, inside any of the wrappers that `parallel/` knows.

    Adam's moments and settings go by PyTorch's names in a checkpoint. Paddle's own masters, those
    of `multi_precision`, are given to the layer's members by `adopt`.
    """

    def __init__(self, optimizer: Any) -> None:
        self._unwrapped = unwrapped = parallel.unwrap(optimizer)
        internals, self._place_state = unwrapped.internals, unwrapped.place_state
        self._outer, self._internals, plain = optimizer, internals, type(internals.optimizer)
        own = (k for k in plain.__mro__ if k.__module__.startswith("paddle.optimizer."))
        kind = next((k for k in own if k is not paddle.optimizer.Optimizer), plain)
        self.algorithm = "Adam" if kind.__name__ == "AdamW" else kind.__name__
        self._saved_names = FROM_PADDLE if self.algorithm == "Adam" else {}
        self._live_names = {saved: live for live, saved in self._saved_names.items()}
        self._groups = internals.groups() or [{"params": internals.parameters()}]
        self._parameters = [group["params"] for group in self._groups]
        self._slots: Mapping[int, Slot] | None = None  # unless the state is divided
        if unwrapped.sharding is not None:
            self._divide(unwrapped.sharding)
        self.extra = custom.extra_state(unwrapped.custom, internals)
        self._fit_to_save = False
        self._places: dict[ModuleTensor, _StateSlot] = {}
        self._wide_moments = self.algorithm == "Adam" and not internals.low_precision_moments
        # By the name of the stepped tensor. The optimizer gets them only if a load succeeds.
        self._new_masters: dict[str, Any] = {}
        self._fused: dict[str, dict[str, Any]] = {}  # the fields that several parameters share
        self._offload = OffloadedAdam.of(internals)

    def _divide(self, sharding: Sharding) -> None:
        self.label, self._parameters, self._slots = sharding.label, sharding.groups, sharding.slots

    def groups(self) -> list[ParamGroup]:
        return [
            ParamGroup(group_settings(self._internals, group), list(map(id, parameters)))
            for group, parameters in zip(self._groups, self._parameters, strict=True)
        ]

    def _place(self, member: ModuleTensor) -> _StateSlot:
        if member in self._places:
            return self._places[member]
        slot = Slot(member.tensor) if self._slots is None else self._slots[id(member.tensor)]
        layout = member.local.layout
        if slot.layout is not None:
            layout = slot.layout if member.declared is None else member.declared.then(slot.layout)
        place = self._places[member] = _StateSlot(member.path, slot, layout)
        return place

    def keeps(self, member: ModuleTensor) -> bool:
        if _is_empty_shard(member):
            return False  # Paddle does not step it, so any state that it has is stale
        return self._slots is None or id(member.tensor) in self._slots

    def shard(self, member: ModuleTensor) -> object:
        layout = self._place(member).layout
        return super().shard(replace(member, local=member.local._replace(layout=layout)))

    def adopt(self, members: Mapping[Hashable, ModuleTensor]) -> None:
        if self._unwrapped.custom:
            self._adopt_custom(members)
        if not self._internals.multi_precision:
            return
        for parameter in (p for group in self._parameters for p in group):
            member = members.get(id(parameter))
            if member is not None and parameter.dtype in tensors.HALF:
                member.master = self._master(member) or member.master

    def _adopt_custom(self, members: Mapping[Hashable, ModuleTensor]) -> None:
        """Ask a custom class what it steps, if that is not the parameters, or else refuse it."""
        internals, links = self._internals, self._unwrapped.custom
        if self._slots is not None:
            return
        if not all(id(parameter) in members for parameter in internals.parameters()):
            described = next((c for c in links if custom.describes_itself(type(c))), None)
            if described is not None:
                ours = [m for m in members.values() if isinstance(m.tensor, paddle.Tensor)]
                self._divide(described_optimizers.sharding(described, internals, ours))
                return
        for link in links:
            custom.check_for_copies(link, internals.parameters(), members)

    def _master(self, member: ModuleTensor) -> LocalShard | None:
        if not self.keeps(member):
            shape = member.local.layout.shape
            return tensors.nothing("float32", shape) if member.trainable else None
        _, slot, _ = place = self._place(member)
        master, name = self._internals.master(slot.stepped), slot.stepped.name
        if master is None and not member.trainable:
            return None
        if master is None:
            if name not in self._new_masters:
                self._new_masters[name] = masters.new_master(slot.stepped, self._offload)
            master = self._new_masters[name]
        return _local(place, "master", master)

    def state(self, member: ModuleTensor) -> Mapping[str, Any]:
        if not self._fit_to_save:
            self._check_before_save()
        place = self._place(member)
        return {
            self._saved_names.get(field, field): _local(place, field, tensor) or tensor
            for field, tensor in self._internals.state(place.slot.stepped).items()
        }

    def _check_before_save(self) -> None:
        """Raise for what a load would mend, but a save would get wrong."""
        if self._offload is not None:
            self._offload.check_intact()
        self._internals.run_check()
        custom.check_for_strays(self._unwrapped.custom, self._internals, self._known_tensors)
        self._fit_to_save = True

    def _known_tensors(self) -> list[Any]:
        stepped = [slot.stepped for slot in (self._slots or {}).values()]
        return [*stepped, *self._internals.parameters(), *chain.from_iterable(self._parameters)]

    def allocate(
        self, member: ModuleTensor, field: str, dtype: str, shape: Shape, own: bool
    ) -> Allocation | None:
        _, slot, layout = place = self._place(member)
        stepped, field = slot.stepped, self._live_names.get(field, field)
        like_parameter = shape == layout.shape and not own and field not in POWERS
        if not (like_parameter or own or layout.is_whole or shape == (1,)):
            return None
        wanted = tuple(stepped.shape) if like_parameter else shape
        if self._wide_moments:
            # Paddle's kernels take no 16-bit moments, which PyTorch keeps for 16-bit weights.
            dtype = "float32" if dtype in ("float16", "bfloat16") else dtype
            dtype = "float64" if stepped.dtype == paddle.float64 else dtype
        shared = {} if slot.at is None else self._fused.setdefault(stepped.name, {})
        tensor = shared[field] if field in shared else self._internals.field(stepped, field)
        if tensor is None or (tensors.NAMES[tensor.dtype], tuple(tensor.shape)) != (dtype, wanted):
            if field in shared:
                return None
            tensor = self._empty(stepped, field, dtype, wanted)
            if slot.at is not None and self._offload is None:
                tensor.zero_()  # a load fills only the parameters, not the padding between them
        shared[field] = tensor
        local = _local(place, field, tensor) if like_parameter else None
        return Allocation(tensor, local or tensors.local_of(tensor, f"{field} of {member.path}"))

    def _empty(self, parameter: Any, field: str, dtype: str, shape: Shape) -> Any:
        if field in POWERS and not parameter.is_dist():
            return tensors.empty(dtype, shape, "cpu")
        if self._offload is not None:
            return self._offload.empty(dtype, shape)
        if self._place_state is not None:
            return self._place_state(field, parameter, tensors.empty(dtype, shape))
        if field in POWERS:
            return tensors.replicated(parameter, dtype, shape)
        return tensors.empty_like(parameter, dtype, shape)

    def install(self, states: LoadedStates, settings: LoadedSettings) -> None:
        for member, state in states.items():
            if self.keeps(member):
                self._install(member, {self._live_names.get(k, k): v for k, v in state.items()})
        self._internals.forget_caches()
        for group, parameters, saved in zip(self._groups, self._parameters, settings, strict=True):
            load_settings(self._internals, group, parameters, saved or {})
        if self._offload is not None:
            self._offload.partly_updated = False
        self._internals.check_before_next_update(None)
        if self._slots is None and any(states.values()):
            parallel.refuse_later_sharding(self._internals)

    def _install(self, member: ModuleTensor, fields: dict[str, Any]) -> None:
        _, slot, _ = place = self._place(member)
        if (master := self._new_masters.pop(slot.stepped.name, None)) is not None:
            self._internals.set_master(slot.stepped, master)
        shared = self._fused.get(slot.stepped.name, {})
        for field, tensor in shared.items():
            # It had never been stepped, which in a fused buffer is to have had zero gradients.
            if field not in fields and tensor.shape == slot.stepped.shape:
                local = _local(place, field, tensor)
                assert local is not None
                local.device.zero(local.data)
        self._internals.set_state(slot.stepped, fields | shared)

    def after_step(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Wraps `step` through `vars`, since a wrapper may pass `setattr` on to what it wraps."""
        name = private.step_method(self._outer)
        attributes, original, pending = vars(self._outer), getattr(self._outer, name), [callback]
        before = {name: original} if name in attributes else {}

        def step(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            for call in pending:
                call()
            return result

        def stop() -> None:
            pending.clear()
            if attributes.get(name) is step:
                del attributes[name]
                attributes.update(before)

        attributes[name] = step
        return stop

    def wait_for_save(self, events: StagingEvents) -> bool:
        if self._offload is not None:
            self._offload.saves.add(events.drained)
        attributes = vars(self._internals.optimizer)
        if _SAVES not in attributes:
            attributes[_SAVES] = PendingSaves()
            self._internals.before_update(attributes[_SAVES].wait)
        attributes[_SAVES].add(events.copied)
        return True


def _is_empty_shard(member: ModuleTensor) -> bool:
    """Whether an uneven cut has left this rank none of the parameter's elements."""
    layout, tensor = member.declared, member.tensor
    if tensor.is_dist() and dist.get_rank() in tensor.process_mesh.process_ids:
        layout = member.local.layout
    return layout is not None and 0 in layout.local_shape and 0 not in layout.shape


def _local(place: _StateSlot, field: str, tensor: Any) -> LocalShard | None:
    """A parameter's shard of a state tensor, with its global layout, or None if that is unknown.

    A power of beta is one number, not a shard, even where the parameter's shard is one too.
    """
    (path, slot, layout), stepped = place, place.slot.stepped
    name = f"{field} of {path}"
    if slot.at is not None and field not in POWERS and tensor.shape == stepped.shape:
        return masters.region(slot, tensor, name)._replace(layout=layout)
    local = offloaded_shard(tensor) or tensors.local_of(tensor, name)
    shape = local.layout.shape
    if field in POWERS or local.layout is layout or (stepped.is_dist() and shape == layout.shape):
        return local
    if shape == layout.local_shape:
        return local._replace(layout=layout)
    return local if shape == (1,) else None
