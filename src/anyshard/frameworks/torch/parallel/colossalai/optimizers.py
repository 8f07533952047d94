"""ColossalAI's optimizer wrappers: what each steps in place of a parameter, and its loss scale."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from anyshard.errors import refuse
from anyshard.format.adam import MOMENTS
from anyshard.frameworks.torch import private, tensors
from anyshard.frameworks.torch.parallel import flat
from anyshard.layout import Shape
from anyshard.state.frontend.modules import ModuleTensor
from anyshard.state.frontend.objects import Stateful
from anyshard.state.frontend.optimizers import (
    Allocation,
    LoadedSettings,
    LoadedStates,
    OptimizerView,
)

ZERO = ("colossalai.zero.low_level.low_level_optim", "LowLevelZeroOptimizer")
MIXED = ("colossalai.amp.naive_amp.mixed_precision_optimizer", "MixedPrecisionOptimizer")
GEMINI = ("colossalai.zero.gemini.gemini_optimizer", "GeminiOptimizer")
MIXINS = ("mixed_precision_mixin", "mixed_precision", "mix_precision_mixin")  # of those three


class StandIn(NamedTuple):
    """The tensor that a wrapper's torch optimizer steps in place of a parameter.

    Attributes:
        tensor: None if the rank steps no part of the parameter.
        first: If the tensor is a range of the flattened parameter, where that begins.
    """

    wrapper: Any
    parameter: Tensor
    group: int
    tensor: Tensor | None
    first: int | None = None

    @property
    def is_master(self) -> bool:
        """If not, the tensor only repeats the parameter, and need not be stored."""
        assert self.tensor is not None
        if getattr(self.wrapper, "_fp8_communication", False):  # it rounds the weights on the way
            return bool(self.wrapper._master_weights)
        return self.tensor.dtype != self.parameter.dtype


def has_stand_ins(wrapper: Any) -> bool:
    if "_current_grad_norm" not in vars(wrapper):  # set last, so its constructor has failed
        return False
    return any(private.derives(type(wrapper), *kind) for kind in (ZERO, MIXED, GEMINI))


def stand_ins(wrapper: Any) -> Iterator[StandIn]:
    """One for each parameter that the wrapper trains, in the order of its groups."""
    if private.derives(type(wrapper), *ZERO):
        for group, parameters in wrapper._working_param_groups.items():
            for parameter in parameters:
                master = wrapper.working_to_master_param[id(parameter)]
                first = _position(wrapper.param_to_pg[parameter]) * master.numel()
                yield StandIn(wrapper, parameter, group, master, first)
    elif private.derives(type(wrapper), *MIXED):
        for group, settings in enumerate(wrapper.param_groups):
            for master in settings["params"]:
                yield StandIn(
                    wrapper, wrapper.master_to_working_map.get(master, master), group, master
                )
    else:
        for group, settings in enumerate(wrapper.param_groups_backup):
            for number in settings["params"]:
                parameter = wrapper.id_to_real_params[number]
                if parameter in wrapper.chunk_manager.tensor_chunk_map:
                    yield StandIn(wrapper, parameter, group, wrapper.id_to_fake_params.get(number))


def _position(groups: Any) -> int:
    """This rank's place in a process group, or with `extra_dp_size` in a grid of two."""
    position = 0
    for group in groups if isinstance(groups, tuple) else (groups,):
        position = position * dist.get_world_size(group) + dist.get_rank(group)
    return position


class BoostedOptimizer(flat.FlatOptimizer):
    """A wrapper whose torch optimizer steps stand-ins. Each is a buffer with one member."""

    cure = "two of ColossalAI's optimizers train it; boost a new model for the new optimizer"

    def __init__(self, wrapper: Any, inner: OptimizerView) -> None:
        contents: list[list[Hashable]] = [[] for _ in wrapper.param_groups]
        self._tensors: dict[Hashable, Tensor | None] = {}
        for stand_in in stand_ins(wrapper):
            contents[stand_in.group].append(id(stand_in.parameter))
            self._tensors[id(stand_in.parameter)] = stand_in.tensor
        super().__init__(inner, contents)
        self._is_gemini = private.derives(type(wrapper), *GEMINI)
        home = type(wrapper.optim).__module__
        self._is_stock = (
            home.startswith(("torch.optim.", "colossalai.")) and self.algorithm == "Adam"
        )

    def keeps(self, member: ModuleTensor) -> bool:
        if (tensor := self._tensors[member.identity]) is None:
            return False
        if (shard := self._flat(member)) is not None and shard.buffer.tensor is not tensor:
            raise refuse(member.path, self.cure)
        return super().keeps(member)

    def allocate(
        self, member: ModuleTensor, field: str, dtype: str, shape: Shape, own: bool
    ) -> Allocation | None:
        if self._is_stock and field in MOMENTS:  # they may have been kept with or without masters
            stand_in = self._tensors[member.identity]
            dtype = dtype if stand_in is None else tensors.NAMES[stand_in.dtype]
        if not self._is_gemini or (shard := self._flat(member)) is None:
            return super().allocate(member, field, dtype, shape, own)
        # Gemini's stand-ins are empty between steps, and state must be shaped as they are in one.
        buffer = shard.buffer
        assert buffer.data is not None
        before, buffer.tensor.data = buffer.tensor.data, buffer.data
        try:
            return super().allocate(member, field, dtype, shape, own)
        finally:
            buffer.tensor.data = before

    def install(self, states: LoadedStates, settings: LoadedSettings) -> None:
        super().install({m: state for m, state in states.items() if self.keeps(m)}, settings)

    def after_step(self, callback: Callable[[], None]) -> None:
        """Not possible: the torch optimizer steps amid the wrapper's step."""


def loss_scale(wrapper: Any) -> Stateful | None:
    """The state of the wrapper's loss scale, if it has one. DeepSpeed's has the same keys."""
    if (scaler := vars(wrapper).get("scaler")) is not None:  # torch's own

        def load_autocast(state: Mapping[str, Any]) -> None:
            if state.get("autocast"):
                scaler.load_state_dict(state["autocast"])

        return Stateful(lambda: {"autocast": scaler.state_dict()}, load_autocast)
    for attribute in MIXINS:
        if (dynamic := getattr(vars(wrapper).get(attribute), "grad_scaler", None)) is not None:
            scale = DynamicScale(dynamic)
            return Stateful(scale.state_dict, scale.load_state_dict)
    return None


class DynamicScale(NamedTuple):
    """A `DynamicGradScaler`. Its own `state_dict` lacks the counters that time the next change."""

    scaler: Any

    def state_dict(self) -> dict[str, Any]:
        scaler = self.scaler
        counters = {"growth_step": scaler._growth_step, "hysteresis_step": scaler._hysteresis_step}
        return {"loss_scale": {"cur_scale": scaler._scale.item(), **counters}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if saved := state.get("loss_scale"):
            self.scaler._scale = self.scaler._scale.new_tensor([saved["cur_scale"]])
            self.scaler._growth_step = saved.get("growth_step", 0)
            self.scaler._hysteresis_step = saved.get("hysteresis_step", 0)
