"""`ShardedTensor`, which came before DTensor. FSDP1 and TorchRec still give them out."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard.frameworks.torch.parallel import KnownClass, Parallelism
from anyshard.frameworks.torch.shardlist import ShardList
from anyshard.layout import Box, Layout, Shape

Shards = list[tuple[Box, Tensor]]


class Chunks(Tensor):
    """This rank's shards of a tensor that only it can describe. It has no elements itself."""

    whole: Shape
    shards: Shards

    @staticmethod
    def of(
        whole: Sequence[int],
        dtype: torch.dtype,
        shards: Iterable[tuple[Sequence[int], Tensor]],
    ) -> "Chunks":
        """`shards` are offsets into a tensor of the shape `whole`, each with the tensor there."""
        chunks: Chunks = torch.empty(0, dtype=dtype, device="cpu").as_subclass(Chunks)
        chunks.whole = tuple(whole)
        chunks.shards = [(Box(tuple(at), tuple(shard.shape)), shard) for at, shard in shards]
        return chunks


def _describe(tensor: Any) -> tuple[Shape, torch.dtype, Shards]:
    """The global shape, the dtype, and this rank's shards but for empty ones."""
    if type(tensor) is Chunks:
        shape, dtype, shards = tensor.whole, tensor.dtype, tensor.shards
    else:
        shape, dtype = tuple(tensor.metadata().size), tensor.metadata().tensor_properties.dtype
        shards = [
            (Box(tuple(one.metadata.shard_offsets), tuple(one.metadata.shard_sizes)), one.tensor)
            for one in tensor.local_shards()
        ]
    return shape, dtype, [(box, local) for box, local in shards if box.size]


class ShardedTensorType:
    """The `DistributedType` of ShardedTensors and `Chunks`. A rank has any number of shards."""

    opaque = True

    def local_tensor(self, tensor: Any) -> Any:
        shape, dtype, held = _describe(tensor)
        if not held:
            return torch.empty(0, dtype=dtype, device="cpu")
        boxes, tensors = zip(*held, strict=True)
        return tensors[0] if len(held) == 1 else ShardList(shape, boxes, tensors)

    def layout(self, tensor: Any, local_shape: Shape) -> Layout:
        shape, _, held = _describe(tensor)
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
        KnownClass(__name__, "Chunks", "tensor", distributed=ShardedTensorType()),
    )


PARALLELISM = ShardedTensors
