"""`ZeroRedundancyOptimizer`: each parameter's whole state is on one rank, and stays there."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from anyshard.engine.shards import StagingEvents
from anyshard.errors import StateMismatchError
from anyshard.frameworks.torch import private
from anyshard.frameworks.torch.optimizers import call_after_step, groups_of, update_settings
from anyshard.layout import Shape
from anyshard.state.frontend import Allocation, ModuleTensor, OptimizerView, ParamGroup


def local_optimizer(optimizer: Any) -> Any:
    """The optimizer of this rank's share, or None if this is no ZeroRedundancyOptimizer."""
    if not private.derives(type(optimizer), "torch.distributed.optim", "ZeroRedundancyOptimizer"):
        return None
    if private.overlaps_with_ddp(optimizer):
        raise StateMismatchError(
            "ZeroRedundancyOptimizer's overlap_with_ddp is not supported; turn it off"
        )
    return optimizer.optim


class RedundancyOptimizer(OptimizerView):
    label = "ZeRO"

    def __init__(self, optimizer: Any, inner: OptimizerView) -> None:
        self._optimizer, self._inner = optimizer, inner
        self.algorithm, self.extra = inner.algorithm, inner.extra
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

    def install(
        self,
        states: Mapping[ModuleTensor, dict[str, Any]],
        settings: Sequence[dict[str, Any] | None],
    ) -> None:
        self._inner.install(
            {m: s for m, s in states.items() if m.identity in self._owned}, settings
        )
        for group, saved in zip(self._optimizer.param_groups, settings, strict=True):
            update_settings(group, saved)

    def after_step(self, callback: Callable[[], None]) -> Callable[[], None]:
        return call_after_step(self._optimizer, callback)

    def wait_for_save(self, events: StagingEvents) -> None:
        self._inner.wait_for_save(
            events
        )  # its step comes before the broadcast of the others' parameters
