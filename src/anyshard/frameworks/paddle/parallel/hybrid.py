"""Fleet's tensor-parallel and pipeline layers."""

from collections.abc import Iterator
from typing import Any

from anyshard.frameworks.paddle import private
from anyshard.layout import Layout, Shape, Span


def tensor_parallel_layout(local: Shape, axis: int, rank: int, ranks: int, parts: int) -> Layout:
    """The layout of a fleet layer's tensor, whose `parts` fused parts are each cut evenly."""
    axis, size = axis % len(local), local[axis] // parts
    shape = (*local[:axis], local[axis] * ranks, *local[axis + 1 :])
    spans = [Span((i * ranks + rank) * size, size, i * size) for i in range(parts)]
    grid = [spans if dim == axis else [Span(0, n, 0)] for dim, n in enumerate(local)]
    return Layout.grid(shape, local, grid)


def with_parts(layout: Layout, parts: int) -> Layout:
    """An even cut along one axis, made in each of `parts` fused parts. Other layouts stay."""
    local, whole = layout.local_shape, layout.shape
    if parts == 1 or len(layout.parts) != 1 or layout.parts[0].run is not None:
        return layout
    axes = [axis for axis, size in enumerate(local) if size != whole[axis]]
    if len(axes) != 1:
        return layout
    (axis,), start = axes, layout.boxes[0].offset[axes[0]]
    if whole[axis] % local[axis] or start % local[axis] or local[axis] % parts:
        return layout
    rank, ranks = start // local[axis], whole[axis] // local[axis]
    return tensor_parallel_layout(local, axis, rank, ranks, parts)


def pipeline_children(pipeline: Any) -> Iterator[tuple[str, Any]]:
    """A pipeline's layers on this rank, each named by its place in the whole model's list.

    Paddle numbers the layers of a virtual stage from that stage's own start.
    """
    shared = set(map(id, pipeline.shared_layers.values()))
    for name, child in private.children(pipeline).items():
        if type(child).__name__ != "PipelineLayerChunk":
            yield name, child
            continue
        for index, layer in private.children(child).items():
            if id(layer) not in shared:
                yield str(int(name) + int(index)), layer
