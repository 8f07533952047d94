"""Makes master weights, and renews them after a load of the weights alone."""

from collections.abc import Collection
from typing import Any

import paddle

from anyshard.engine.shards import LocalShard
from anyshard.frameworks.paddle import parallel, private, tensors
from anyshard.frameworks.paddle.internals import OptimizerInternals, has_masters
from anyshard.frameworks.paddle.offload import OffloadedAdam, offloaded_shard
from anyshard.frameworks.paddle.parallel.sharding import Slot


def new_master(stepped: Any, offload: OffloadedAdam | None) -> Any:
    """A master equal to the tensor, as a first step would make it."""
    master = stepped.detach().astype("float32")
    return master if offload is None else offload.offloaded(master)


def region(slot: Slot, tensor: Any, name: str) -> LocalShard:
    """The memory of a slot's part of a master or a moment, wherever that lives."""
    shard = offloaded_shard(tensor)
    if shard is None:
        return tensors.local_of(slot.region(tensor), name)
    if slot.at is None or slot.layout is None:
        return shard
    return shard._replace(data=shard.data[slot.at : slot.at + slot.layout.local_shape[0]])


def refresh_masters(parameters: Collection[int]) -> None:
    """Make every master of these parameters, given by identity, equal to its parameter.

    Nothing leads from a parameter to its optimizers, so they are sought among all live objects.
    """
    for found in filter(has_masters, private.live_instances(paddle.optimizer.Optimizer)):
        internals = OptimizerInternals(found)
        for identity, slot in parallel.slots_of(found).slots.items():
            if identity in parameters and internals.master(slot.stepped) is not None:
                _refresh(internals, slot)
                internals.forget_caches()


def _refresh(internals: OptimizerInternals, slot: Slot) -> None:
    """In place, since a master may be part of a larger buffer, or shared with other parameters."""
    master, values = internals.master(slot.stepped), new_master(slot.region(slot.stepped), None)
    if master.is_dist() or values.is_dist():
        internals.set_master(slot.stepped, values)
    elif offloaded_shard(master) is None:
        slot.region(master).set_value(values.to(master.place))
    else:
        local = region(slot, master, "a master")
        local.device.upload(tensors.local_of(values.cpu(), "a weight").data, local.data)
