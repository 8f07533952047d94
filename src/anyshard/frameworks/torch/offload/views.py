"""Offloaded state as a save or a load sees it: read and written where it lives."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from anyshard.engine.shards import LocalShard, StagingEvents, Timing
from anyshard.frameworks.torch import tensors
from anyshard.frameworks.torch.offload.manager import OffloadManager
from anyshard.layout import Shape
from anyshard.offloading.scratch import Scratch
from anyshard.state.frontend import Allocation, ModuleTensor, OptimizerView, ParamGroup


def streamed(manager: OffloadManager, local: LocalShard) -> LocalShard:
    space, data = manager.space, local.data
    if space is None or not isinstance(data, np.ndarray) or not data.ndim or not data.size:
        return local
    if isinstance(space, Scratch) and not space.holds(data):
        return local
    return local._replace(device=space, timing=Timing.STREAM)


class OffloadedView(OptimizerView):
    def __init__(self, optimizer: Any, manager: OffloadManager, inner: OptimizerView) -> None:
        self._optimizer, self._manager, self._inner = optimizer, manager, inner
        self.algorithm, self.label, self.extra = inner.algorithm, inner.label, inner.extra
        inner.empty_like = self._empty_like  # type: ignore[attr-defined]

    def _empty_like(self, like: Tensor, dtype: str, shape: Shape) -> Tensor:
        # Other shapes are small, as factored state is, or sharded in ways that only torch knows.
        model = like if tuple(like.shape) == shape else tensors.empty_like(like, dtype, shape)
        return self._manager.room(like, model.detach(), tensors.torch_dtype(dtype))

    def groups(self) -> list[ParamGroup]:
        return self._inner.groups()

    def keeps(self, member: ModuleTensor) -> bool:
        return self._inner.keeps(member)

    def shard(self, member: ModuleTensor) -> Any:
        return self._inner.shard(member)

    def after_step(self, callback: Callable[[], None]) -> Callable[[], None] | None:
        return self._inner.after_step(callback)

    def state(self, member: ModuleTensor) -> Mapping[str, Any]:
        self._manager.check_intact()
        fields = dict(self._inner.state(member))
        for field, value in fields.items():
            if type(value) is LocalShard:
                fields[field] = streamed(self._manager, value)
        return fields

    def allocate(
        self, member: ModuleTensor, field: str, dtype: str, shape: Shape, own: bool
    ) -> Allocation | None:
        dtype = tensors.NAMES[self._manager.state_dtype(member.tensor, tensors.torch_dtype(dtype))]
        room = self._inner.allocate(member, field, dtype, shape, own)
        if room is None or room.local is None:
            return room
        return room._replace(local=streamed(self._manager, room.local))

    def install(
        self,
        states: Mapping[ModuleTensor, dict[str, Any]],
        settings: Sequence[dict[str, Any] | None],
    ) -> None:
        self._inner.install(states, settings)
        self._manager.partly_updated = False

    def wait_for_save(self, events: StagingEvents) -> None:
        self._manager.readers.add(events)
        self._inner.wait_for_save(events)
