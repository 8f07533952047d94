"""Optimizers that only hold others, as torchtitan's `OptimizersContainer` does."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from anyshard.engine.shards import StagingEvents
from anyshard.frameworks.torch.optimizers import TorchOptimizer, private
from anyshard.state.frontend.modules import ModuleTensor
from anyshard.state.frontend.optimizers import OptimizerView, ParamGroup
from anyshard.state.optimizer_dicts import children, leaves

_HOOKS = (private.BEFORE_SAVE, private.AFTER_SAVE, private.BEFORE_LOAD, private.AFTER_LOAD)
_INHERITED = ("state", "param_groups", "defaults", "_warned_capturable_if_run_uncaptured")


def contents_of(optimizer: Any) -> list[Any]:
    """The optimizers in a list or a dict of its own, if they divide its parameters among them."""
    for name, value in vars(optimizer).items():
        items = [] if name in _INHERITED else [item for _, item in children(value)]
        if items and all(isinstance(item, Optimizer) for item in items):
            theirs = [id(p) for item in items for g in item.param_groups for p in g["params"]]
            groups = getattr(optimizer, "param_groups", ())
            ours = {id(p) for group in groups for p in group["params"]}
            if len(set(theirs)) == len(theirs) and ours in (set(), set(theirs)):
                return items
    return []


class OptimizerContainer(TorchOptimizer):
    """Its parts are saved like the stages of a pipeline, so any optimizer can take their state.

    A container that keeps something itself is saved through its own `state_dict` instead.
    """

    def __init__(self, optimizer: Any, contents: list[Any], parts: Sequence[OptimizerView]) -> None:
        super().__init__(optimizer, [group for one in contents for group in one.param_groups])
        self.parts = parts
        is_hooked = any(private.hooks_of(optimizer, kind) for kind in _HOOKS)
        has_code = is_hooked or private.overrides(optimizer, "state_dict")
        self.has_own_state = has_code and (is_hooked or _keeps_values(optimizer))

    @property
    def is_plain(self) -> bool:
        return not self.has_own_state and all(part.is_plain for part in self.parts)

    def groups(self) -> list[ParamGroup]:
        if self.has_own_state:
            return super().groups()
        return [group for part in self.parts for group in part.groups()]

    def adopt(self, members: Mapping[Hashable, ModuleTensor]) -> None:
        for part in self.parts:
            part.adopt(members)

    def after_step(self, callback: Callable[[], None]) -> Callable[[], None] | None:
        return self.parts[-1].after_step(callback)

    def wait_for_save(self, events: StagingEvents) -> bool:
        will_wait = [part.wait_for_save(events) for part in self.parts]
        return all(will_wait)


def _keeps_values(optimizer: Any) -> bool:
    """Whether it has a number, a tensor or a stateful object besides its optimizers and modules."""
    attributes = {name: value for name, value in vars(optimizer).items() if name not in _INHERITED}
    attributes.pop("_opt_called", None)  # a scheduler's
    shared = [key for key in private.state_of(optimizer) if not isinstance(key, Tensor)]
    return bool(shared) or any(
        value is None or isinstance(value, int | float | Tensor) or hasattr(value, "state_dict")
        for _, value in leaves(attributes)
        if not isinstance(value, Optimizer | nn.Module | nn.Parameter)
    )
