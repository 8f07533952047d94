"""Megatron's weights under the names that its modules give them, a tensor for each layer."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from anyshard.engine.read.source import StoredShard
from anyshard.errors import StateMismatchError, printable
from anyshard.format.names import join
from anyshard.interop.tensors import LazyShard, LazyTensor
from anyshard.layout import Box

_STACKED = re.compile(r"((?:.*?\.)??layers)\.(\D.*)")
_NUMBERED = re.compile(r"(.*?\blayers)\.(\d{1,9})\.")
# Checkpoints name a norm as Transformer Engine does, which fuses it with the next linear layer.
_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}


def as_in_modules(weights: Mapping[str, Any], live: Collection[str], prefix: str) -> dict[str, Any]:
    """Split each stack of which a live module has a layer. `live` has the modules' entry names."""
    found: dict[str, Any] = {}
    for key, tensor in weights.items():
        layers = {}
        if (match := _STACKED.fullmatch(key)) and _is_stack(tensor):
            for path in (match[2], _unfused(match[2])):
                names = [f"{match[1]}.{number}.{path}" for number in range(tensor.shape[0])]
                if any(join(prefix, name) in live for name in names):
                    layers = {name: _layer(tensor, number) for number, name in enumerate(names)}
        found |= layers or {key: tensor}
    _require_all_layers([join(prefix, key) for key in found], live)
    return found


def _require_all_layers(saved: Iterable[str], live: Iterable[str]) -> None:
    """Each pipeline stage numbers its layers from 0, so by name all would get the first ones."""
    stored = _layer_numbers(saved)
    for stack, numbers in _layer_numbers(live).items():
        if len(numbers) < len(stored.get(stack, ())) and numbers == set(range(len(numbers))):
            raise StateMismatchError(
                f"{printable(stack)} has {len(numbers)} layers here and {len(stored[stack])} in "
                "the checkpoint, and their names do not say which pipeline stage they are. Load "
                "the model's sharded_state_dict() with anyshard.integrations.megatron.LoadStrategy"
            )


def _layer_numbers(names: Iterable[str]) -> dict[str, set[int]]:
    numbers = defaultdict(set)
    for match in filter(None, map(_NUMBERED.match, names)):
        numbers[match[1]].add(int(match[2]))
    return numbers


def _unfused(path: str) -> str:
    for fused, plain in _NORMS.items():
        path = path.replace(fused, plain)
    return path


def _is_stack(tensor: object) -> bool:
    """Whether each index of the first axis is stored by itself, as layers are."""
    if not isinstance(tensor, LazyTensor) or not tensor.shape:
        return False
    shards = tensor.shards
    return tensor.shape[0] <= len(shards) and all(shard.box.shape[0] == 1 for shard in shards)


def _layer(stack: LazyTensor, number: int) -> LazyTensor:
    corner = (0,) * (len(stack.shape) - 1)  # `_stored` gives boxes that are already in place
    shards = (
        LazyShard(_inner(shard.box), partial(_stored, shard), corner, doubt=shard.doubt)
        for shard in stack.shards
        if shard.box.offset[0] == number
    )
    return LazyTensor(stack.dtype, stack.shape[1:], shards)


def _stored(shard: LazyShard) -> list[StoredShard]:
    return [replace(stored, box=_inner(stored.box)) for stored in shard.stored()]


def _inner(box: Box) -> Box:
    return Box(box.offset[1:], box.shape[1:])
