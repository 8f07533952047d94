"""Describes Megatron's `ShardedTensor`s and `ShardedObject`s as a state of ours.

Megatron has applied its factories before it calls a strategy, and merges their parts afterwards.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from anyshard.errors import refuse
from anyshard.integrations._packages import extra
from anyshard.layout import Box, Shape
from anyshard.run.megatron import State, StoredKeys, check_optimizer, layout_of, state_of

with extra("megatron"):
    import torch
    from megatron.core import parallel_state
    from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedObject, is_main_replica

    from anyshard.frameworks.torch.parallel.sharded import Chunks


class _Object:
    """A sharded object's data, which a load replaces whatever its structure."""

    def __init__(self, data: Any) -> None:
        self.data = data

    def state_dict(self) -> Any:
        return self.data

    def load_state_dict(self, data: Any) -> None:
        self.data = data


def parallel_sizes() -> dict[str, str]:
    """Those that decide what is in the optimizer's buckets. A job may have only its own groups."""
    if not parallel_state.model_parallel_is_initialized():
        return {}
    sizes = {
        "tensor": parallel_state.get_tensor_model_parallel_world_size(),
        "pipeline": parallel_state.get_pipeline_model_parallel_world_size(),
        "virtual pipeline": parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1,
        "expert": parallel_state.get_expert_model_parallel_world_size(),
        "expert tensor": parallel_state.get_expert_tensor_parallel_world_size(),
    }
    return {f"the {kind} parallel size": str(size) for kind, size in sizes.items()}


class LocalShards:
    """This rank's part of a sharded state dict, by key. One key often has several shards here."""

    def __init__(self, sharded_state_dict: Any, only_main_replicas: bool) -> None:
        self._tree = sharded_state_dict
        self._tensors: dict[str, list[Any]] = defaultdict(list)
        self._objects: dict[str, _Object] = {}
        self._padding: list[torch.Tensor] = []
        for shard in nested_values(sharded_state_dict):
            if only_main_replicas and not is_main_replica(shard.replica_id):
                continue
            if isinstance(shard, ShardedObject):
                self._objects[shard.unique_key] = _Object(shard.data)
            else:
                self._tensors[shard.key].append(shard)

    def to_save(self) -> State:
        tensors = {
            key: _chunks(shards, [_data(shard) for shard in shards], _shape(shards))
            for key, shards in self._tensors.items()
        }
        return state_of(tensors, self._objects)

    def layout(self) -> dict[str, str]:
        """To compare with a checkpoint's: ours has the sizes, and `torch_dist` the shapes."""
        shapes = {
            key: [(1,) * shard.prepend_axis_num + tuple(shard.local_shape) for shard in shards]
            for key, shards in self._tensors.items()
        }
        return parallel_sizes() | layout_of(shapes)

    def to_load(self, saved: StoredKeys) -> State:
        """Allocates the shards that have no data, and changes no other."""
        shapes = {key: _shape_to_read(shards, saved) for key, shards in self._tensors.items()}
        check_optimizer(shapes, self._objects, saved)
        tensors = {
            key: _chunks(
                shards, [self._target(shard, shapes[key]) for shard in shards], shapes[key]
            )
            for key, shards in self._tensors.items()
        }
        return state_of(tensors, self._objects)

    def _target(self, shard: Any, shape: Shape) -> torch.Tensor:
        """The part of a shard that lies within a saved tensor of that shape."""
        shard.init_data("cpu")
        data = _data(shard)
        if shard.allow_shape_mismatch:
            for axis, (size, offset) in enumerate(zip(shape, shard.global_offset, strict=True)):
                inside = min(max(size - offset, 0), data.shape[axis])
                self._padding.append(data.narrow(axis, inside, data.shape[axis] - inside))
                data = data.narrow(axis, 0, inside)
        return data

    def loaded(self) -> Any:
        """After the load: the sharded state dict with each shard's data in its place."""
        for padding in self._padding:
            padding.zero_()

        def data_of(shard: Any) -> Any:
            if isinstance(shard, ShardedObject):
                return self._objects[shard.unique_key].data
            return shard.data.detach()

        return dict_list_map_outplace(data_of, self._tree)


def _shape(shards: Sequence[Any]) -> Shape:
    shapes = {tuple(shard.global_shape) for shard in shards}
    if len(shapes) > 1:
        raise refuse(shards[0].key, f"its shards disagree on the global shape: {sorted(shapes)}")
    return shapes.pop()


def _shape_to_read(shards: Sequence[Any], saved: StoredKeys) -> Shape:
    """The saved shape where it may differ, as that of a vocabulary that is padded for TP does."""
    live = _shape(shards)
    _, stored = saved.tensors.get(shards[0].key, ("", live))
    may_differ = all(shard.allow_shape_mismatch for shard in shards)
    return stored if may_differ and len(stored) == len(live) else live


def _data(shard: Any) -> torch.Tensor:
    """A view of the shard's memory that has the global tensor's axes, such as that of layers."""
    if shard.flattened_range is not None:
        raise refuse(shard.key, "it has a flattened_range, which Megatron no longer supports")
    if shard.data is None:
        raise refuse(shard.key, "its ShardedTensor has no data")
    view: torch.Tensor = shard.data.detach()[(None,) * shard.prepend_axis_num]
    return view


def _chunks(shards: Sequence[Any], views: Sequence[torch.Tensor], shape: Shape) -> Chunks:
    """One key's shards as a tensor of that shape, given the view of each to save or to fill."""
    key, offsets = shards[0].key, [tuple(shard.global_offset) for shard in shards]
    for offset, view in zip(offsets, views, strict=True):
        box = Box(offset, tuple(view.shape))
        if box.size and box.intersect(Box.whole(shape)) != box:
            raise refuse(key, f"its shard of {box.shape} at {offset} does not lie within {shape}")
    return Chunks.of(shape, views[0].dtype, zip(offsets, views, strict=True))
