"""A `torch.optim` optimizer's state, by parameter."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from anyshard.engine.shards import LocalShard, StagingEvents
from anyshard.frameworks.torch import composite, private, tensors
from anyshard.layout import Shape
from anyshard.state.declare import compose
from anyshard.state.frontend import Allocation, ModuleTensor, OptimizerView, ParamGroup, Stateful

SCALARS = frozenset({"step", "mu_product", "eta", "mu"})  # even when the parameter is a scalar too
_POSITIONAL = ("params", "param_names")
# How the step is computed on this machine, and no part of the training's state.
_KERNEL = ("foreach", "fused", "capturable", "differentiable")
_HIDDEN = "whole state dict"
_PLACED = "local shard"  # the key of a tensor that was taken out of its DTensor
_PLAIN = "plain fields"  # those of a DTensor's state that the optimizer keeps as local tensors

_events: WeakKeyDictionary[Any, list[StagingEvents]] = WeakKeyDictionary()


def algorithm_of(optimizer: Any) -> str:
    kinds = (k for k in type(optimizer).__mro__ if k.__module__.startswith("torch.optim."))
    kind = next((k for k in kinds if k is not Optimizer), type(optimizer))
    name = kind.__name__.removeprefix("Fused").removeprefix("DeepSpeedCPU")
    return "Adam" if name == "AdamW" else name  # the saved settings tell them apart


def _field_count(state: Mapping[Any, Any]) -> int:
    return sum(len(fields) for fields in state.values() if isinstance(fields, dict))


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _POSITIONAL + _KERNEL}


def groups_of(optimizer: Any) -> list[ParamGroup]:
    return [
        ParamGroup(settings_of(group), [id(parameter) for parameter in group["params"]])
        for group in optimizer.param_groups
    ]


class CodeWatch:
    """Notices that a parameter's state is codes, which mean nothing without their scales.

    It goes by dtypes alone, since a tiny shard's scales may well have the shard's own shape.
    """

    def __init__(self) -> None:
        self._seen: dict[ModuleTensor, set[bool]] = defaultdict(set)

    def sees(self, member: ModuleTensor, field: str, dtype: str, like_parameter: bool) -> bool:
        if like_parameter or field not in SCALARS:
            self._seen[member].add(like_parameter and _is_code(dtype))
        return len(self._seen[member]) > 1


def _is_code(dtype: str) -> bool:
    return "int" in dtype or "float8" in dtype


def is_entangled(algorithm: str, state: Mapping[str, Any], flat: bool) -> bool:
    """Whether state that is shaped like a shard may still make sense for that shard alone."""
    if flat and algorithm == "Adafactor":  # it takes a flat run for a vector, and does not factor
        return True
    fields = [value for key, value in state.items() if key not in SCALARS]
    known = LocalShard | int | float | None
    if flat and any(not isinstance(v, known) and getattr(v, "ndim", 1) for v in fields):
        return True
    return len({type(value) is LocalShard and _is_code(value.dtype) for value in fields}) > 1


def call_after_step(optimizer: Any, callback: Callable[[], None]) -> Callable[[], None]:
    hook = torch.compiler.disable(lambda *_: callback())  # type: ignore[no-untyped-call]
    remove: Callable[[], None] = optimizer.register_step_post_hook(hook).remove
    return remove


def update_settings(group: dict[str, Any], saved: Mapping[str, Any] | None) -> None:
    for key, value in settings_of(saved or {}).items():
        current = group.get(key)
        if isinstance(current, torch.Tensor):  # a compiled step or a CUDA graph refers to it
            current.detach().copy_(torch.as_tensor(value, dtype=current.dtype))
        else:
            group[key] = value


def hold_step(optimizer: Any, events: StagingEvents) -> None:
    """Make the optimizer's next step wait until the state has been copied."""
    if optimizer not in _events:
        _events[optimizer] = []
        optimizer.register_step_pre_hook(_wait)
    _events[optimizer] = [*(g for g in _events[optimizer] if not g.copied.is_set()), events]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _wait(optimizer: Any, *_: Any) -> None:
    for events in _events.get(optimizer, ()):
        events.copied.wait()


class TorchOptimizer(OptimizerView):
    empty_like = staticmethod(tensors.empty_like)  # offloading replaces it

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.algorithm = algorithm_of(optimizer)
        self._group_of = {id(p): group for group in optimizer.param_groups for p in group["params"]}
        self._watch = CodeWatch()
        self.extra = Stateful(self._extra, self._load_extra)

    def _extra(self) -> dict[str, Any]:
        """What an optimizer of someone's own keeps outside its parameters' state."""
        optimizer, extra = self.optimizer, {}
        if type(optimizer).state_dict is not Optimizer.state_dict:
            saved = optimizer.state_dict()
            extra = {k: v for k, v in saved.items() if k not in ("state", "param_groups")}
            # A wrapper gives out an inner optimizer's state, which only it can put back.
            if _field_count(saved.get("state", {})) > _field_count(optimizer.state):
                extra = {_HIDDEN: saved}
        shared = {key: value for key, value in optimizer.state.items() if isinstance(key, str)}
        return {**extra, "state": shared} if extra or shared else {}

    def _load_extra(self, saved: dict[str, Any]) -> None:
        shared = saved.pop("state")
        if _HIDDEN in saved:
            self.optimizer.load_state_dict(saved[_HIDDEN])
        elif saved:
            self.optimizer.load_state_dict({**self.optimizer.state_dict(), **saved})
        self.optimizer.state.update(shared)

    def groups(self) -> list[ParamGroup]:
        return groups_of(self.optimizer)

    def keeps(self, member: ModuleTensor) -> bool:
        # FSDP1 gives no gradient to a parameter that lies wholly on other ranks.
        layout = member.local.layout
        absent = layout.local_shape == (0,) and 0 not in layout.shape
        return not absent or private.FLATTENED not in vars(member.tensor)

    def shard(self, member: ModuleTensor) -> Any:
        # A tensor with fewer rows than ranks may be whole on one of them. They must all agree.
        return super().shard(member) or ("first" if _is_cut(member) else None)

    def _local(self, member: ModuleTensor, field: str, value: Any) -> LocalShard | None:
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

    def state(self, member: ModuleTensor) -> Mapping[str, Any]:
        state = self.optimizer.state.get(member.tensor) or {}
        found = {key: self._local(member, key, v) or v for key, v in state.items()}
        layout = member.local.layout
        flat = len(layout.local_shape) != len(layout.shape)
        if is_entangled(self.algorithm, found, flat) and _is_cut(member):
            return {key: _unplaced(value, member) for key, value in state.items()}
        if tensors.is_dtensor(type(member.tensor)):
            shaped = (key for key, value in found.items() if type(value) is LocalShard)
            if plain := [key for key in shaped if not tensors.is_dtensor(type(state[key]))]:
                found[_PLAIN] = plain
        return {
            key: _unplaced(value, member) if tensors.is_composite(value) else value
            for key, value in found.items()
        }

    def allocate(
        self, member: ModuleTensor, field: str, dtype: str, shape: Shape, own: bool
    ) -> Allocation | None:
        parameter, layout = member.tensor, member.local.layout
        like_parameter = shape == layout.shape and not own and (bool(shape) or field not in SCALARS)
        if not own and self._watch.sees(member, field, dtype, like_parameter) and _is_cut(member):
            return None
        wanted = tuple(parameter.shape) if like_parameter else shape
        placed = tensors.is_dtensor(type(parameter)) and not own and (like_parameter or bool(shape))
        cut_for_us = layout.is_whole or (placed and member.declared is None)
        if shape and not (like_parameter or own or cut_for_us):
            return None
        value = self.optimizer.state.get(parameter, {}).get(field)
        if not self._reusable(value, dtype, wanted, placed):
            if like_parameter or placed:
                value = self.empty_like(parameter, dtype, wanted)
            elif shape:
                sharded = tensors.is_dtensor(type(parameter))
                plain = private.local_tensor(parameter) if sharded else parameter
                value = self.empty_like(plain, dtype, shape)
            else:
                value = tensors.empty(dtype, shape, self._scalar_device(parameter, field))
        local = self._local(member, field, value) if like_parameter else None
        return Allocation(value, local or tensors.local_of(value, f"{field} of {member.path}"))

    def _scalar_device(self, parameter: torch.Tensor, field: str) -> Any:
        # Between its steps, ZeRO-3 leaves the groups empty.
        group = self._group_of.get(id(parameter), self.optimizer.param_groups[0])
        on_device = group.get("capturable") or group.get("fused") or self.algorithm == "ASGD"
        return "cpu" if field in ("step", "mu_product") and not on_device else parameter.device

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
        self,
        states: Mapping[ModuleTensor, dict[str, Any]],
        settings: Sequence[dict[str, Any] | None],
    ) -> None:
        for member, state in states.items():
            if state:
                ready = {key: self._adapt(member.tensor, key, v) for key, v in state.items()}
                for key in ready.pop(_PLAIN, ()):
                    if tensors.is_dtensor(type(ready.get(key))):
                        ready[key] = private.local_tensor(ready[key])
                self.optimizer.state[member.tensor] = ready
            else:
                self.optimizer.state.pop(member.tensor, None)
        for group, saved in zip(self.optimizer.param_groups, settings, strict=True):
            update_settings(group, saved)

    def _adapt(self, parameter: torch.Tensor, field: str, value: Any) -> Any:
        if type(value) is dict and _PLACED in value:
            return _placed(value, parameter)
        if field == "step":  # a tensor for torch's optimizers, and an int for the fused kernels
            home = type(self.optimizer).step.__module__
            if home.startswith("torch.optim.") and self.algorithm != "SparseAdam":
                if type(value) is int:
                    return torch.tensor(float(value), device=self._scalar_device(parameter, field))
            elif home.startswith(("deepspeed.", "apex.")) and isinstance(value, torch.Tensor):
                return int(value)
        return value

    def after_step(self, callback: Callable[[], None]) -> Callable[[], None]:
        return call_after_step(self.optimizer, callback)

    def wait_for_save(self, events: StagingEvents) -> None:
        hold_step(self.optimizer, events)


def _is_cut(member: ModuleTensor) -> bool:
    if not member.local.layout.is_whole:
        return True
    tensor = member.tensor
    return tensors.is_dtensor(type(tensor)) and any(
        size > 1 and not placement.is_replicate()
        for size, placement in zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    )


def _unplaced(value: Any, member: ModuleTensor) -> Any:
    """A DTensor that cannot be cut anew is kept as each rank's local tensor."""
    if not tensors.is_dtensor(type(value)):
        return value
    local, parameter = private.local_tensor(value), member.tensor
    own = getattr(parameter, "placements", ())
    if value.device_mesh != getattr(parameter, "device_mesh", None) or not all(
        theirs == ours or theirs.is_replicate()
        for theirs, ours in zip(value.placements, own, strict=True)
    ):
        raise tensors.refuse(
            f"the optimizer state of {member.path}",
            "it is quantized, and sharded in another way than its parameter",
        )
    return {
        _PLACED: composite.take_apart(local) if tensors.is_composite(local) else local,
        "shape": list(value.shape),
        "replicated": [placement.is_replicate() for placement in value.placements],
    }


def _placed(saved: dict[str, Any], parameter: torch.Tensor) -> Any:
    local = saved[_PLACED]
    local = composite.put_together(local) if type(local) is dict else local
    if not tensors.is_dtensor(type(parameter)):
        return local
    return tensors.placed_like(parameter, local, tuple(saved["shape"]), saved["replicated"])
