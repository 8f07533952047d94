"""Adapts fleet's two sharding optimizers, whose private attributes only this module reads.

Both keep the weights whole. The first gives each parameter's state to one rank, and with tensor
fusion steps that rank's parameters as a few flat buffers. The second, for `split_param`, lays the
padded parameters end to end in buckets, and gives each rank an equal range of each bucket.
"""

from collections.abc import Iterable, Iterator, Mapping
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

from paddle.distributed import fleet
from paddle.distributed.fleet.utils.tensor_fusion_helper import FusedCommBuffer

from anyshard.engine.shards import LocalShard
from anyshard.errors import StateMismatchError, printable
from anyshard.frameworks.paddle import private, tensors
from anyshard.frameworks.paddle.internals import OptimizerInternals
from anyshard.frameworks.paddle.parallel.sharding import (
    Sharding,
    Slot,
    flat_layout,
    stand_in,
    whole_slots,
)

_BUCKETS: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()  # of each `PipelineLayer`


def by_parameter(wrapper: Any, internals: OptimizerInternals) -> Sharding:
    """The sharding of a `DygraphShardingOptimizer`."""
    groups, own = [wrapper._origin_parameter_list], wrapper._rank2params[wrapper._sharding_rank]
    if not (wrapper.tensor_fusion and wrapper.fuse_optimizer):
        return Sharding("fleet sharding", groups, whole_slots(own))
    buffers = wrapper._rank2fused[wrapper._sharding_rank]
    slots = {id(parameter): _fused_slot(parameter, buffers) for parameter in own}
    return Sharding("fleet sharding with tensor fusion", groups, slots)


def _fused_slot(parameter: Any, buffers: list[Any]) -> Slot:
    for buffer in buffers:
        if private.shares_memory(parameter, buffer):
            at = (parameter.data_ptr() - buffer.data_ptr()) // buffer.element_size()
            return Slot(buffer, flat_layout(parameter, 0, prod(parameter.shape)), at)
    raise StateMismatchError(
        f"the parameter {printable(parameter.name)} has left its fused buffer, so the optimizer no "
        "longer trains it. Cast or move the model before fleet.distributed_optimizer"
    )


def by_range(wrapper: Any, internals: OptimizerInternals) -> Sharding:
    """The sharding of a `DygraphShardingOptimizerV2`."""
    parameters, slots = wrapper._parameter_list, {}
    # With a pipeline's overlap the pipeline makes the buckets, and the first step collects them.
    buckets = wrapper._comm_buffer_list or _buckets_of(parameters)
    if not buckets:
        raise StateMismatchError(
            "with sharding_comm_overlap, split_param divides the optimizer's state only when the "
            "pipeline first runs. Call model.register_sharding_comm_overlap_hook(optimizer) first"
        )
    for bucket in buckets:
        for parameter, start, values in _own_ranges(bucket):
            if values is not None:
                layout = flat_layout(parameter, start, values.shape[0])
                slots[id(parameter)] = Slot(stand_in(parameter, values, parameter.name), layout)
    return Sharding("fleet sharding with split_param", [parameters], slots)


def _buckets_of(parameters: Iterable[Any]) -> list[Any]:
    """The first parameter of each bucket refers to it."""
    references = [p.comm_buffer_ref for p in parameters if hasattr(p, "comm_buffer_ref")]
    return [bucket for reference in references if (bucket := reference()) is not None]


def _own_ranges(bucket: Any) -> Iterator[tuple[Any, int, Any]]:
    """Each parameter, where this rank's range of it starts, and that padded range or None."""
    for view in bucket._sharding_param_grad_view.values():
        if not private.has_memory(view._param_buffer):
            raise StateMismatchError(
                "clear_param_storage has freed the model's weights. Call reset_param_storage, and "
                "fill them again, before you save or load"
            )
        begin, end = view._param_begin, view._param_end
        values = private.run_of(view._param_buffer, begin, end) if begin < end else None
        yield view._param, begin - view._index, values


def _pipelines_buckets(pipeline: Any) -> list[Any]:
    """The buckets of `sharding_comm_overlap`, to which no parameter refers after the first step."""
    strategy = vars(fleet.fleet).get("_user_defined_strategy")
    if strategy is None or not strategy.hybrid_configs["pp_configs"].sharding_comm_overlap:
        return []
    if not _BUCKETS.get(pipeline):
        own = set(map(id, pipeline.parameters()))
        everything = private.live_instances(FusedCommBuffer)
        _BUCKETS[pipeline] = [bucket for bucket in everything if id(bucket.params[0]) in own]
    return _BUCKETS[pipeline]


def ungathered(parameters: Iterable[Any], pipeline: Any, name: str) -> Mapping[int, LocalShard]:
    """This rank's range of each parameter, by `id`, of which it has no more than that up to date.

    If the all-gather overlaps the forward pass, a step leaves most buckets for that to gather.
    `pipeline` is the `PipelineLayer` that has the parameters, or None.
    """
    found, buckets = {}, _buckets_of(parameters)
    if not buckets and pipeline is not None:
        buckets = _pipelines_buckets(pipeline)
    for bucket in buckets:
        if bucket.status == bucket.Status.SYNCING and bucket.sync_param_task is not None:
            bucket.sync_param_task.wait()
        if bucket.status != bucket.Status.SHARDED or not bucket.need_reduce_scale_sync():
            continue
        for parameter, start, values in _own_ranges(bucket):
            if values is None:
                dtype = tensors.NAMES[parameter.dtype]
                found[id(parameter)] = tensors.nothing(dtype, tuple(parameter.shape))
            else:
                layout = flat_layout(parameter, start, values.shape[0])
                found[id(parameter)] = tensors.local_of(values, name)._replace(layout=layout)
    return found
