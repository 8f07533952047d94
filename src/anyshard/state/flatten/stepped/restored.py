"""Tells by a wrapper's code whether it restores tensors that its state dict has no copy of."""

from collections.abc import Iterable
from io import BytesIO
from math import prod
from typing import Any

from anyshard.engine.shards import LocalShard
from anyshard.format.dtypes import DTYPES
from anyshard.state.bytecode import names_in_method
from anyshard.state.flatten.stepped.copies import shards
from anyshard.state.flatten.stepped.holders import (
    attributes,
    has_step,
    held_by,
    inner_optimizers,
    parameters,
    tensors_in,
)
from anyshard.state.flatten.stepped.reached import reached_by
from anyshard.state.optimizer_dicts import leaves
from anyshard.state.tree import StateTree


def not_restored(
    tree: StateTree, target: object, lost: list[LocalShard], state_dict: object
) -> list[LocalShard]:
    """Without those that `load_state_dict` decodes, or refreshes from the weights."""
    if not lost:
        return []
    loaded, encoded = _used_by(target, "load_state_dict"), _used_by(target, "state_dict")
    # `state_dict` may name them and still leave them out, by an option.
    has_room = _saved_size(state_dict) - _size(_inner_state(tree, target, lost)) >= _size(lost)
    weights = [member for member in tree.members.values() if member.trainable]
    reads_weights = any(id(member.tensor) in loaded for member in weights) or bool(
        {"parameters", "named_parameters"} & names_in_method(type(target), "load_state_dict")
    )
    narrowest = min((DTYPES[member.local.dtype].size for member in weights), default=0)
    elsewhere = _kept_by_other_objects(tree, target)

    def is_restored(shard: LocalShard) -> bool:
        if id(shard.owner) in elsewhere:
            return True
        if id(shard.owner) not in loaded:
            return False
        if id(shard.owner) in encoded:
            return has_room
        return reads_weights and DTYPES[shard.dtype].size <= narrowest

    return [shard for shard in lost if not is_restored(shard)]


def _kept_by_other_objects(tree: StateTree, target: object) -> set[int]:
    """The ids of the tensors that an object without a `step` saves under a key of its own."""
    found: set[int] = set()
    for _, other in tree.objects:
        if other is not target and not has_step(other):
            saved = _ids(reached_by(other, "state_dict"))
            found |= saved & _ids(reached_by(other, "load_state_dict"))
    return found


def _saved_size(state_dict: object) -> int:
    """In elements, whether it has them as tensors, as numbers, or as the bytes of fp32 values."""
    values = [leaf for _, leaf in leaves(state_dict)]
    size = _size(shards(values))
    for value in values:
        if isinstance(value, float):
            size += 1
        elif isinstance(value, bytes | bytearray):
            size += len(value) // 4
        elif isinstance(value, BytesIO):
            size += len(value.getvalue()) // 4
    return size


def _size(tensors: Iterable[LocalShard]) -> int:
    """In elements, without counters."""
    return sum(size for one in tensors if (size := prod(one.layout.local_shape)) > 1)


def _inner_state(tree: StateTree, target: object, lost: list[LocalShard]) -> Iterable[LocalShard]:
    """The moments and so on of its inner optimizers."""
    held = [[getattr(one, "state", None), attributes(one)] for one in inner_optimizers(target)]
    others = {*tree.names, *(id(shard.owner) for shard in lost)}
    return shards({id(t): t for t in tensors_in(held) if id(t) not in others}.values())


def _used_by(target: object, method: str) -> set[int]:
    """The ids of the tensors in attributes that the method names, here or in an inner wrapper."""
    found: list[Iterable[Any]] = []
    for holder in (target, *held_by(target)):
        names = names_in_method(type(holder), method)
        found += (tensors_in(value) for name, value in attributes(holder).items() if name in names)
        found += reached_by(holder, method)
        # It may also reach them through the groups.
        if "params" in names and (method == "state_dict" or "copy_" in names):
            found += map(parameters, (holder, *inner_optimizers(holder)))
    return _ids(found)


def _ids(sets: Iterable[Iterable[Any]]) -> set[int]:
    return {id(tensor) for tensors in sets for tensor in tensors}
