"""`ShardedTensor`, which came before DTensor. FSDP1 and TorchRec still give them out."""

from typing import Any

import torch
from torch import Tensor

from anyshard.frameworks.torch.parallel import KnownClass, Parallelism
from anyshard.frameworks.torch.shardlist import ShardList
from anyshard.layout import Box, Layout, Shape


def _held(tensor: Any) -> list[tuple[Box, Tensor]]:
    """This rank's shards, but for empty ones."""
    found = []
    for shard in tensor.local_shards():
        box = Box(tuple(shard.metadata.shard_offsets), tuple(shard.metadata.shard_sizes))
        if box.size:
            found.append((box, shard.tensor))
    return found


class ShardedTensorType:
    """The `DistributedType` of ShardedTensors. A rank may have any number of shards, or none."""

    opaque = True

    def local_tensor(self, tensor: Any) -> Any:
        held, metadata = _held(tensor), tensor.metadata()
        if not held:
            return torch.empty(0, dtype=metadata.tensor_properties.dtype, device="cpu")
        boxes, tensors = zip(*held, strict=True)
        return tensors[0] if len(held) == 1 else ShardList(tuple(metadata.size), boxes, tensors)

    def layout(self, tensor: Any, local_shape: Shape) -> Layout:
        shape, held = tuple(tensor.metadata().size), _held(tensor)
        if not held:
            return Layout(shape, local_shape, ())
        if held[0][0].shape != local_shape:
            raise ValueError(f"its shard has the shape {local_shape}, not {held[0][0].shape}")
        return Layout.box(shape, held[0][0])

    def layout_facts(self, tensor: Any) -> None:
        return None

    def is_cut(self, tensor: Any) -> bool:
        return True

    def placement(self, tensor: Any, parameter: Any) -> None:
        return None

    def place(self, local: Tensor, placement: dict[str, Any], parameter: Any) -> Tensor:
        raise NotImplementedError("`placement` never describes a ShardedTensor")


class ShardedTensors(Parallelism):
    """A ShardedTensor describes itself, wherever in the state it is."""

    classes = (
        KnownClass(
            "torch.distributed._shard.sharded_tensor.api",
            "ShardedTensorBase",
            "tensor",
            distributed=ShardedTensorType(),
        ),
    )


PARALLELISM = ShardedTensors
