"""A Paddle optimizer's state, by parameter."""

import gc
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import numpy as np
import paddle
from paddle.optimizer.lr import CosineAnnealingWarmRestarts, LRScheduler

from anyshard.engine.shards import LocalShard, StagingEvents
from anyshard.format.adam import FROM_PADDLE, POWERS
from anyshard.frameworks.paddle import parallel, private, tensors
from anyshard.frameworks.paddle.offload import OffloadedAdam, offloaded_shard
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
        internals, self.label, all_parameters, self._place_state = parallel.unwrap(optimizer)
        self._outer, self._internals, plain = optimizer, internals, type(internals.optimizer)
        own = (k for k in plain.__mro__ if k.__module__.startswith("paddle.optimizer."))
        kind = next((k for k in own if k is not paddle.optimizer.Optimizer), plain)
        self.algorithm = "Adam" if kind.__name__ == "AdamW" else kind.__name__
        self._saved_names = FROM_PADDLE if self.algorithm == "Adam" else {}
        self._live_names = {saved: live for live, saved in self._saved_names.items()}
        self._own_parameters = set(map(id, internals.parameters()))
        self._groups = internals.groups() or [{"params": all_parameters or internals.parameters()}]
        self._new_masters: dict[ModuleTensor, Any] = {}
        self._offload = OffloadedAdam.of(internals)

    def groups(self) -> list[ParamGroup]:
        return [ParamGroup(self._settings(g), [id(p) for p in g["params"]]) for g in self._groups]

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

    def _load_settings(self, group: dict[str, Any], saved: Mapping[str, Any]) -> None:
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
            for parameter in group["params"]:
                parameter.optimize_attr["learning_rate"] = scale

    def adopt(self, members: Mapping[Hashable, ModuleTensor]) -> None:
        if not self._internals.multi_precision:
            return
        for parameter in (p for group in self._groups for p in group["params"]):
            member = members.get(id(parameter))
            if member is None or parameter.dtype not in tensors.HALF:
                continue
            master = self._internals.master(parameter)
            if master is None and not member.trainable:
                continue
            if id(parameter) not in self._own_parameters:
                nothing = Layout(member.local.layout.shape, (0,), ())
                member.master = LocalShard(np.empty(0, np.uint32), "float32", nothing)
                continue
            if master is None:  # the optimizer gets it only if a load succeeds
                master = self._new_masters[member] = _new_master(parameter, self._offload)
            member.master = self._local(member, "master", master)

    def _local(self, member: ModuleTensor, field: str, tensor: Any) -> LocalShard | None:
        """The tensor's shard, with its global layout, or None if that is not known.

        A power of beta is one number, not a shard, even where the parameter's shard is one too.
        """
        local = offloaded_shard(tensor) or tensors.local_of(tensor, f"{field} of {member.path}")
        shape, layout = local.layout.shape, member.local.layout
        if field in POWERS or (member.tensor.is_dist() and shape == layout.shape):
            return local
        if shape == layout.local_shape:
            return local._replace(layout=layout)
        return local if shape == (1,) else None

    def keeps(self, member: ModuleTensor) -> bool:
        return id(member.tensor) in self._own_parameters

    def state(self, member: ModuleTensor) -> Mapping[str, Any]:
        return {
            self._saved_names.get(field, field): self._local(member, field, tensor) or tensor
            for field, tensor in self._internals.state(member.tensor).items()
        }

    def allocate(
        self, member: ModuleTensor, field: str, dtype: str, shape: Shape, own: bool
    ) -> Allocation | None:
        parameter, layout = member.tensor, member.local.layout
        field = self._live_names.get(field, field)
        like_parameter = shape == layout.shape and not own and field not in POWERS
        if not (like_parameter or own or layout.is_whole or shape == (1,)):
            return None
        wanted = tuple(parameter.shape) if like_parameter else shape
        if self.algorithm == "Adam" and not self._internals.low_precision_moments:
            # Paddle's kernels take no 16-bit moments, which PyTorch keeps for 16-bit weights.
            dtype = "float32" if dtype in ("float16", "bfloat16") else dtype
            dtype = "float64" if parameter.dtype == paddle.float64 else dtype
        tensor = self._internals.state(parameter).get(field)
        if tensor is None or (tensors.NAMES[tensor.dtype], tuple(tensor.shape)) != (dtype, wanted):
            tensor = self._empty(parameter, field, dtype, wanted)
        local = self._local(member, field, tensor) if like_parameter else None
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
                if member in self._new_masters:
                    self._internals.set_master(member.tensor, self._new_masters[member])
                fields = {self._live_names.get(key, key): value for key, value in state.items()}
                self._internals.set_state(member.tensor, fields)
        self._internals.forget_caches()
        for group, saved in zip(self._groups, settings, strict=True):
            self._load_settings(group, saved or {})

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


def _new_master(parameter: Any, offload: OffloadedAdam | None) -> Any:
    """A master equal to the parameter, as a first step would make it."""
    master = parameter.detach().astype("float32")
    return master if offload is None else offload.offloaded(master)


def refresh_masters(parameters: Collection[int]) -> None:
    """Make every master of these parameters, given by identity, equal to its parameter.

    Nothing leads from a parameter to its optimizers, so they are sought among all live objects.
    """
    for found in gc.get_objects():
        if issubclass(type(found), paddle.optimizer.Optimizer) and private.has_masters(found):
            internals = private.OptimizerInternals(found)
            offload = OffloadedAdam.of(internals)
            for parameter in internals.parameters():
                if id(parameter) in parameters and internals.master(parameter) is not None:
                    internals.set_master(parameter, _new_master(parameter, offload))
                    internals.forget_caches()
