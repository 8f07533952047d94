"""DeepSpeed's engines and optimizers. Every use of its internals is here.

`test_private_api.py` fails when one moves. DeepSpeed itself is never imported.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch import Tensor, nn

from anyshard.engine.shards import LocalShard
from anyshard.errors import StateMismatchError, refuse
from anyshard.frameworks.torch import private, tensors
from anyshard.frameworks.torch.optimizers import TorchOptimizer
from anyshard.frameworks.torch.parallel import KnownClass, MakeView, Parallelism, Parameters, flat
from anyshard.layout import Layout
from anyshard.state.frontend.modules import ModuleTensor
from anyshard.state.frontend.objects import Stateful
from anyshard.state.frontend.optimizers import LoadedSettings, LoadedStates, OptimizerView

ENGINE = KnownClass("deepspeed.runtime.engine", "DeepSpeedEngine", "module", inner="module")
OPTIMIZER = KnownClass("deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer", "optimizer")
COUNTERS = ("global_steps", "global_samples", "skipped_steps")
LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")

_STAGE_2 = "DeepSpeedZeroOptimizer"  # and stage 1
_STAGE_3 = "DeepSpeedZeroOptimizer_Stage3"
_UNFUSED = "FP16_UnfusedOptimizer"
# Optimizers that flatten each group: its parameters, their flat copy, and what is stepped.
FLATTENING = {
    _STAGE_2: ("bit16_groups", "bit16_groups_flat", "single_partition_of_fp32_groups"),
    "BF16_Optimizer": ("bf16_groups", "bf16_groups_flat", "fp32_groups_flat_partition"),
    "FP16_Optimizer": ("fp16_groups", "fp16_groups_flat", "fp32_groups_flat"),
}

# No optimizer knows what drives it, so walks note that here. The notes outlive a save or a load,
# because `offload` walks nothing, and a later state may hold only `engine.module`.
_engines: WeakKeyDictionary[Any, ref[Any]] = WeakKeyDictionary()  # by `engine.optimizer`
_wrappers: WeakKeyDictionary[Any, ref[Any]] = WeakKeyDictionary()  # DeepSpeed's, by the torch one


class SteppedShard(NamedTuple):
    """The elements `first:first + length` of a parameter, stepped in `buffer` from `start`."""

    parameter: Any
    group: int
    buffer: flat.FlatBuffer
    start: int = 0
    first: int = 0
    length: int = 0

    def shard(self) -> flat.FlatShard:
        shape = tuple(getattr(self.parameter, "ds_shape", self.parameter.shape))
        if self.buffer.tensor.dim() != 1:  # a master of its own, which was never flattened
            return flat.FlatShard(self.buffer, self.start, Layout.whole(shape))
        return flat.FlatShard(self.buffer, self.start, Layout.flat(shape, self.first, self.length))

    @property
    def is_master(self) -> bool:
        """If not, the buffer only repeats the parameter, and need not be stored."""
        return bool(self.buffer.tensor.dtype != self.parameter.dtype)


class DeepSpeed(Parallelism):
    """Finds each parameter's values and master, and links optimizers to their engines."""

    classes = (ENGINE, OPTIMIZER)
    libraries = ("deepspeed",)

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._optimizers: list[Any] = []  # as engines have them; also ZeRO-3's stand-in for none
        self._stepped: dict[int, SteppedShard] = {}  # by the parameter's identity
        self._partitioned: list[Any] = []  # ZeRO-3's parameters

    def enter(self, module: Any) -> None:
        for kind in type(module).__mro__:
            if kind.__module__.startswith("deepspeed.") and kind.__name__ != ENGINE.name:
                raise _unsupported(kind.__name__)
        if module.has_moe_layers:
            raise _unsupported("mixture of experts")
        if module.autotp_size() > 1:
            raise _unsupported("AutoTP")
        if module.is_deepcompile_enabled():
            raise _unsupported("DeepCompile")
        self._add_engine(module)

    def parameters(self, module: nn.Module, prefix: str, found: Parameters) -> Parameters:
        """The state may have `engine.module`, and the engine's counters must be found even so."""
        if module._forward_pre_hooks and (engine := engine_of(module)) is not None:
            if not any("_hp_mapping" in vars(p) for p in module.parameters()):  # else refused
                self._add_engine(engine)
        return found

    def _add_engine(self, engine: Any) -> None:
        if engine.optimizer is not None:
            _engines[engine.optimizer] = ref(engine)
        self._add_optimizer(engine.optimizer)
        self.labels.add(f"DeepSpeed ZeRO-{int(engine.zero_optimization_stage())}")

    def _add_optimizer(self, optimizer: Any) -> None:
        if optimizer is not None and optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
            if is_optimizer(type(optimizer)):
                _wrappers[optimizer.optimizer] = ref(optimizer)
                self._stepped.update((id(s.parameter), s) for s in _stepped_shards(optimizer))

    def describe(self, owner: nn.Module, tensor: Tensor, path: str) -> ModuleTensor | None:
        if "ds_tensor" in vars(tensor):
            local = self._partition_of(tensor, f"{self.name}/{path}")
        elif id(tensor) in self._stepped:
            local = tensors.local_of(tensor, f"{self.name}/{path}")
        elif "_hp_mapping" in vars(tensor):  # its master would undo a load at the next step
            raise refuse(f"{self.name}/{path}", DeepSpeedOptimizer.cure)
        else:
            return None
        if (stepped := self._stepped.get(id(tensor))) is None:
            return flat.ManagedParameter(path, id(tensor), tensor, local)
        member = flat.FlatMember(path, id(tensor), tensor, local, stepped.shard())
        if stepped.is_master:
            member.master = member.flat.cut(stepped.buffer.local(f"{self.name}/{path}"))
        return member

    def _partition_of(self, parameter: Any, name: str) -> LocalShard:
        """This rank's shard of a ZeRO-3 parameter, which also works without the engine."""
        self._add_optimizer(getattr(parameter, "_z3_optimizer", None))
        self._partitioned.append(parameter)
        if parameter.ds_tensor.final_location == "nvme":
            raise _unsupported("NVMe offload")
        if hasattr(parameter.ds_tensor, "ds_quant_scale"):
            raise _unsupported("zero_quantized_nontrainable_weights")
        layout = Layout.flat(tuple(parameter.ds_shape), *_partition_range(parameter))
        return tensors.local_of(parameter.ds_tensor, name)._replace(layout=layout)

    @torch.no_grad()
    def loaded(self) -> None:
        """Collective under ZeRO-3: bring every other copy of the weights up to date."""
        for stepped in self._stepped.values():
            if not stepped.is_master:
                parameter, _, buffer, start, first, length = stepped
                source = getattr(parameter, "ds_tensor", None)
                if source is None:
                    source = parameter.view(-1)[first : first + length]
                buffer.tensor.view(-1)[start : start + length].copy_(source)
        for optimizer in self._optimizers:
            offload = getattr(optimizer, "parameter_offload", optimizer)
            if hasattr(offload, "partition_all_parameters"):
                offload.partition_all_parameters()
        for parameter in self._partitioned:
            if parameter.ds_status.name == "AVAILABLE":  # a gathered copy of the old values
                parameter.partition()
            parameter.ds_secondary_tensor = None
        for optimizer in self._optimizers:
            if type(optimizer).__name__ == _STAGE_3:
                optimizer.checkpoint_event_epilogue()  # gathers the small, persistent parameters

    @classmethod
    def stepper(cls, optimizer: Any) -> Any:
        wrapper = _wrappers[optimizer]() if optimizer in _wrappers else None
        return optimizer if wrapper is None else wrapper

    @classmethod
    def optimizer_view(cls, optimizer: Any, inner: MakeView) -> OptimizerView:
        """The state may hold DeepSpeed's optimizer, or the torch one that it has taken over."""
        outer = cls.stepper(optimizer)
        engine = _engines[outer]() if outer in _engines else None
        wrapped = is_optimizer(type(outer))
        view = DeepSpeedOptimizer(outer) if wrapped else inner(optimizer)
        if wrapped or engine is not None:
            state = EngineState(engine, outer)
            view.engine = Stateful(state.state_dict, state.load_state_dict)
            if view.parts:  # either the container or its parts are saved
                view.parts[0].engine = view.engine
        return view


class DeepSpeedOptimizer(flat.FlatOptimizer):
    """One of DeepSpeed's optimizers, which has a torch optimizer step its flat buffers."""

    cure = "put its engine in the state, not `engine.module`"

    def __init__(self, optimizer: Any) -> None:
        contents: list[list[Hashable]] = [[] for _ in optimizer.optimizer.param_groups]
        for stepped in _stepped_shards(optimizer):
            contents[stepped.group].append(id(stepped.parameter))
        inner = TorchOptimizer(optimizer.optimizer)
        super().__init__(inner, contents)
        self._optimizer = optimizer
        if type(optimizer).__name__ == _STAGE_3:
            inner.code.prepared = partial(_groups_filled, optimizer)

    def after_step(self, callback: Callable[[], None]) -> None:
        """Not possible: the torch optimizer steps once for each buffer, amid DeepSpeed's step."""

    def install(self, states: LoadedStates, settings: LoadedSettings) -> None:
        super().install(states, settings)
        if hasattr(self._optimizer, "_hp_optimizer_states_linked"):
            # Parameters keep views of the state, for `safe_get_full_optimizer_state`.
            self._optimizer._hp_optimizer_states_linked = False
            state = self._optimizer.optimizer.state
            if all(state.get(group["params"][0]) for group in self._optimizer.param_groups):
                self._optimizer._lazy_init_hp_params_optimizer_state()


class EngineState:
    """The counters and the loss scale. They are alike on all ranks, however many there are."""

    def __init__(self, engine: Any, optimizer: Any) -> None:
        """`engine` is None if it is not in the state."""
        self._engine = engine
        self._fields: dict[str, tuple[Any, Sequence[str]]] = {}  # an object, and its attributes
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


@contextmanager
def _groups_filled(optimizer: Any) -> Iterator[None]:
    """ZeRO-3 leaves the groups of its torch optimizer empty between steps."""
    groups = optimizer.optimizer.param_groups
    before = [group["params"] for group in groups]
    optimizer._clear_fp32_optimizer_param_groups()
    optimizer._set_fp32_optimizer_param_groups()
    try:
        yield
    finally:
        for group, parameters in zip(optimizer.optimizer.param_groups, before, strict=True):
            group["params"] = parameters


def engine_of(module: nn.Module) -> Any:
    """The newest engine that runs this module, or None. Its forward hook refers to it."""
    for hook in reversed(module._forward_pre_hooks.values()):
        if getattr(hook, "__module__", None) == ENGINE.module:
            for cell in getattr(hook, "__closure__", None) or ():
                if private.derives(type(cell.cell_contents), ENGINE.module, ENGINE.name):
                    return cell.cell_contents
    return None


def is_optimizer(kind: type) -> bool:
    return private.derives(kind, OPTIMIZER.module, OPTIMIZER.name)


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


def _stepped_shards(optimizer: Any) -> Iterator[SteppedShard]:
    """Where one of DeepSpeed's optimizers steps each of its parameters on this rank."""
    _check_optimizer(optimizer)
    kind = type(optimizer).__name__
    if kind == _STAGE_3:
        for sub, parameters in enumerate(optimizer.fp16_groups):
            buffer, start = flat.FlatBuffer(optimizer.fp32_partitioned_groups_flat[sub]), 0
            for parameter in parameters:
                first, length = _partition_range(parameter)
                group = optimizer.sub_group_to_group_id[sub]
                yield SteppedShard(parameter, group, buffer, start, first, length)
                start += length
    elif kind == _UNFUSED:
        for group, parameters in enumerate(optimizer.fp16_groups):
            for parameter, master in zip(parameters, optimizer.fp32_groups[group], strict=True):
                buffer = flat.FlatBuffer(master)
                yield SteppedShard(parameter, group, buffer, length=parameter.numel())
    else:
        lists = (getattr(optimizer, attribute) for attribute in FLATTENING[kind])
        ranks = getattr(optimizer, "real_dp_process_group", None)
        for group, (parameters, whole, stepped) in enumerate(zip(*lists, strict=True)):
            low = dist.get_rank(ranks[group]) * stepped.numel() if ranks else 0
            yield from _group_shards(group, parameters, whole, flat.FlatBuffer(stepped), low)


def _group_shards(
    group: int, parameters: Sequence[Tensor], whole: Tensor, buffer: flat.FlatBuffer, low: int
) -> Iterator[SteppedShard]:
    """The shards within `buffer`, which stands for the elements of `whole` from `low` on.

    Parameters are views of `whole`, so their addresses place them whatever the order and padding.
    """
    high, width = low + buffer.tensor.numel(), whole.element_size()
    for parameter in parameters:
        at, size = (parameter.data_ptr() - whole.data_ptr()) // width, parameter.numel()
        if not 0 <= at <= whole.numel() - size:
            raise StateMismatchError(
                f"a parameter of shape {tuple(parameter.shape)} has left DeepSpeed's flat buffer. "
                "Change weights in place, and do not move or cast the model after initialize"
            )
        begin, end = max(at, low), min(at + size, high)
        if end > begin:
            yield SteppedShard(
                parameter, group, buffer, start=begin - low, first=begin - at, length=end - begin
            )
        else:
            yield SteppedShard(parameter, group, buffer)


def _partition_range(parameter: Any) -> tuple[int, int]:
    """Where this rank's shard of a ZeRO-3 parameter begins, and its length with the padding."""
    length = int(parameter.ds_tensor.ds_numel)
    return dist.get_rank(parameter.ds_process_group) * length, length


PARALLELISM = DeepSpeed
