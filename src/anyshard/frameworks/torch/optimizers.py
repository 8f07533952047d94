"""A `torch.optim` optimizer's state, by parameter."""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from anyshard.engine.held import Local
from anyshard.engine.save import Gates
from anyshard.frameworks.base import Allocation, Group, Member, OptimizerView, Stateful
from anyshard.frameworks.declarations import compose
from anyshard.frameworks.torch import tensors
from anyshard.layout import Shape

SCALARS = frozenset({"step", "mu_product", "eta", "mu"})  # even when the parameter is a scalar too
_POSITIONAL = ("params", "param_names")
# How the step is computed on this machine, and no part of the training's state.
_KERNEL = ("foreach", "fused", "capturable", "differentiable")

_gates: WeakKeyDictionary[Any, list[Gates]] = WeakKeyDictionary()


def algorithm_of(optimizer: Any) -> str:
    kinds = (k for k in type(optimizer).__mro__ if k.__module__.startswith("torch.optim."))
    kind = next((k for k in kinds if k is not Optimizer), type(optimizer))
    name = kind.__name__.removeprefix("Fused").removeprefix("DeepSpeedCPU")
    return "Adam" if name == "AdamW" else name  # the saved settings tell them apart


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _POSITIONAL + _KERNEL}


def update_settings(group: dict[str, Any], saved: Mapping[str, Any] | None) -> None:
    for key, value in settings_of(saved or {}).items():
        current = group.get(key)
        if isinstance(current, torch.Tensor):  # a compiled step or a CUDA graph refers to it
            current.detach().copy_(torch.as_tensor(value, dtype=current.dtype))
        else:
            group[key] = value


def hold_step(optimizer: Any, gates: Gates) -> None:
    """Make the optimizer's next step wait until the state has been copied."""
    if optimizer not in _gates:
        _gates[optimizer] = []
        optimizer.register_step_pre_hook(_wait)
    _gates[optimizer] = [*(g for g in _gates[optimizer] if not g.copied.is_set()), gates]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _wait(optimizer: Any, *_: Any) -> None:
    for gates in _gates.get(optimizer, ()):
        gates.copied.wait()


class TorchOptimizer(OptimizerView):
    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.algorithm = algorithm_of(optimizer)
        self._group_of = {id(p): group for group in optimizer.param_groups for p in group["params"]}
        overridden = type(optimizer).state_dict is not Optimizer.state_dict
        if (overridden or any(isinstance(key, str) for key in optimizer.state)) and self._extra():
            self.extra = Stateful(self._extra, self._load_extra)

    def _extra(self) -> dict[str, Any]:
        """What an optimizer of someone's own keeps outside its parameters' state."""
        saved = self.optimizer.state_dict()
        extra = {key: value for key, value in saved.items() if key not in ("state", "param_groups")}
        shared = {key: value for key, value in self.optimizer.state.items() if isinstance(key, str)}
        return {**extra, "state": shared} if extra or shared else {}

    def _load_extra(self, saved: dict[str, Any]) -> None:
        shared = saved.pop("state")
        if saved:
            self.optimizer.load_state_dict({**self.optimizer.state_dict(), **saved})
        self.optimizer.state.update(shared)

    def groups(self) -> list[Group]:
        return [
            Group(settings_of(group), [id(parameter) for parameter in group["params"]])
            for group in self.optimizer.param_groups
        ]

    def _local(self, member: Member, field: str, value: Any) -> Local | None:
        """The tensor with its global layout, if that is known."""
        if not isinstance(value, torch.Tensor) or (field in SCALARS and not value.dim()):
            return None
        if value.layout is not torch.strided or tensors.is_composite(value):
            return None
        name = f"{field} of {member.path}"
        local, layout = tensors.local_of(value, name), member.local.layout
        if not tensors.is_dtensor(type(value)):
            return (
                local._replace(layout=layout) if local.layout.shape == layout.local_shape else None
            )
        if member.declared is None:
            return local
        if local.layout.shape == member.declared.local_shape:
            return local._replace(layout=compose(member.declared, local.layout, name))
        return None

    def state(self, member: Member) -> Mapping[str, Any]:
        state = self.optimizer.state.get(member.tensor) or {}
        return {key: self._local(member, key, value) or value for key, value in state.items()}

    def allocate(
        self, member: Member, field: str, dtype: str, shape: Shape, own: bool
    ) -> Allocation | None:
        parameter, layout = member.tensor, member.local.layout
        like_parameter = shape == layout.shape and not own and (bool(shape) or field not in SCALARS)
        wanted = tuple(parameter.shape) if like_parameter else shape
        placed = tensors.is_dtensor(type(parameter)) and not own and (like_parameter or bool(shape))
        cut_for_us = layout.is_whole or (placed and member.declared is None)
        if shape and not (like_parameter or own or cut_for_us):
            return None
        value = self.optimizer.state.get(parameter, {}).get(field)
        if not self._reusable(value, dtype, wanted, placed):
            if like_parameter or placed:
                value = tensors.empty_like(parameter, dtype, wanted)
            else:
                group = self._group_of[id(parameter)]
                on_host = field in ("step", "mu_product") and not shape
                on_host = on_host and not (group.get("capturable") or group.get("fused"))
                on_host = on_host and self.algorithm != "ASGD"
                value = tensors.empty(dtype, shape, "cpu" if on_host else parameter.device)
        local = self._local(member, field, value) if like_parameter else None
        return Allocation(value, local or tensors.local_of(value, f"{field} of {member.path}"))

    @staticmethod
    def _reusable(value: Any, dtype: str, shape: Shape, placed: bool) -> bool:
        """Loading into existing state keeps memory flat. Scalars are cheap, and often shared."""
        return (
            isinstance(value, torch.Tensor)
            and bool(shape)
            and value.layout is torch.strided
            and not tensors.is_composite(value)
            and (tensors.NAMES.get(value.dtype), tuple(value.shape)) == (dtype, shape)
            and tensors.is_dtensor(type(value)) == placed
        )

    def install(
        self, states: Mapping[Member, dict[str, Any]], settings: Sequence[dict[str, Any] | None]
    ) -> None:
        for member, state in states.items():
            if state:
                self.optimizer.state[member.tensor] = state
            else:
                self.optimizer.state.pop(member.tensor, None)
        for group, saved in zip(self.optimizer.param_groups, settings, strict=True):
            update_settings(group, saved)

    def hold(self, gates: Gates) -> None:
        hold_step(self.optimizer, gates)
