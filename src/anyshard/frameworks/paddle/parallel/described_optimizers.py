"""Unknown wrappers that say how an optimizer's state is cut, with a `sharded_state_dict`.

Given the model's `ShardedWeight`s, that method returns one for each tensor of state, under keys
such as `KEY.moment1_0`. Each is traced back to the memory of the optimizer inside, which tells
what tensor that steps for the parameter.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from paddle.distributed.flex_checkpoint.dcp.sharded_weight import make_replicated_sharded_weight

from anyshard.errors import StateMismatchError, printable
from anyshard.format.adam import POWERS
from anyshard.frameworks.paddle import private
from anyshard.frameworks.paddle.internals import OptimizerInternals
from anyshard.frameworks.paddle.parallel.described_layers import layout_of
from anyshard.frameworks.paddle.parallel.sharding import Sharding, Slot, flat_layout
from anyshard.state.frontend.modules import ModuleTensor


class _StateTensor(NamedTuple):
    """A moment, a master or the like, and the tensor that is stepped with it."""

    tensor: Any
    stepped: Any


def sharding(
    wrapper: Any, internals: OptimizerInternals, members: Sequence[ModuleTensor]
) -> Sharding:
    """The sharding that `wrapper` describes, of those of the members that it steps."""
    parameters = {id(member.tensor): member.tensor for member in members if member.is_parameter}
    keys = dict(zip(_keys(members), members, strict=True))
    # As whole tensors, so that the answer is relative to each parameter's own shard.
    weights = {key: make_replicated_sharded_weight(key, m.tensor) for key, m in keys.items()}
    slots: dict[int, Slot] = {}
    with internals.state_for_a_moment():
        state = list(_state_tensors(internals))
        by_address = {found.tensor.data_ptr(): found for found in state}
        for key, weight in wrapper.sharded_state_dict(weights).items():
            name, _, field = key.rpartition(".")
            if name in keys and field.removesuffix("_0") not in POWERS:
                found = by_address.get(weight.local_tensor.data_ptr()) or _around(weight, state)
                if found is None:
                    raise _refusal(wrapper, f"its {printable(key)} is a copy of its state")
                _add_slot(slots, wrapper, keys[name].tensor, weight, found)
        owners = _owners(slots, parameters)
        for tensor, stepped in state:
            # A slice that is all padding is not described, and holds only zeros.
            if id(stepped) not in owners and id(stepped) not in parameters and tensor.any():
                raise _refusal(wrapper, f"it does not describe {printable(stepped.name)}")
    groups: list[list[Any]] = []
    for group in internals.groups() or [{"params": internals.parameters()}]:
        groups.append([])
        for stepped in group["params"]:
            if id(stepped) in parameters and id(stepped) not in slots:
                slots[id(stepped)], owners[id(stepped)] = Slot(stepped), [stepped]
            groups[-1] += owners.get(id(stepped), [])
    if not slots:
        raise _refusal(wrapper, "it describes no state before its first step")
    return Sharding(type(wrapper).__name__, groups, slots)


def _keys(members: Sequence[ModuleTensor]) -> list[str]:
    """The members' paths, which the method may look at, unless two modules share some."""
    paths = [member.path for member in members]
    return paths if len(set(paths)) == len(paths) else [f"{i}.{p}" for i, p in enumerate(paths)]


def _state_tensors(internals: OptimizerInternals) -> Iterator[_StateTensor]:
    for stepped in filter(private.has_memory, internals.parameters()):
        state = internals.state(stepped) | {"master": internals.master(stepped)}
        for field, tensor in state.items():
            if tensor is not None and field not in POWERS:
                yield _StateTensor(tensor, stepped)


def _around(weight: Any, state: list[_StateTensor]) -> _StateTensor | None:
    """The state tensor that a described one is a view into."""
    return next((s for s in state if private.shares_memory(s.tensor, weight.local_tensor)), None)


def _add_slot(
    slots: dict[int, Slot], wrapper: Any, parameter: Any, weight: Any, found: _StateTensor
) -> None:
    tensor, stepped = found
    if tensor.shape != stepped.shape:
        if prod(tensor.shape) == 1:  # a counter
            return
        raise _refusal(wrapper, f"{printable(weight.key)} is not shaped like what it steps")
    at = (weight.local_tensor.data_ptr() - tensor.data_ptr()) // tensor.element_size()
    layout = layout_of(weight)
    if not weight.is_flattened and len(tensor.shape) == 1 and layout.is_whole:
        layout = flat_layout(parameter, 0, prod(parameter.shape))
    if layout.shape != tuple(parameter.shape):
        if prod(tensor.shape) == 1:
            return
        raise _refusal(wrapper, f"{printable(weight.key)} is not a part of its parameter")
    if stepped is parameter:
        slot = Slot(parameter)
    elif not private.shares_memory(stepped, parameter):
        raise _refusal(wrapper, f"for {printable(weight.key)} it steps a copy of the parameter")
    else:
        slot = Slot(stepped, layout, None if layout.local_shape == tuple(tensor.shape) else at)
    known = slots.setdefault(id(parameter), slot)
    if known.stepped is not stepped or known[1:] != slot[1:]:
        raise _refusal(wrapper, f"{printable(weight.key)} is cut unlike the rest of its state")


def _owners(slots: dict[int, Slot], parameters: dict[int, Any]) -> dict[int, list[Any]]:
    """The parameters that each stepped tensor stands for, by its `id`."""
    owners: dict[int, list[Any]] = {}
    for identity, slot in slots.items():
        owners.setdefault(id(slot.stepped), []).append(parameters[identity])
    return owners


def _refusal(wrapper: Any, reason: str) -> StateMismatchError:
    return StateMismatchError(
        f"the sharded_state_dict of {printable(type(wrapper).__name__)} cannot be used: {reason}. "
        "Use one of Paddle's own kinds of sharding, or leave the optimizer out of the state"
    )
