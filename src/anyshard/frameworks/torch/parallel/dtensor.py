"""DTensors, as tensor parallelism and FSDP2 make them. Every use of their internals is here.

`test_private_api.py` fails when one moves.
"""

import weakref
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyshard.frameworks.torch import private
from anyshard.frameworks.torch.parallel import KnownClass, Parallelism
from anyshard.layout import Layout, Shape, Span
from anyshard.state.frontend.framework import per_class

Runs = list[range]  # global indices along one dimension, in local order
_DTENSOR = ("torch.distributed.tensor", "DTensor")
# By the identity of a spec, which a DTensor keeps from step to step. Comparing specs is slow.
_layouts: dict[int, tuple[Any, Layout, object]] = {}


@per_class
def is_dtensor(kind: type) -> bool:
    return private.derives(kind, *_DTENSOR)


class DTensorType:
    """The `DistributedType` of DTensors."""

    def local_tensor(self, tensor: Any) -> Any:
        """Unlike `to_local`, this records nothing for autograd."""
        return tensor._local_tensor

    def layout(self, tensor: Any, local_shape: Shape) -> Layout:
        spec, key = tensor._spec, id(tensor._spec)
        if key in _layouts:
            placements, layout, _ = _layouts[key]
            same_shapes = layout.local_shape == local_shape and layout.shape == spec.shape
            if placements is spec.placements and same_shapes:
                return layout
        layout = layout_of(spec, local_shape)
        forget = weakref.ref(spec, lambda _: _layouts.pop(key, None))
        _layouts[key] = spec.placements, layout, forget
        return layout

    def layout_facts(self, tensor: Any) -> Sequence[object]:
        spec = tensor._spec
        # Their `==` is slow, and lenient. They are kept so that no others can get their ids.
        return id(spec), id(spec.placements), spec, spec.placements, spec.tensor_meta

    def is_cut(self, tensor: Any) -> bool:
        axes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
        return any(size > 1 and not placement.is_replicate() for size, placement in axes)

    def placement(self, tensor: Any, parameter: Any) -> dict[str, Any] | None:
        """Along each mesh dimension, the state must be replicated or placed as its parameter is."""
        if tensor.device_mesh != getattr(parameter, "device_mesh", None):
            return None
        pairs = zip(tensor.placements, parameter.placements, strict=True)
        if not all(own == theirs or own.is_replicate() for own, theirs in pairs):
            return None
        replicated = [placement.is_replicate() for placement in tensor.placements]
        return {"shape": list(tensor.shape), "replicated": replicated}

    def place(self, local: Tensor, placement: dict[str, Any], parameter: Any) -> Any:
        from torch.distributed.tensor import Replicate  # not above: it is slow to import

        pairs = zip(placement["replicated"], parameter.placements, strict=True)
        placements = [Replicate() if replicated else theirs for replicated, theirs in pairs]
        shape = torch.Size(placement["shape"])
        like = parameter if shape == parameter.shape else torch.empty(shape, device="meta")
        mesh, stride = parameter.device_mesh, like.stride()
        return type(parameter).from_local(local, mesh, placements, shape=shape, stride=stride)


def with_local(tensor: Any, local: Tensor) -> Any:
    """A DTensor placed as `tensor` is, on the very memory of `local`, whatever its device."""
    return type(tensor)(local, tensor._spec, requires_grad=False)


class DTensors(Parallelism):
    """A DTensor describes itself, so a walk only reshards FSDP2's modules and notes the meshes."""

    is_passive = True
    classes = (
        KnownClass(*_DTENSOR, "tensor", distributed=DTensorType()),
        KnownClass("torch.distributed.fsdp", "FSDPModule", "module", label="FSDP2"),
    )

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._meshes: dict[int, object] = {}  # those seen, by identity

    def enter(self, module: Any) -> None:
        module.reshard()  # after a forward pass it holds gathered copies, not its shards

    def describe(self, owner: nn.Module, tensor: Any, path: str) -> None:
        """Only notes the mesh: `local_of` describes a DTensor as it does any tensor."""
        if is_dtensor(type(tensor)) and id(mesh := tensor._spec.mesh) not in self._meshes:
            self._meshes[id(mesh)] = mesh
            axes = zip(mesh.mesh_dim_names or [""] * mesh.ndim, mesh.shape, strict=True)
            sizes = (f"{name}={size}".lstrip("=") for name, size in axes)
            self.labels.add(f"mesh({', '.join(sizes)})")


class MeshCut(NamedTuple):
    """How one dimension of a mesh cuts a dimension of a tensor."""

    ranks: int
    coordinate: int  # this rank's
    split_factor: int  # above 1 for a `_StridedShard`


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """One of `count` shares, as `torch.chunk` cuts them, with empty ones at the end."""
    step = -(-sum(map(len, runs)) // count)
    start, stop, taken = index * step, (index + 1) * step, []
    for run in runs:
        taken.append(run[max(start, 0) : max(stop, 0)])
        start, stop = start - len(run), stop - len(run)
    return [run for run in taken if run]


def _cut(runs: Runs, cuts: tuple[MeshCut, ...]) -> Runs:
    """The indices that remain on this rank after all the cuts."""
    if not cuts:
        return runs
    (count, index, factor), later = cuts[0], cuts[1:]
    if factor > 1 and factor == prod(cut.ranks for cut in later):
        return _chunk(_cut(runs, later), count, index)  # FSDP cuts what TP has left on the rank
    blocks = (_chunk(runs, factor, block) for block in range(factor))
    return _cut([run for block in blocks for run in _chunk(block, count, index)], later)


@lru_cache(maxsize=4096)
def _layout(shape: Shape, local: Shape, cuts: tuple[tuple[MeshCut, ...], ...]) -> Layout:
    grid = []
    for size, along in zip(shape, cuts, strict=True):
        spans: list[Span] = []
        at = 0
        for run in _cut([range(size)], along):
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


def layout_of(spec: Any, local: Shape) -> Layout:
    """The layout that a `DTensorSpec` gives this rank. Raises ValueError if there is none."""
    shape, place = tuple(spec.shape), spec.mesh.get_coordinate()
    if place is None:  # this rank is not in the mesh
        return Layout(shape, local, ())
    cuts: list[dict[int, MeshCut]] = [{} for _ in shape]  # by tensor and mesh dimension
    for axis, placement in enumerate(spec.placements):
        if hasattr(placement, "dim"):
            factor = int(getattr(placement, "split_factor", 1))
            cuts[placement.dim][axis] = MeshCut(spec.mesh.size(axis), place[axis], factor)
        elif not placement.is_replicate() and spec.mesh.size(axis) > 1:
            raise ValueError(
                f"it is placed as {placement!r}; redistribute it to Shard or Replicate"
            )
    # Cuts apply in the mesh's order, unless the spec records another.
    order = {e.tensor_dim: e.mesh_dims for e in getattr(spec, "shard_order", None) or ()}
    ordered = []
    for dim, along in enumerate(cuts):
        recorded = order.get(dim, ())
        strided = any(cut.split_factor != 1 for cut in along.values())
        axes = along if strided or set(recorded) != set(along) else recorded
        ordered.append(tuple(along[axis] for axis in axes))
    return _layout(shape, local, tuple(ordered))


PARALLELISM = DTensors
