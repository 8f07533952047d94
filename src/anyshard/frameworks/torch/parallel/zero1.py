"""`ZeroRedundancyOptimizer`: each parameter's whole state is on one rank, and stays there."""

from collections.abc import Callable, Mapping
from typing import Any

from anyshard.engine.shards import StagingEvents
from anyshard.errors import StateMismatchError, refuse
from anyshard.frameworks.torch import private
from anyshard.frameworks.torch.optimizers import call_after_step, groups_of, update_settings
from anyshard.frameworks.torch.optimizers import private as own
from anyshard.frameworks.torch.parallel import MakeView, Parallelism
from anyshard.layout import Shape
from anyshard.state.bytecode import names_in
from anyshard.state.frontend.modules import ModuleTensor
from anyshard.state.frontend.optimizers import (
    Allocation,
    LoadedSettings,
    LoadedStates,
    OptimizerView,
    ParamGroup,
)

_OPTIMIZER = ("torch.distributed.optim", "ZeroRedundancyOptimizer")
_METHODS = ("state_dict", "load_state_dict")
# All that such code refers to if it only gathers the state.
_GATHERING = {*_METHODS, "consolidate_state_dict", "super", "rank", "get_rank", "dist", "to"}


class Zero1(Parallelism):
    """Finds the local optimizer, which steps this rank's share of the parameters."""

    @classmethod
    def stepper(cls, optimizer: Any) -> Any:
        if not private.derives(type(optimizer), *_OPTIMIZER):
            return optimizer
        if optimizer._overlap_with_ddp:
            raise StateMismatchError(
                "ZeroRedundancyOptimizer's overlap_with_ddp is not supported; turn it off"
            )
        return optimizer.optim

    @classmethod
    def optimizer_view(cls, optimizer: Any, inner: MakeView) -> OptimizerView:
        local = cls.stepper(optimizer)
        if local is optimizer:
            return inner(optimizer)
        _check_code(optimizer)
        return Zero1Optimizer(optimizer, cls.optimizer_view(local, inner))


class Zero1Optimizer(OptimizerView):
    """Has the groups of the whole optimizer, and the state of the local one."""

    label = "ZeRO"

    def __init__(self, optimizer: Any, inner: OptimizerView) -> None:
        self._optimizer, self._inner = optimizer, inner
        self.algorithm, self.extra = inner.algorithm, inner.extra
        self.narrows_state = inner.narrows_state
        self._owned = {identity for group in inner.groups() for identity in group.parameters}

    def groups(self) -> list[ParamGroup]:
        return groups_of(self._optimizer)

    def keeps(self, member: ModuleTensor) -> bool:
        return member.identity in self._owned and self._inner.keeps(member)

    def state(self, member: ModuleTensor) -> Mapping[str, Any]:
        return self._inner.state(member)

    def allocate(
        self, member: ModuleTensor, field: str, dtype: str, shape: Shape, own: bool
    ) -> Allocation | None:
        return self._inner.allocate(member, field, dtype, shape, own)

    def install(self, states: LoadedStates, settings: LoadedSettings) -> None:
        owned = {m: state for m, state in states.items() if m.identity in self._owned}
        update_settings(self._optimizer.optim, self._optimizer.param_groups)  # as before a step
        self._inner.install(owned, settings)
        # The local optimizer may have mended its settings, and is given these before each step.
        update_settings(self._optimizer, self._optimizer.optim.param_groups)
        for hook in own.hooks_of(self._optimizer, own.AFTER_LOAD):
            hook(self._optimizer)

    def after_step(self, callback: Callable[[], None]) -> Callable[[], None]:
        return call_after_step(self._optimizer, callback)

    def wait_for_save(self, events: StagingEvents) -> bool:
        # The local step comes before the broadcast that changes the other ranks' parameters here.
        return self._inner.wait_for_save(events)


def _check_code(optimizer: Any) -> None:
    """Its own state dict has all ranks' state, so code that works on that cannot be run.

    Code that only gathers the state and passes it on is not needed.
    """
    kinds = type(optimizer).__mro__
    subclasses = kinds[: [kind.__name__ for kind in kinds].index(_OPTIMIZER[1])]
    code = [vars(one)[m] for one in (optimizer, *subclasses) for m in _METHODS if m in vars(one)]
    for kind in (own.BEFORE_SAVE, own.AFTER_SAVE, own.BEFORE_LOAD):
        code += own.hooks_of(optimizer, kind)
    if any(names is None or names - _GATHERING for names in map(names_in, code)):
        raise refuse(
            type(optimizer).__name__,
            "it has hooks or overrides for its state dict, which would have to be gathered. "
            "Put them on its local optimizer, `optimizer.optim`",
        )


PARALLELISM = Zero1
