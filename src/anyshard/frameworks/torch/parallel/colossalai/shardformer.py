"""The layouts of parameters that ShardFormer has cut for tensor parallelism, or padded."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from anyshard.errors import refuse
from anyshard.layout import Layout, Shape, Span

MARKS = frozenset({"dist_layout", "shard_fn", "_padding_dim"})  # attributes of such a parameter


def layout_of(owner: nn.Module, parameter: Any, name: str) -> Layout:
    """Which boxes of the original parameter this one holds."""
    marks, local = vars(parameter), tuple(parameter.shape)
    shape, spans = list(local), [[Span(0, length, 0)] for length in local]
    if "dist_layout" in marks:
        placed = parameter.dist_layout
        shape = list(placed.global_shape)
        for dim, axes in placed.sharding_spec.dim_partition_dict.items():
            groups = [placed.device_mesh.get_process_group(axis) for axis in axes]
            if len(groups) != 1 or shape[dim] != local[dim] * dist.get_world_size(groups[0]):
                raise refuse(name, "ColossalAI has cut it unevenly, or along several mesh axes")
            spans[dim] = [Span(dist.get_rank(groups[0]) * local[dim], local[dim], 0)]
    elif "shard_fn" in marks:
        dim, size, cut = _fused(owner, parameter.shard_fn, local, name)
        shape[dim], spans[dim] = size, cut
    if "_padding_dim" in marks:  # rows beyond the vocabulary
        shape[parameter._padding_dim] = parameter._origin_length
    return Layout.grid(tuple(shape), local, spans)


def _fused(owner: nn.Module, shard: Any, local: Shape, name: str) -> tuple[int, int, list[Span]]:
    """The dimension that a fused layer cuts, its global size, and this rank's spans of it.

    The layer's own function says so, when it is given indices in place of values.
    """
    size = sum(getattr(owner, "split_sizes", ()))
    for dim, length in enumerate(local if size else ()):
        probe = torch.arange(size, device="cpu")
        try:
            kept = shard(probe.view([size if d == dim else 1 for d in range(len(local))]))
        except RuntimeError:  # it cuts another dimension
            continue
        if kept.numel() == length:
            return dim, size, _spans(kept.flatten())
    raise refuse(name, f"{type(owner).__name__} cuts it with a function of its own")


def _spans(indices: torch.Tensor) -> list[Span]:
    starts = [0, *((indices.diff() != 1).nonzero().flatten() + 1).tolist()]
    stops = [*starts[1:], len(indices)]
    return [Span(int(indices[at]), stop - at, at) for at, stop in zip(starts, stops, strict=True)]
