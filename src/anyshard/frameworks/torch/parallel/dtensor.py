"""A DTensor's placements as a layout."""

from functools import lru_cache
from math import prod
from typing import Any

from anyshard.frameworks.torch import private
from anyshard.layout import Layout, Span
from anyshard.state.memo import per_class

Runs = list[range]  # global indices along one dimension, in local order
local_tensor = private.local_tensor


@per_class
def is_dtensor(kind: type) -> bool:
    return private.derives(kind, "torch.distributed.tensor", "DTensor")


def _take(runs: Runs, start: int, stop: int) -> Runs:
    taken = []
    for run in runs:
        taken.append(run[max(start, 0) : max(stop, 0)])
        start, stop = start - len(run), stop - len(run)
    return [run for run in taken if run]


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """As `torch.chunk` cuts, with empty chunks at the end."""
    step = -(-sum(map(len, runs)) // count)
    return _take(runs, index * step, (index + 1) * step)


def _cut(runs: Runs, cuts: list[tuple[int, int, int]]) -> Runs:
    """Apply each cut: the size of a mesh dimension, our index in it, and its split factor."""
    if not cuts:
        return runs
    (count, index, factor), later = cuts[0], cuts[1:]
    if factor > 1 and factor == prod(size for size, _, _ in later):
        return _chunk(_cut(runs, later), count, index)  # FSDP cuts what TP has left on the rank
    blocks = (_chunk(runs, factor, block) for block in range(factor))
    return _cut([run for block in blocks for run in _chunk(block, count, index)], later)


@lru_cache(maxsize=4096)
def _layout(shape: tuple[int, ...], local: tuple[int, ...], cuts: tuple[Any, ...]) -> Layout:
    grid = []
    for size, along in zip(shape, cuts, strict=True):
        spans: list[Span] = []
        at = 0
        for run in _cut([range(size)], list(along)):
            if spans and spans[-1].start + spans[-1].length == run.start:
                spans[-1] = spans[-1]._replace(length=spans[-1].length + len(run))
            else:
                spans.append(Span(run.start, len(run), at))
            at += len(run)
        grid.append(spans)
    expected = tuple(sum(span.length for span in spans) for spans in grid)
    if expected != local and not (0 in expected and 0 in local):
        raise ValueError(f"its placements give this rank {expected}, but it holds {local}")
    return Layout.grid(shape, local, grid)


def layout_of(spec: Any, local: tuple[int, ...]) -> Layout:
    """Raises ValueError, with the reason, if the local tensor is no set of boxes."""
    shape, place = tuple(spec.shape), spec.mesh.get_coordinate()
    if place is None:
        return Layout(shape, local, ())
    cuts: list[dict[int, tuple[int, int, int]]] = [{} for _ in shape]
    for axis, placement in enumerate(spec.placements):
        if hasattr(placement, "dim"):
            cuts[placement.dim][axis] = (
                spec.mesh.size(axis),
                place[axis],
                private.split_factor(placement),
            )
        elif not placement.is_replicate() and spec.mesh.size(axis) > 1:
            raise ValueError(
                f"it is placed as {placement!r}; redistribute it to Shard or Replicate"
            )
    order = private.shard_order(spec)
    ordered = []
    for dim, along in enumerate(cuts):
        plain = all(factor == 1 for _, _, factor in along.values())
        axes = order[dim] if plain and set(order.get(dim, ())) == set(along) != set() else along
        ordered.append(tuple(along[axis] for axis in axes))
    return _layout(shape, local, tuple(ordered))
