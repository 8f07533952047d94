"""DeepSpeed's engines and optimizers. Every use of its internals is here.

`tests/test_private_api.py` fails when one moves. DeepSpeed itself is never imported.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from anyshard.errors import StateMismatchError
from anyshard.frameworks.torch import private, tensors
from anyshard.frameworks.torch.optimizers import TorchOptimizer
from anyshard.frameworks.torch.parallel.flat import Buffer, FlatOptimizer
from anyshard.layout import Layout
from anyshard.state.frontend import ModuleTensor, Stateful

ENGINE = ("deepspeed.runtime.engine", "DeepSpeedEngine")
OPTIMIZER = ("deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer")
COUNTERS = ("global_steps", "global_samples", "skipped_steps")
LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")

_STAGE_3 = "DeepSpeedZeroOptimizer_Stage3"
_UNFUSED = "FP16_UnfusedOptimizer"
# Optimizers that flatten each group: its parameters, their flat copy, and what is stepped.
FLATTENING = {
    "DeepSpeedZeroOptimizer": (
        "bit16_groups",
        "bit16_groups_flat",
        "single_partition_of_fp32_groups",
    ),
    "BF16_Optimizer": ("bf16_groups", "bf16_groups_flat", "fp32_groups_flat_partition"),
    "FP16_Optimizer": ("fp16_groups", "fp16_groups_flat", "fp32_groups_flat"),
}

# By optimizer, since none of them knows its engine.
_engines: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


class Slice(NamedTuple):
    """The elements `first:first + length` of a parameter, stepped in `buffer` from `start`."""

    parameter: Any
    group: int
    buffer: Buffer
    start: int
    first: int
    length: int

    def layout(self) -> Layout:
        shape = tuple(getattr(self.parameter, "ds_shape", self.parameter.shape))
        if self.buffer.tensor.dim() != 1:  # a master of its own, which was never flattened
            return Layout.whole(shape)
        return Layout.flat(shape, self.first, self.length)

    @property
    def is_master(self) -> bool:
        """Otherwise the buffer only repeats the parameter, and need not be stored."""
        return bool(self.buffer.tensor.dtype != self.parameter.dtype)


def is_optimizer(kind: type) -> bool:
    return private.derives(kind, *OPTIMIZER)


def _unsupported(mode: str) -> StateMismatchError:
    return StateMismatchError(
        f"DeepSpeed's {mode} is not supported. Turn it off, or save with engine.save_checkpoint"
    )


def _check_optimizer(optimizer: Any) -> None:
    kind = type(optimizer).__name__
    if kind not in (*FLATTENING, _STAGE_3, _UNFUSED):
        raise _unsupported(kind)
    if type(optimizer.optimizer).__name__ == "MuonWithAuxAdam":
        raise _unsupported("Muon optimizer")
    if getattr(optimizer, "swap_optimizer", False):
        raise _unsupported("NVMe offload")
    if hasattr(optimizer, "backup_optimizer"):
        raise _unsupported("partial offload (offload_optimizer.ratio)")
    if getattr(optimizer, "zenflow", False):
        raise _unsupported("ZenFlow")
    if getattr(optimizer, "offloaded_states", None):
        raise StateMismatchError("DeepSpeed's states are offloaded; call reload_states() first")


def _slices(optimizer: Any) -> Iterator[Slice]:
    if not is_optimizer(type(optimizer)):
        return
    _check_optimizer(optimizer)
    kind = type(optimizer).__name__
    if kind == _STAGE_3:
        for sub, parameters in enumerate(optimizer.fp16_groups):
            buffer, at = Buffer(optimizer.fp32_partitioned_groups_flat[sub]), 0
            for parameter in parameters:
                first, length = _partition(parameter)
                group = optimizer.sub_group_to_group_id[sub]
                yield Slice(parameter, group, buffer, at, first, length)
                at += length
    elif kind == _UNFUSED:
        for group, parameters in enumerate(optimizer.fp16_groups):
            for parameter, master in zip(parameters, optimizer.fp32_groups[group], strict=True):
                yield Slice(parameter, group, Buffer(master), 0, 0, parameter.numel())
    else:
        lists = (getattr(optimizer, attribute) for attribute in FLATTENING[kind])
        ranks = getattr(optimizer, "real_dp_process_group", None)
        for group, (parameters, flat, stepped) in enumerate(zip(*lists, strict=True)):
            low = dist.get_rank(ranks[group]) * stepped.numel() if ranks else 0
            yield from _group_slices(group, parameters, flat, Buffer(stepped), low)


def _group_slices(
    group: int, parameters: Sequence[Any], flat: torch.Tensor, buffer: Buffer, low: int
) -> Iterator[Slice]:
    """Parameters are views of `flat`, which tells where they are whatever the order and padding."""
    high, width = low + buffer.tensor.numel(), flat.element_size()
    for parameter in parameters:
        at, size = (parameter.data_ptr() - flat.data_ptr()) // width, parameter.numel()
        if not 0 <= at <= flat.numel() - size:
            raise StateMismatchError(
                f"a parameter of shape {tuple(parameter.shape)} has left DeepSpeed's flat buffer. "
                "Change weights in place, and do not move or cast the model after initialize"
            )
        begin, end = max(at, low), min(at + size, high)
        if end > begin:
            yield Slice(parameter, group, buffer, begin - low, begin - at, end - begin)
        else:
            yield Slice(parameter, group, buffer, 0, 0, 0)


def _partition(parameter: Any) -> tuple[int, int]:
    """Where this rank's part of a ZeRO-3 parameter begins, and its length with the padding."""
    length = int(parameter.ds_tensor.ds_numel)
    return dist.get_rank(parameter.ds_process_group) * length, length


def is_managed(attributes: Mapping[str, Any]) -> bool:
    """Given `vars(parameter)`."""
    return "ds_tensor" in attributes or "_hp_mapping" in attributes


class Engines:
    """What DeepSpeed has done to the parameters of one module."""

    def __init__(self) -> None:
        self.slices: dict[int, Slice] = {}
        self._optimizers: dict[int, Any] = {}
        self._partitioned: list[Any] = []

    def enter(self, engine: Any) -> str:
        """Returns a label."""
        for kind in type(engine).__mro__:
            if kind.__module__.startswith("deepspeed.") and kind.__name__ != ENGINE[1]:
                raise _unsupported(kind.__name__)
        if engine.has_moe_layers:
            raise _unsupported("mixture of experts")
        if engine.autotp_size() > 1:
            raise _unsupported("AutoTP")
        if engine.is_deepcompile_enabled():
            raise _unsupported("DeepCompile")
        for optimizer in (engine.optimizer, engine.basic_optimizer):
            if optimizer is not None:
                _engines[optimizer] = weakref.ref(engine)
        self._add(engine.optimizer)
        return f"DeepSpeed ZeRO-{int(engine.zero_optimization_stage())}"

    def _add(self, optimizer: Any) -> None:
        if optimizer is not None and id(optimizer) not in self._optimizers:
            self._optimizers[id(optimizer)] = optimizer
            self.slices.update((id(found.parameter), found) for found in _slices(optimizer))

    def held(self, parameter: Any, name: str) -> tuple[torch.Tensor, Layout | None]:
        """The tensor with a managed parameter's values, and its layout unless that is whole."""
        if "ds_tensor" not in vars(parameter):
            if id(parameter) not in self.slices:  # its master would undo a load at the next step
                raise tensors.refuse(name, "put its engine in the state, not `engine.module`")
            return parameter, None
        self._add(getattr(parameter, "_z3_optimizer", None))
        self._partitioned.append(parameter)
        if parameter.ds_tensor.final_location == "nvme":
            raise _unsupported("NVMe offload")
        if hasattr(parameter.ds_tensor, "ds_quant_scale"):
            raise _unsupported("zero_quantized_nontrainable_weights")
        return parameter.ds_tensor, Layout.flat(tuple(parameter.ds_shape), *_partition(parameter))

    @torch.no_grad()
    def loaded(self) -> None:
        """Bring every other copy of the weights up to date."""
        for found in self.slices.values():
            if not found.is_master:
                parameter, _, buffer, start, first, length = found
                source = getattr(parameter, "ds_tensor", None)
                if source is None:
                    source = parameter.view(-1)[first : first + length]
                buffer.tensor.view(-1)[start : start + length].copy_(source)
        optimizers = self._optimizers.values()
        for optimizer in optimizers:
            offload = getattr(optimizer, "parameter_offload", optimizer)
            if hasattr(offload, "partition_all_parameters"):
                offload.partition_all_parameters()
        for parameter in self._partitioned:
            if parameter.ds_status.name == "AVAILABLE":  # a gathered copy of the old values
                parameter.partition()
            parameter.ds_secondary_tensor = None
        for optimizer in optimizers:
            if type(optimizer).__name__ == _STAGE_3:
                optimizer.checkpoint_event_epilogue()  # gathers the small, persistent parameters


class _Progress:
    """The counters and the loss scale. They are alike on all ranks, however many there are."""

    def __init__(self, engine: Any, optimizer: Any) -> None:
        self._engine = engine
        self._fields: dict[str, tuple[Any, Sequence[str]]] = {}
        scaler = getattr(optimizer, "loss_scaler", getattr(optimizer, "loss_scale_config", None))
        if getattr(scaler, "dynamic", getattr(scaler, "dynamic_loss_scale", False)):
            self._fields["loss_scale"] = scaler, LOSS_SCALE
        self._autocast = getattr(optimizer, "torch_autocast_gradscaler", None)
        if engine is not None:
            self._fields["counters"] = engine, COUNTERS
            self._autocast = self._autocast or engine.torch_autocast_z0_gradscaler
            # A scheduler from the config is part of the engine, and has no other state.
            if type(engine.lr_scheduler).__module__.startswith("deepspeed."):
                self._fields["schedule"] = engine.lr_scheduler, ("last_batch_iteration",)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            key: {name: getattr(owner, name) for name in names}
            for key, (owner, names) in self._fields.items()
        }
        if self._autocast is not None:
            state["autocast"] = self._autocast.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for key, (owner, names) in self._fields.items():
            for name in names:
                if name in state.get(key, ()):
                    setattr(owner, name, state[key][name])
        if self._autocast is not None and state.get("autocast"):
            self._autocast.load_state_dict(state["autocast"])
        if (engine := self._engine) is not None:
            # Derived, because the accumulation often changes with the number of ranks.
            engine.micro_steps = engine.global_steps * engine.gradient_accumulation_steps()


class ZeroOptimizer(FlatOptimizer):
    def __init__(self, optimizer: Any) -> None:
        contents: list[list[Hashable]] = [[] for _ in optimizer.optimizer.param_groups]
        for found in _slices(optimizer):
            contents[found.group].append(id(found.parameter))
        super().__init__(TorchOptimizer(optimizer.optimizer), contents)
        self._optimizer = optimizer

    def after_step(self, callback: Callable[[], None]) -> None:
        """The torch optimizer steps once for each buffer, in the midst of DeepSpeed's step."""

    def install(
        self,
        states: Mapping[ModuleTensor, dict[str, Any]],
        settings: Sequence[dict[str, Any] | None],
    ) -> None:
        super().install(states, settings)
        if hasattr(self._optimizer, "_hp_optimizer_states_linked"):
            # Parameters keep views of the state, for `safe_get_full_optimizer_state`.
            self._optimizer._hp_optimizer_states_linked = False
            state = self._optimizer.optimizer.state
            if all(state.get(group["params"][0]) for group in self._optimizer.param_groups):
                self._optimizer._lazy_init_hp_params_optimizer_state()


def _engine_of(optimizer: Any) -> Any:
    known = _engines.get(optimizer)
    return known and known()


def wrapper_of(optimizer: Any) -> Any:
    """DeepSpeed's optimizer, also given the torch one that it has taken over; else None."""
    engine = _engine_of(optimizer)
    optimizer = optimizer if engine is None else engine.optimizer
    return optimizer if is_optimizer(type(optimizer)) else None


def progress(optimizer: Any) -> Stateful | None:
    """What DeepSpeed keeps besides the state of its parameters, if it drives this optimizer."""
    engine = _engine_of(optimizer)
    if engine is None and not is_optimizer(type(optimizer)):
        return None
    found = _Progress(engine, optimizer)
    return Stateful(found.state_dict, found.load_state_dict)
