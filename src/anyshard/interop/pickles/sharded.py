"""Pickled DTensors and ShardedTensors, of which each rank has saved its own shard in its own file.

They are read as inert stand-ins, with no torch and no process group, and joined to lazy tensors.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import msgspec

from anyshard.interop.files import Bounded, BoundedShape, MalformedError, required
from anyshard.interop.pickles.torchfile import TORCH_NAMES, dtype_name
from anyshard.interop.pickles.unpickle import Instance, stand_ins
from anyshard.interop.tensors import LazyTensor
from anyshard.layout import Box, Shape, tiles
from anyshard.layout.box import with_item


class UnsupportedShardingError(ValueError):
    """An intact tensor whose shards' places the files do not tell. The text follows its name."""


class _Names(dict[str, Any]):
    """Every class of `torch.distributed` gets a stand-in, since each release pickles others."""

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or str(name).startswith("torch.distributed.")

    def __missing__(self, name: str) -> Callable[..., Instance]:
        return stand_ins(name)[name]


def _subclass(rebuild: Any, kind: Any, args: tuple[Any, ...], state: Any) -> Any:
    value = rebuild(*args)
    return Instance(kind().kind, args, state) if isinstance(value, Instance) else value


SHARDED_NAMES = _Names(
    TORCH_NAMES
    | stand_ins("torch._utils._rebuild_wrapper_subclass")
    | {
        "torch._tensor._rebuild_from_type_v2": _subclass,
        "builtins.getattr": lambda _, name: stand_ins(name)[name],  # a class within a class
    }
)


class _Held(NamedTuple):
    """What one rank has of a tensor. Ranks with the same `place` hold replicas."""

    place: tuple[int, ...]
    shards: list[tuple[Box, LazyTensor]]


def is_sharded(value: object) -> bool:
    return isinstance(value, Instance) and value.kind in ("DTensor", "ShardedTensor")


def join_shards(saved: Sequence[Any], joined: dict[Hashable, LazyTensor]) -> LazyTensor:
    """The whole tensor, from what each rank saved of it.

    `joined` remembers the results by their memory, so that tied tensors become one object again.
    """
    dtype, shape = _form(saved)
    held = _held(saved, shape)
    shards = [shard for rank in _first_holders(held) for shard in held[rank].shards]
    if any(tensor.shape != box.shape or tensor.dtype != dtype for box, tensor in shards):
        raise MalformedError("a shard does not fit its place")
    if not tiles([box for box, _ in shards], shape):
        raise MalformedError("the ranks' shards leave a gap or overlap")
    placed = (part.moved(box.offset) for box, tensor in shards for part in tensor.shards)
    whole = LazyTensor(dtype, shape, placed)
    memory = tuple((box, tensor.identity) for box, tensor in shards)
    return joined.setdefault(memory, whole) if shards else whole


def shard_ranks(saved: Sequence[Any]) -> list[int]:
    """One rank for each shard of a tensor, in the shards' order. The others hold replicas."""
    return _first_holders(_held(saved, _form(saved)[1]))


def _first_holders(held: list[_Held]) -> list[int]:
    first: dict[tuple[int, ...], int] = {}
    for rank, one in enumerate(held):
        first.setdefault(one.place, rank)
    return [first[place] for place in sorted(first)]


def _form(saved: Sequence[Any]) -> tuple[str, Shape]:
    if not all(is_sharded(one) and len(one.args) > 2 for one in saved):
        raise MalformedError("only some ranks have it sharded")
    forms = {(one.kind, dtype_name(one.args[1]), _shape(one.args[2])) for one in saved}
    if len(forms) > 1:
        raise MalformedError("the ranks disagree on its dtype or shape")
    return forms.pop()[1:]


def _shape(value: Any) -> Shape:
    return msgspec.convert(value, BoundedShape)


def _field(value: Any, name: str, kind: type = object) -> Any:
    """An attribute of a stand-in. A class with slots pickles them beside its `__dict__`."""
    state = value.state if isinstance(value, Instance) else None
    if isinstance(state, tuple) and len(state) == 2:
        state = next((part for part in state if isinstance(part, dict) and name in part), None)
    return required(state, name, kind)


def _held(saved: Sequence[Instance], shape: Shape) -> list[_Held]:
    if saved[0].kind == "ShardedTensor":
        return [_of_sharded_tensor(one, shape) for one in saved]
    meshes = [_field(_field(one, "_spec"), "mesh") for one in saved]
    points = [_shape(_field(mesh, "_coordinate_on_dim")) for mesh in meshes]
    if len(set(points)) < len(points):
        # The ranks outside the mesh may hold replicas, or other experts under the same name.
        raise UnsupportedShardingError(
            "lies on a mesh of only some ranks, or some rank's file is a copy of another's"
        )
    mesh_shape = tuple(max(along) + 1 for along in zip(*points, strict=False))
    return [_of_dtensor(*pair, mesh_shape, shape) for pair in zip(saved, points, strict=True)]


def _of_dtensor(saved: Instance, point: Shape, mesh_shape: Shape, shape: Shape) -> _Held:
    placements = _field(_field(saved, "_spec"), "placements", tuple)
    if not len(placements) == len(point) == len(mesh_shape):
        raise MalformedError("its placements do not fit its mesh")
    box, place = Box.whole(shape), []
    for placement, index, count in zip(placements, point, mesh_shape, strict=True):
        kind = getattr(placement, "kind", type(placement).__name__)
        if kind == "Shard":
            box = _chunk(box, _field(placement, "dim", int), index, count)
            place.append(index)
        elif kind != "Replicate":
            raise UnsupportedShardingError(f"has the placement {kind}")
    local = _field(saved, "_local_tensor", LazyTensor)
    return _Held(tuple(place), [(box, local)] if box.size else [])


def _chunk(box: Box, dim: int, index: int, count: int) -> Box:
    """As `torch.chunk` cuts: the last chunks may be short or empty."""
    if not 0 <= dim < len(box.shape):
        raise MalformedError("it is sharded along a dimension that it lacks")
    length = box.shape[dim]
    step = -(-length // count)
    low, high = min(index * step, length), min((index + 1) * step, length)
    offset = with_item(box.offset, dim, box.offset[dim] + low)
    return Box(offset, with_item(box.shape, dim, high - low))


def _of_sharded_tensor(saved: Instance, shape: Shape) -> _Held:
    local, _, group, _, _ = msgspec.convert(saved.state, tuple[list[Any], Any, Any, Any, Any])
    shards = []
    for shard in local:
        tensor = _field(shard, "tensor", LazyTensor)
        box = Box(_shape(_field(_field(shard, "metadata"), "shard_offsets")), tensor.shape)
        if not len(box.offset) == len(box.shape) == len(shape):
            raise MalformedError("a shard has other dimensions than its tensor")
        if box.size:
            shards.append((box, tensor))
    return _Held((msgspec.convert(_field(group, "local_rank"), Bounded),), shards)
