"""Tensor subclasses that wrap other tensors, such as torchao's. DCP pickles them."""

from typing import Any, NamedTuple

from torch.distributed.tensor import DTensor

from anyshard.frameworks.torch.parallel.dtensor import DTensorType, with_local
from anyshard.frameworks.torch.tensors import is_composite, local_tensor


class PackedShard(NamedTuple):
    """A rank's quantized part of a DTensor, which only its own class could cut.

    It is saved under a `key` that says which part it is, so it loads only as that same part.
    """

    key: str
    local: Any


def unwrapped(tensor: Any) -> Any:
    """The values inside a wrapper that only changes how they are used. Else the tensor itself.

    Such a wrapper has one inner tensor, of its own shape and dtype. Anything else that it holds
    could be a scale, unless it is there for FSDP2's all-gather, as with float8 training.
    """
    if not is_composite(tensor):
        return tensor
    local = local_tensor(tensor).detach()  # which drops what is only cached
    if not is_composite(local):
        return tensor
    names, context = local.__tensor_flatten__()  # type: ignore[attr-defined]
    if len(names) != 1 or (context and not hasattr(local, "fsdp_pre_all_gather")):
        return tensor
    inner = getattr(local, names[0])
    if (inner.shape, inner.dtype) != (local.shape, local.dtype):
        return tensor
    return with_local(tensor, inner) if isinstance(tensor, DTensor) else inner


def packed_shard(tensor: Any) -> PackedShard | None:
    """None unless it is a DTensor whose local tensor is made of inner ones."""
    if not (isinstance(tensor, DTensor) and is_composite(tensor)):
        return None
    local = local_tensor(tensor)
    if hasattr(local, "__create_chunk_list__"):
        return None
    boxes = DTensorType().layout(tensor, tuple(local.shape)).boxes
    ranges = [
        ",".join(f"{at}:{at + size}" for at, size in zip(box.offset, box.shape, strict=True))
        for box in boxes
    ]
    return PackedShard(f"shard[{';'.join(ranges)}]", local)
