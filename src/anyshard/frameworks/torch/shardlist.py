"""Several local tensors of one distributed tensor, which the engine takes for one flat tensor."""

from collections.abc import Sequence
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor

from anyshard.engine.shards import LocalShard
from anyshard.layout import Box, Layout, Shape
from anyshard.layout.parts import Part


class ShardList(NamedTuple):
    """What a `DistributedType` gives as the local tensor, if this rank has more than one."""

    shape: Shape  # of the global tensor
    boxes: Sequence[Box]
    tensors: Sequence[Tensor]

    def joined(self, shards: Sequence[LocalShard], owner: Tensor) -> LocalShard:
        """One shard for all `tensors`, given that of each. It copies nothing."""
        parts, views, start = [], {}, 0
        for box, shard in zip(self.boxes, shards, strict=True):
            parts.append(Part(box, (0,) * len(box.shape), (start, box.shape)))
            views[start] = shard.data
            start += prod(box.shape)
        layout = Layout(self.shape, (start,), tuple(parts))
        data = _Runs(views, self.tensors[0].data_ptr())
        return shards[0]._replace(data=data, layout=layout, owner=owner)


class _Runs:
    """Stands for a flat array that can only be sliced at the layout's runs, as `Part.view` does."""

    flags = SimpleNamespace(writeable=True)
    strides = ()

    def __init__(self, views: dict[int, Any], address: int) -> None:
        self._views, self._address = views, address

    def __getitem__(self, run: slice) -> Any:
        return self._views[run.start]

    def data_ptr(self) -> int:
        return self._address
