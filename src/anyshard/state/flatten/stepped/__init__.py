"""Refuses an object that steps tensors which the checkpoint would not have.

A wrapper may keep master copies of the weights, and have an inner optimizer step those. Unless
they are saved, the first step after a load writes the old masters over the loaded weights.
"""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

from anyshard.engine.shards import LocalShard
from anyshard.errors import refuse
from anyshard.state.bytecode import names_in_method
from anyshard.state.categories import tensor_of
from anyshard.state.flatten.stepped import holders
from anyshard.state.flatten.stepped.copies import Weights, outside, shards, without_copy
from anyshard.state.flatten.stepped.holders import is_optimizer, parameters, tensors_in
from anyshard.state.flatten.stepped.reached import reached_by
from anyshard.state.flatten.stepped.restored import not_restored
from anyshard.state.optimizer_dicts import children, leaves, string_keys
from anyshard.state.tree import StateTree

_OF_OPTIMIZERS = ("param_groups", "zero_grad", "clear_grad", "backward")  # and of no scheduler

# For each object, the ids of the tensors that its state dict has been seen to have copies of.
_copied: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()


def check_object(tree: StateTree, name: str, target: object, state_dict: object) -> None:
    """For an object that no front end knows."""
    if not _acts_as_optimizer(target, state_dict):
        if tree.names:
            _check_other_object(tree, name, target, state_dict)
        return
    stepped = [*parameters(target), *_inner_parameters(target)]
    # With no weights in the state, those of the model may be meant for another checkpoint.
    if tree.names or tree.leaves or not _are_the_models(stepped, target):
        _check(tree, name, target, state_dict, stepped, _suspects(target))


def _check_other_object(tree: StateTree, name: str, target: object, state_dict: object) -> None:
    """For one that does not look like an optimizer, such as a trainer or a scheduler."""
    suspects = reached_by(target, "step")
    # A scheduler holds an optimizer too, but it does not save that one's state.
    nearby = _nearby_parameters(target)
    if nearby and (tensors_in(state_dict) or "param_groups" in string_keys(state_dict)):
        suspects += nearby
    if suspects:
        checked = _stepped_by_wrappers(tree, target)
        suspects = [[t for t in some if id(t) not in checked] for some in suspects]
        _check(tree, name, target, state_dict, stepped=[], suspects=suspects)


def _stepped_by_wrappers(tree: StateTree, target: object) -> set[int]:
    """The ids of the tensors that the state's optimizer wrappers answer for, and not `target`."""
    wrappers: list[object] = [one for _, one in tree.objects if _acts_as_optimizer(one, None)]
    optimized = _optimized(tree)
    for one in holders.held_by(target, through_any=True):
        if is_optimizer(one) and not optimized.isdisjoint(map(id, parameters(one))):
            wrappers.append(one)
    return {id(t) for one in wrappers for t in (*parameters(one), *_inner_parameters(one))}


def _optimized(tree: StateTree) -> set[Hashable]:
    """The identities of the parameters of the state's optimizers."""
    groups = (g for views in tree.optimizers.values() for view in views for g in view.groups())
    return {identity for group in groups for identity in group.parameters}


def check_optimizer(tree: StateTree, name: str, target: object, state_dict: object) -> None:
    """For an optimizer, whose own parameters are known to be in the state."""
    own = set(map(id, parameters(target)))
    stepped = [tensor for tensor in _inner_parameters(target) if id(tensor) not in own]
    suspects = [*_suspects(target), *_fields_left_out(target, state_dict)]
    _check(tree, name, target, state_dict, stepped, suspects)


def _fields_left_out(optimizer: object, state_dict: object) -> Iterable[list[Any]]:
    """The fields that are wider than their parameters, and that its state dict has no key for."""
    fields: dict[object, list[Any]] = {}
    for parameter, state in children(getattr(optimizer, "state", None)):
        for key, value in children(state):
            is_tensor = holders.category(value) == holders.category(parameter) == "tensor"
            if is_tensor and value.ndim and value.itemsize > parameter.itemsize:
                fields.setdefault(key, []).append(value)
    if not fields or holders.inner_optimizers(optimizer):  # a wrapper's own fields are saved anyway
        return []
    keys = string_keys(state_dict) | names_in_method(type(optimizer), "load_state_dict")
    return [tensors for key, tensors in fields.items() if isinstance(key, str) and key not in keys]


def check_modules(tree: StateTree) -> None:
    """For modules that have a `step`, and an optimizer for it."""
    for name, modules in tree.module_objects.items():
        for stage, module in enumerate(modules):
            if not holders.has_step(module):
                continue
            view = tree.modules[name][stage]
            # An engine's masters are known, and extra state may have them.
            if not (view.labels or view.objects):
                suspects = [list(parameters(one)) for one in holders.inner_optimizers(module)]
                _check(tree, name, module, None, stepped=[], suspects=suspects)


def _acts_as_optimizer(target: object, state_dict: object) -> bool:
    if not holders.has_step(target):
        return False
    has_interface = any(hasattr(target, name) for name in _OF_OPTIMIZERS)
    return has_interface or "param_groups" in string_keys(state_dict)


def _inner_parameters(target: object) -> Iterator[Any]:
    for optimizer in holders.inner_optimizers(target):
        found = list(parameters(optimizer))
        # Some drive a schedule with an optimizer of a dummy.
        if sum(prod(tensor.shape) for tensor in found) > 1 or getattr(optimizer, "state", None):
            yield from found


def _nearby_parameters(target: object) -> list[list[Any]]:
    """Those of each optimizer that it holds, if only through an object that does not step."""
    found = holders.held_by(target, through_any=True)
    return [list(parameters(one)) for one in found if is_optimizer(one)]


def _suspects(target: object) -> list[list[Any]]:
    """Sets of tensors that a hand-written step may update in place of the weights."""
    found = _nearby_parameters(target)
    for holder in (target, *holders.held_by(target)):
        found += map(tensors_in, holders.attributes(holder).values())
        found += reached_by(holder, "step")
    named = names_in_method(type(target), "step")
    by_name: dict[str, list[Any]] = {}
    for parameter in parameters(target):  # such as `parameter.main_param`
        for name, value in getattr(parameter, "__dict__", {}).items():
            # Other private ones are a sharding library's, which may have no memory.
            if name in named or not name.startswith("_"):
                by_name.setdefault(name, []).extend(tensors_in(value))
    return [*found, *by_name.values()]


def _is_parameter(value: object) -> bool:
    return any("Param" in kind.__name__ for kind in type(value).__mro__)


def _are_the_models(stepped: list[Any], target: object) -> bool:
    """Whether they are parameters, and the object holds no others that they could be copies of."""
    ids = set(map(id, stepped))
    held = (tensors_in(holders.attributes(one)) for one in (target, *holders.held_by(target)))
    others = (t for tensors in held for t in tensors if _is_parameter(t) and id(t) not in ids)
    return all(map(_is_parameter, stepped)) and next(others, None) is None


def _check(
    tree: StateTree,
    name: str,
    target: object,
    state_dict: object,
    stepped: list[Any],
    suspects: list[list[Any]],
) -> None:
    """A set of `suspects` counts as stepped if it is a copy of the weights."""
    known = {*tree.names, *tree.leaves, *_optimized(tree), *_seen_copied(target)}
    unknown = {id(t): t for some in (stepped, *suspects) for t in some if id(t) not in known}
    if unknown:  # only now, since the members may have to be made
        for member in tree.members.values():
            unknown.pop(id(member.tensor), None)
    if not unknown:
        return
    own = list(shards(leaf for _, leaf in leaves(state_dict)))
    apart = {id(s.owner): s for s in outside(shards(unknown.values()), [*own, *_saved(tree)])}
    wanted = {id(tensor) for tensor in stepped if id(tensor) in apart}
    sets = [[apart[id(t)] for t in some if id(t) in apart] for some in suspects]
    if sets := [some for some in sets if any(id(shard.owner) not in wanted for shard in some)]:
        weights = Weights(member.local for member in tree.members.values() if member.trainable)
        wanted.update(id(s.owner) for some in sets if weights.are_copied_by(some) for s in some)
    lost = without_copy([shard for key, shard in apart.items() if key in wanted], own)
    with suppress(TypeError):  # it cannot be hashed or referred to weakly
        _copied.setdefault(target, set()).update(wanted - {id(shard.owner) for shard in lost})
    if lost := not_restored(tree, target, lost, state_dict):
        raise refuse(
            name,
            f"{type(target).__name__} steps {len(lost)} tensors that are neither in the state nor "
            f"in its state_dict, the first of shape {lost[0].layout.shape}. If they are master "
            "copies, its next step would undo a load: have its state_dict and load_state_dict "
            "include them. If they are a module's parameters, put that module in the state",
        )


def _saved(tree: StateTree) -> Iterator[LocalShard]:
    yield from shards(tensor_of(leaf.value) for leaf in tree.leaves.values())
    for member in tree.members.values():
        yield from [member.local] if member.master is None else [member.local, member.master]


def _seen_copied(target: object) -> set[int]:
    try:
        return _copied.get(target, set())
    except TypeError:
        return set()
