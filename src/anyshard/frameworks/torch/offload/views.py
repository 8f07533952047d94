"""Offloaded state as a save or a load sees it: read and written where it lives."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from anyshard.engine.shards import LocalShard, StagingEvents
from anyshard.frameworks.torch import tensors
from anyshard.frameworks.torch.offload.hooks import OffloadHooks
from anyshard.frameworks.torch.optimizers import TorchOptimizer
from anyshard.layout import Shape
from anyshard.offloading.backends import streamed
from anyshard.state.frontend.modules import ModuleTensor
from anyshard.state.frontend.optimizers import Allocation, LoadedSettings, LoadedStates


class OffloadedOptimizer(TorchOptimizer):
    """The view of an optimizer that has an `OffloadManager`.

    A save streams its state from the backend, and a load allocates new state there.
    """

    def __init__(self, optimizer: Any, hooks: OffloadHooks) -> None:
        super().__init__(optimizer)
        self._manager = hooks.manager
        self.code.prepared = hooks.without_masters

    def empty_like(self, like: Tensor, dtype: str, shape: Shape) -> Tensor:
        # Other shapes are small, as factored state is, or sharded in ways that only torch knows.
        model = like if tuple(like.shape) == shape else tensors.empty_like(like, dtype, shape)
        return self._manager.zeros(like, model.detach(), tensors.torch_dtype(dtype))

    def state(self, member: ModuleTensor) -> Mapping[str, Any]:
        self._manager.check_intact()
        return {
            field: streamed(self._manager.backend, value) if type(value) is LocalShard else value
            for field, value in super().state(member).items()
        }

    def allocate(
        self, member: ModuleTensor, field: str, dtype: str, shape: Shape, own: bool
    ) -> Allocation | None:
        dtype = tensors.NAMES[self._manager.state_dtype(member.tensor, tensors.torch_dtype(dtype))]
        allocation = super().allocate(member, field, dtype, shape, own)
        if allocation is None:
            return None
        return allocation._replace(local=streamed(self._manager.backend, allocation.local))

    def install(self, states: LoadedStates, settings: LoadedSettings) -> None:
        super().install(states, settings)
        self._manager.partly_updated = False

    def wait_for_save(self, events: StagingEvents) -> bool:
        self._manager.saves.add(events.drained)
        return super().wait_for_save(events)
