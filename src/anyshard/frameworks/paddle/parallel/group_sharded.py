"""Adapts `group_sharded_parallel`, whose private attributes only this module reads.

Stage 2, which the level "os" also is, keeps the weights whole and gives each parameter's state to
one rank. Stage 3 flattens and pads each large parameter, and leaves each rank one slice of it,
`fw_storage`. Its optimizer steps those slices, and the small parameters whole on every rank.
"""

from typing import Any
from weakref import WeakKeyDictionary

from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3

from anyshard.engine.shards import LocalShard
from anyshard.errors import refuse
from anyshard.frameworks.paddle import private, tensors
from anyshard.frameworks.paddle.internals import OptimizerInternals
from anyshard.frameworks.paddle.parallel.sharding import (
    Sharding,
    Slot,
    flat_layout,
    stand_in,
    whole_slots,
)
from anyshard.layout import Layout

STAGE_2, STAGE_3 = "group sharded stage 2", "group sharded stage 3"
_OFFLOAD = "group_sharded_parallel with offload=True"
_SLICE = "slice@"  # before a parameter's name, to name its slice

_SLICED: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()  # each wrapper's parameters


def stage_2(wrapper: Any, internals: OptimizerInternals) -> Sharding:
    """The sharding of a `GroupShardedOptimizerStage2`."""
    parameters, owners = wrapper.local_params, wrapper.param2rank
    own = [parameter for parameter in parameters if owners[parameter.name] == wrapper._rank]
    groups = [group["params"] for group in internals.groups() or ()] or [parameters]
    return Sharding(STAGE_2, groups, whole_slots(own), _OFFLOAD if wrapper.offload else None)


def stage_3(wrapper: Any, internals: OptimizerInternals) -> Sharding:
    """The sharding of the optimizer that a `GroupShardedStage3` was given."""
    everything = wrapper._layer.parameters()
    if given := internals.groups():  # a step puts the slices in the parameters' places
        originals = {_SLICE + parameter.name: parameter for parameter in everything}
        groups = [[originals.get(p.name, p) for p in group["params"]] for group in given]
    else:  # a step takes all that is trainable, whatever the optimizer was given
        listed = {id(parameter): parameter for parameter in wrapper._ori_parameter_list}
        groups = [list((listed | {id(p): p for p in everything if p.trainable}).values())]
    if wrapper._offload:
        return Sharding(STAGE_3, groups, {}, _OFFLOAD)
    slots = {id(p): _slot(wrapper, p) for group in groups for p in group}
    return Sharding(STAGE_3, groups, slots)


def stage_3_of(optimizer: Any) -> Any:
    """The wrapper of the layer, if that was given this very object, which it does not wrap."""
    return getattr(vars(optimizer).get("update_slice"), "__self__", None)


def _slot(wrapper: Any, parameter: Any) -> Slot:
    if not is_sliced(parameter):
        return Slot(parameter)
    values = parameter.fw_storage
    if values is None:  # it is gathered, and will be cut from this when it is released
        start, end = wrapper._param2buffer[parameter.name][wrapper._rank]
        values = private.run_of(wrapper._task_flow.full_param[parameter.name][0], start, end)
    return Slot(stand_in(parameter, values, _SLICE + parameter.name), _layout(wrapper, parameter))


def _layout(wrapper: Any, parameter: Any) -> Layout:
    start, end = wrapper._param2buffer[parameter.name][wrapper._rank]
    return flat_layout(parameter, start, end - start)


def is_sliced(tensor: Any) -> bool:
    return hasattr(tensor, "fw_storage")


def _wrapper_of(parameter: Any) -> Any:
    """The stage 3 wrapper that has sliced a parameter, which the parameter does not know."""
    for search in (False, True):
        if search:
            for wrapper in private.live_instances(GroupShardedStage3):
                layers = vars(wrapper).get("_trainable_params", {}).values()
                _SLICED[wrapper] = {id(p) for parameters in layers for p in parameters}
        for wrapper, sliced in _SLICED.items():
            if id(parameter) in sliced:
                return wrapper
    return None


def local_of(parameter: Any, name: str) -> LocalShard:
    """This rank's memory of a sliced parameter: its slice, or all of it while it is gathered."""
    wrapper = _wrapper_of(parameter)
    if wrapper is None:
        raise refuse(name, "it is sliced, but not by group_sharded_parallel; use that instead")
    if wrapper._offload:
        raise refuse(name, f"{_OFFLOAD} is not supported; use anyshard.offload instead")
    if parameter.fw_storage is None:
        return tensors.local_of(parameter.detach(), name)
    # Detached, since the next forward pass empties the tensor, perhaps while a save reads it.
    local = tensors.local_of(parameter.fw_storage.detach(), name)
    return local._replace(layout=_layout(wrapper, parameter))


def drop_copies(parameter: Any) -> None:
    """After a load into the slice: drop whole copies, which have the old values.

    One may have been fetched ahead for a layer that did not run, or by `get_all_parameters`.
    """
    if parameter.fw_storage is None:
        return
    _, task = _wrapper_of(parameter)._task_flow.full_param.pop(parameter.name, (None, None))
    if task is not None:
        task.wait()
    parameter._clear_data()
