"""A `torch.optim` optimizer's state, by parameter."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from itertools import chain
from typing import Any, cast

import torch
from torch.optim import Optimizer

from anyshard.engine.shards import LocalShard, StagingEvents
from anyshard.errors import refuse
from anyshard.frameworks.torch import devices, tensors
from anyshard.frameworks.torch.fingerprints import fingerprint_of
from anyshard.frameworks.torch.optimizers import graphs, private, protocol
from anyshard.frameworks.torch.optimizers.groups import update_settings as update_groups
from anyshard.frameworks.torch.parallel import distributed
from anyshard.layout import Shape
from anyshard.state.declare import compose
from anyshard.state.frontend.fingerprint import Fingerprint
from anyshard.state.frontend.modules import ModuleTensor
from anyshard.state.frontend.objects import Stateful
from anyshard.state.frontend.optimizers import (
    Allocation,
    LoadedSettings,
    LoadedStates,
    OptimizerView,
    ParamGroup,
)
from anyshard.state.optimizer_dicts import NESTED, kernel_of, settings_of
from anyshard.state.optimizer_dicts.metadata import NUMBER

SCALARS = frozenset({"step", "mu_product", "eta", "mu"})  # even when the parameter is a scalar too
# Libraries whose optimizers keep `step` as an int, not a tensor.
_FUSED_KERNELS = ("deepspeed.", "apex.", "colossalai.")
_ADAMS = ("AdamW", "CPUAdam", "HybridAdam")  # their settings tell them apart
_TABLES = (dict, defaultdict)  # as `optimizer.state`, these hold just what they show
# Keys in checkpoints.
_LOCAL_TENSOR = "local shard"  # taken out of its distributed tensor
_PLAIN_FIELDS = "plain fields"  # those that are local tensors, though the parameter is distributed


class TorchOptimizer(OptimizerView):
    """An optimizer that keeps `state[parameter]` for each of its parameters, as torch's do."""

    narrows_state = True
    empty_like = staticmethod(tensors.empty_like)  # makes new state; offloading overrides it

    def __init__(self, optimizer: Optimizer, groups: list[dict[str, Any]] | None = None) -> None:
        """`groups` take the place of the optimizer's own."""
        if groups is None:
            groups = getattr(optimizer, "param_groups", [])
        if not groups:  # a wrapper that shows none
            self.as_object = cast(Stateful, optimizer)
        self.optimizer = optimizer
        self.algorithm = _algorithm_of(optimizer)
        self.extra = self.code = protocol.TorchOptimizerCode(optimizer, groups)
        self._live = private.state_of(optimizer)
        self._group_of = {id(p): group for group in groups for p in group["params"]}
        self._quantization = QuantizationDetector()

    def groups(self) -> list[ParamGroup]:
        return self.code.groups

    @property
    def is_plain(self) -> bool:
        return type(self) is TorchOptimizer

    def fingerprint(self) -> Fingerprint | None:
        state = self._live
        if not self.is_plain or self.code.fields is not None or type(state) not in _TABLES:
            return None
        fields = list(state.values())
        if set(map(type, fields)) - {dict}:
            return None
        keys = list(map(len, fields)), list(chain.from_iterable(fields))
        values = list(chain.from_iterable(map(dict.values, fields)))
        return fingerprint_of(values, (list(map(id, state)), keys))

    def shard(self, member: ModuleTensor) -> object:
        # A tensor with fewer rows than ranks may be whole on one of them. They must all agree.
        if member.local.layout.is_whole and _is_cut(member):
            return "first"
        return super().shard(member)

    def state(self, member: ModuleTensor) -> Mapping[str, Any]:
        if (fields := self.code.fields) is None:
            state = self._live.get(member.tensor) or {}
        else:
            state = fields.get(id(member.tensor), {})
        found = {key: _local_shard(member, key, value) or value for key, value in state.items()}
        layout = member.local.layout
        flat = len(layout.local_shape) != len(layout.shape)
        if is_entangled(self.algorithm, found, flat) and _is_cut(member):
            return {key: _as_local(value, member) for key, value in state.items()}
        if distributed(type(member.tensor)):
            shaped = (key for key, value in found.items() if type(value) is LocalShard)
            if plain := [key for key in shaped if not distributed(type(state[key]))]:
                found[_PLAIN_FIELDS] = plain
        return {
            key: _as_local(value, member) if tensors.is_composite(value) else value
            for key, value in found.items()
        }

    def allocate(
        self, member: ModuleTensor, field: str, dtype: str, shape: Shape, own: bool
    ) -> Allocation | None:
        parameter, layout = member.tensor, member.local.layout
        like_parameter = shape == layout.shape and not own and (bool(shape) or field not in SCALARS)
        quantized = not own and self._quantization.detects(member, field, dtype, like_parameter)
        if quantized and _is_cut(member):
            return None
        wanted = tuple(parameter.shape) if like_parameter else shape
        # A distributed parameter's state is distributed too, so torch can cut it in any shape.
        placed = bool(distributed(type(parameter)) and not own and (like_parameter or shape))
        cut_for_us = layout.is_whole or (placed and member.declared is None)
        if shape and not (like_parameter or own or cut_for_us):
            return None
        try:
            value = self._live.get(parameter, {}).get(field)
        except AttributeError:  # the parameter's state is no dict
            value = None
        if not _is_reusable(value, dtype, wanted, placed) or (
            self._may_be_odd and _is_odd(value, parameter)
        ):
            if like_parameter or placed:
                value = self.empty_like(parameter, dtype, wanted)
            elif shape:
                value = self.empty_like(tensors.local_tensor(parameter), dtype, shape)
            else:
                value = tensors.empty(dtype, shape, self._scalar_device(parameter, field))
        local = _local_shard(member, field, value) if like_parameter else None
        return Allocation(value, local or tensors.local_of(value, f"{field} of {member.path}"))

    @cached_property
    def _may_be_odd(self) -> bool:
        return not protocol.is_ordinary(self.optimizer)

    def _scalar_device(self, parameter: torch.Tensor, field: str) -> torch.device | str:
        # A wrapper may leave the groups empty between its steps.
        group = self._group_of.get(id(parameter), self.code.param_groups[0])
        on_device = group.get("capturable") or group.get("fused") or self.algorithm == "ASGD"
        is_counter = field == "step" or field.rpartition(NESTED)[2] in ("step", "mu_product")
        return "cpu" if is_counter and not on_device else parameter.device

    def install(self, states: LoadedStates, settings: LoadedSettings) -> None:
        fields: dict[Hashable, dict[str, Any]] = {}
        for member, state in states.items():
            ready = {key: self._adapt(member.tensor, key, v) for key, v in state.items()}
            for key in ready.pop(_PLAIN_FIELDS, ()):
                if key in ready:
                    ready[key] = tensors.local_tensor(ready[key])
            fields[id(member.tensor)] = ready
        self.code.install(fields, settings)

    def _adapt(self, parameter: torch.Tensor, field: str, value: Any) -> Any:
        """A loaded field in the form that this optimizer keeps it in."""
        if type(value) is dict and _LOCAL_TENSOR in value:
            return _from_local(value, parameter)
        if field == "step":
            home = type(self.optimizer).step.__module__
            if home.startswith("torch.optim.") and self.algorithm != "SparseAdam":
                if type(value) is int:
                    return torch.tensor(float(value), device=self._scalar_device(parameter, field))
            elif isinstance(value, torch.Tensor):
                metadata = self.code.loaded.metadata.get(id(parameter), {})
                if home.startswith(_FUSED_KERNELS) or (
                    metadata.get(NUMBER) and not _is_torchs(self.optimizer)
                ):
                    return int(value)
        return value

    def after_step(self, callback: Callable[[], None]) -> Callable[[], None] | None:
        return call_after_step(self.optimizer, callback)

    def wait_for_save(self, events: StagingEvents) -> bool:
        return graphs.hold_next_step(self.optimizer, events.copied)


def call_after_step(optimizer: Optimizer, callback: Callable[[], None]) -> Callable[[], None]:
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def hook(*_: object) -> None:
        if not devices.is_capturing():  # reading any tensor would spoil the graph
            callback()

    return optimizer.register_step_post_hook(hook).remove


def _is_torchs(optimizer: Optimizer) -> bool:
    """Whether it derives from one of torch's algorithms."""
    kinds = type(optimizer).__mro__
    return any(k.__module__.startswith("torch.optim.") and k is not Optimizer for k in kinds)


def _algorithm_of(optimizer: Optimizer) -> str:
    """A name that subclasses and other libraries' faster kernels of one algorithm share."""
    kinds = (k for k in type(optimizer).__mro__ if k.__module__.startswith("torch.optim."))
    kind = next((k for k in kinds if k is not Optimizer), type(optimizer))
    name = kind.__name__.removeprefix("Fused").removeprefix("DeepSpeedCPU")
    return "Adam" if name in _ADAMS else name


def groups_of(optimizer: Optimizer) -> list[ParamGroup]:
    return [
        ParamGroup(settings_of(g), list(map(id, g["params"])), kernel_of(g))
        for g in optimizer.param_groups
    ]


def update_settings(optimizer: Optimizer, settings: LoadedSettings) -> None:
    update_groups(optimizer.param_groups, settings)


class QuantizationDetector:
    """Notices during a load that a parameter's state is quantized, and so cannot be resharded.

    Such state has codes, which mean nothing without the scales beside them. The two are told
    apart by dtype alone, since a tiny shard's scales may well have the shard's own shape.
    """

    def __init__(self) -> None:
        self._is_code: dict[ModuleTensor, set[bool]] = defaultdict(set)

    def detects(self, member: ModuleTensor, field: str, dtype: str, like_parameter: bool) -> bool:
        """Note a saved field. Returns whether the parameter has now shown both codes and scales."""
        if like_parameter or field not in SCALARS:
            self._is_code[member].add(like_parameter and _is_code(dtype))
        return len(self._is_code[member]) > 1


def _is_code(dtype: str) -> bool:
    return "int" in dtype or "float8" in dtype


def is_entangled(algorithm: str, state: Mapping[str, Any], flat: bool) -> bool:
    """Whether a shard's fields make sense only together, even those that are shaped like it.

    `flat` says that the optimizer sees the shard flattened.
    """
    if flat and algorithm == "Adafactor":  # it takes a flat run for a vector, and does not factor
        return True
    fields = [value for key, value in state.items() if key not in SCALARS]
    known = LocalShard | int | float | None
    if flat and any(not isinstance(v, known) and getattr(v, "ndim", 1) for v in fields):
        return True
    return len({type(value) is LocalShard and _is_code(value.dtype) for value in fields}) > 1


def _local_shard(member: ModuleTensor, field: str, value: object) -> LocalShard | None:
    """A field with its global layout, if it is a tensor and that layout is known."""
    if not isinstance(value, torch.Tensor) or (field in SCALARS and not value.dim()):
        return None
    if value.layout is not torch.strided or tensors.is_composite(value):
        return None
    name = f"{field} of {member.path}"
    local, layout = tensors.local_of(value, name), member.local.layout
    if not distributed(type(value)):
        return local._replace(layout=layout) if local.layout.shape == layout.local_shape else None
    if member.declared is None:
        return local
    if local.layout.shape == member.declared.local_shape:
        return local._replace(layout=compose(member.declared, local.layout, name))
    return None


def _is_reusable(value: object, dtype: str, shape: Shape, placed: bool) -> bool:
    """Loading into existing state keeps memory flat. Scalars are cheap, and often shared."""
    if not shape or not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return False
    fits = (tensors.NAMES.get(value.dtype), tuple(value.shape)) == (dtype, shape)
    return fits and not tensors.is_composite(value) and bool(distributed(type(value))) == placed


def _is_odd(value: Any, parameter: torch.Tensor) -> bool:
    """Whether a live field has other strides than a new one would, or is the parameter's memory."""
    if type(value) is not torch.Tensor or distributed(type(parameter)):
        return False
    if value.shape != parameter.shape:
        return not value.is_contiguous()
    return value.stride() != parameter.stride() or value.data_ptr() == parameter.data_ptr()


def _is_cut(member: ModuleTensor) -> bool:
    """Whether the parameter is sharded. Unlike its layout, this is the same on all ranks."""
    if not member.local.layout.is_whole:
        return True
    handler = distributed(type(member.tensor))
    return handler is not None and handler.is_cut(member.tensor)


def _as_local(value: object, member: ModuleTensor) -> object:
    """A distributed tensor that cannot be resharded is saved as each rank's local tensor."""
    if (handler := distributed(type(value))) is None:
        return value
    if (placement := handler.placement(value, member.tensor)) is None:
        reason = "it is quantized, and sharded in another way than its parameter"
        raise refuse(f"the optimizer state of {member.path}", reason)
    local = handler.local_tensor(value)
    saved = tensors.take_apart(local) if tensors.is_composite(local) else local
    return {_LOCAL_TENSOR: saved, **placement}


def _from_local(saved: dict[str, Any], parameter: torch.Tensor) -> Any:
    """Undo `_as_local`."""
    local = saved[_LOCAL_TENSOR]
    local = tensors.put_together(local) if type(local) is dict else local
    handler = distributed(type(parameter))
    return local if handler is None else handler.place(local, saved, parameter)
