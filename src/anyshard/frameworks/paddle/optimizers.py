"""A Paddle optimizer's state, by parameter."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import paddle
from paddle.optimizer.lr import CosineAnnealingWarmRestarts, LRScheduler

from anyshard.engine.shards import LocalShard, StagingEvents
from anyshard.format.adam import FROM_PADDLE, POWERS
from anyshard.frameworks.paddle import masters, parallel, tensors
from anyshard.frameworks.paddle.offload import OffloadedAdam, offloaded_shard
from anyshard.frameworks.paddle.parallel import custom, described_optimizers
from anyshard.frameworks.paddle.parallel.sharding import Sharding, Slot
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


def load_schedule(scheduler: Any, state: Any) -> None:
    """`set_state_dict`, and whatever that leaves out."""
    scheduler.set_state_dict(state)
    if isinstance(scheduler, CosineAnnealingWarmRestarts):  # its state lacks its place in a cycle
        place, length = scheduler.last_epoch, scheduler.T_0
        while place >= length and scheduler.T_mult > 1:
            place, length = place - length, length * scheduler.T_mult
        scheduler.T_cur, scheduler.T_i = place % length, length


class PaddleOptimizer(OptimizerView):
    """The view of a Paddle optimizer, inside any of the wrappers that `parallel.py` knows.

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
        # By the name of the stepped tensor. The optimizer gets them only if a load succeeds.
        self._new_masters: dict[str, Any] = {}
        self._fused: dict[str, dict[str, Any]] = {}  # the fields that several parameters share
        self._offload = OffloadedAdam.of(internals)

    def _divide(self, sharding: Sharding) -> None:
        self.label, self._parameters, self._slots = sharding.label, sharding.groups, sharding.slots

    def groups(self) -> list[ParamGroup]:
        return [
            ParamGroup(self._settings(group), list(map(id, parameters)))
            for group, parameters in zip(self._groups, self._parameters, strict=True)
        ]

    def _settings(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """A group's settings for a checkpoint. Its `learning_rate` multiplies the optimizer's."""
        rate, scale = self._internals.rate, float(group.get("learning_rate", 1.0))
        settings = {key: group.get(key, value) for key, value in self._internals.defaults().items()}
        if "beta1" in settings and "beta2" in settings:
            settings["betas"] = settings.pop("beta1"), settings.pop("beta2")
        if "epsilon" in settings:
            settings["eps"] = settings.pop("epsilon")
        scheduled = isinstance(rate, LRScheduler)
        settings |= {"schedule": rate.state_dict()} if scheduled else {"base_lr": rate}
        return settings | {"lr": float(rate() if scheduled else rate) * scale, "lr_scale": scale}

    def _load_settings(
        self, group: dict[str, Any], parameters: list[Any], saved: Mapping[str, Any]
    ) -> None:
        """The inverse of `_settings`. Saved settings that came from PyTorch have only `lr`."""
        internals, grouped = self._internals, self._internals.groups() is not None
        given = dict(zip(("beta1", "beta2"), saved.get("betas", ()), strict=False))
        given |= {"epsilon" if key == "eps" else key: value for key, value in saved.items()}
        for key in internals.defaults().keys() & given.keys():
            if grouped:
                group[key] = given[key]
            else:
                internals.set_default(key, given[key])
        scale = saved.get("lr_scale")
        if isinstance(internals.rate, LRScheduler):
            if "schedule" in saved:
                load_schedule(internals.rate, saved["schedule"])
        elif "lr" in saved and not grouped:
            internals.optimizer.set_lr(saved["lr"])
        elif "base_lr" in saved:
            internals.optimizer.set_lr(saved["base_lr"])
        elif "lr" in saved and internals.rate:
            scale = saved["lr"] / internals.rate
        # A parameter's own multiplier stays, unless its group's has changed.
        if grouped and scale is not None and scale != group.get("learning_rate", 1.0):
            group["learning_rate"] = scale
            for parameter in parameters:
                parameter.optimize_attr["learning_rate"] = scale

    def _slot(self, member: ModuleTensor) -> Slot:
        return Slot(member.tensor) if self._slots is None else self._slots[id(member.tensor)]

    def keeps(self, member: ModuleTensor) -> bool:
        return self._slots is None or id(member.tensor) in self._slots

    def shard(self, member: ModuleTensor) -> object:
        layout = _layout(member, self._slot(member))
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
        slot = self._slot(member)
        master, name = self._internals.master(slot.stepped), slot.stepped.name
        if master is None and not member.trainable:
            return None
        if master is None:
            if name not in self._new_masters:
                self._new_masters[name] = masters.new_master(slot.stepped, self._offload)
            master = self._new_masters[name]
        return _local(member, slot, "master", master)

    def state(self, member: ModuleTensor) -> Mapping[str, Any]:
        if not self._fit_to_save:
            self._check_before_save()
        slot = self._slot(member)
        return {
            self._saved_names.get(field, field): _local(member, slot, field, tensor) or tensor
            for field, tensor in self._internals.state(slot.stepped).items()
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
        slot, field = self._slot(member), self._live_names.get(field, field)
        stepped, layout = slot.stepped, _layout(member, slot)
        like_parameter = shape == layout.shape and not own and field not in POWERS
        if not (like_parameter or own or layout.is_whole or shape == (1,)):
            return None
        wanted = tuple(stepped.shape) if like_parameter else shape
        if self.algorithm == "Adam" and not self._internals.low_precision_moments:
            # Paddle's kernels take no 16-bit moments, which PyTorch keeps for 16-bit weights.
            dtype = "float32" if dtype in ("float16", "bfloat16") else dtype
            dtype = "float64" if stepped.dtype == paddle.float64 else dtype
        shared = {} if slot.at is None else self._fused.setdefault(stepped.name, {})
        tensor = shared.get(field, self._internals.state(stepped).get(field))
        if tensor is None or (tensors.NAMES[tensor.dtype], tuple(tensor.shape)) != (dtype, wanted):
            if field in shared:
                return None
            tensor = self._empty(stepped, field, dtype, wanted)
            if slot.at is not None and self._offload is None:
                tensor.zero_()  # a load fills only the parameters, not the padding between them
        shared[field] = tensor
        local = _local(member, slot, field, tensor) if like_parameter else None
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
            self._load_settings(group, parameters, saved or {})
        if self._offload is not None:
            self._offload.partly_updated = False
        self._internals.check_before_next_update(None)
        if self._slots is None and any(states.values()):
            parallel.refuse_later_sharding(self._internals)

    def _install(self, member: ModuleTensor, fields: dict[str, Any]) -> None:
        slot = self._slot(member)
        if (master := self._new_masters.pop(slot.stepped.name, None)) is not None:
            self._internals.set_master(slot.stepped, master)
        shared = self._fused.get(slot.stepped.name, {})
        for field, tensor in shared.items():
            # It had never been stepped, which in a fused buffer is to have had zero gradients.
            if field not in fields and tensor.shape == slot.stepped.shape:
                local = _local(member, slot, field, tensor)
                assert local is not None
                local.device.zero(local.data)
        self._internals.set_state(slot.stepped, fields | shared)

    def after_step(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Wraps `step` through `vars`, since a wrapper may pass `setattr` on to what it wraps."""
        attributes, original, pending = vars(self._outer), self._outer.step, [callback]
        before = {"step": original} if "step" in attributes else {}

        def step(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            for call in pending:
                call()
            return result

        def stop() -> None:
            pending.clear()
            if attributes.get("step") is step:
                del attributes["step"]
                attributes.update(before)

        attributes["step"] = step
        return stop

    def wait_for_save(self, events: StagingEvents) -> None:
        if self._offload is not None:
            self._offload.saves.add(events.drained)
        attributes = vars(self._internals.optimizer)
        if _SAVES not in attributes:
            attributes[_SAVES] = PendingSaves()
            self._internals.before_update(attributes[_SAVES].wait)
        attributes[_SAVES].add(events.copied)


def _layout(member: ModuleTensor, slot: Slot) -> Layout:
    """Which elements of the global parameter this rank keeps state for."""
    if slot.layout is None:
        return member.local.layout
    return slot.layout if member.declared is None else member.declared.then(slot.layout)


def _local(member: ModuleTensor, slot: Slot, field: str, tensor: Any) -> LocalShard | None:
    """A parameter's shard of a state tensor, with its global layout, or None if that is unknown.

    A power of beta is one number, not a shard, even where the parameter's shard is one too.
    """
    name = f"{field} of {member.path}"
    if slot.at is not None and field not in POWERS and tensor.shape == slot.stepped.shape:
        return masters.region(slot, tensor, name)._replace(layout=_layout(member, slot))
    local = offloaded_shard(tensor) or tensors.local_of(tensor, name)
    shape, layout = local.layout.shape, _layout(member, slot)
    if field in POWERS or (slot.stepped.is_dist() and shape == layout.shape):
        return local
    if shape == layout.local_shape:
        return local._replace(layout=layout)
    return local if shape == (1,) else None
