"""Refuses an object that steps tensors which the checkpoint would not have.

A wrapper may keep master copies of the weights, and have an inner optimizer step those. Unless
they are saved, the first step after a load writes the old masters over the loaded weights.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from anyshard.engine.shards import LocalShard
from anyshard.errors import CheckpointError, refuse
from anyshard.format.dtypes import DTYPES, Array
from anyshard.layout import Box
from anyshard.state.categories import shard_of, tensor_of
from anyshard.state.optimizer_dicts import children, leaves
from anyshard.state.registry import classify
from anyshard.state.tree import StateTree
from anyshard.storage.pages import address

# Where optimizers keep their parameters: PyTorch's, and Paddle's.
_GROUPS = ("param_groups", "_param_groups", "_parameter_list")
_OF_OPTIMIZERS = ("param_groups", "zero_grad", "clear_grad", "backward")  # and of no scheduler
_DEPTH = 3  # attributes and containers between a wrapper and its optimizer
_RUN = 4  # consecutive elements by which a copy of a tensor is known

# For each object, the ids of the tensors that its state dict has been seen to have copies of.
_copied: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()


def check_object(tree: StateTree, name: str, target: object, state_dict: object) -> None:
    """For an object that no front end knows. Only one that acts as an optimizer is looked at."""
    if not any(callable(getattr(type(target), step, None)) for step in ("step", "minimize")):
        return
    keys = (key for path, _ in leaves(state_dict) for key in path if isinstance(key, str))
    if any(hasattr(target, attribute) for attribute in _OF_OPTIMIZERS) or "param_groups" in keys:
        holders = (target, *_inner_optimizers(target))
        stepped = [tensor for holder in holders for tensor in _parameters(holder)]
        stepped += _held_masters(tree, target, stepped)
        # With no weights in the state, those of the model may be meant for another checkpoint.
        if tree.members or tree.leaves or not _are_the_models(stepped, target):
            _check(tree, name, target, state_dict, stepped)


def check_inner_optimizers(tree: StateTree, name: str, target: object, state_dict: object) -> None:
    """For an optimizer, whose own parameters are known to be in the state."""
    own, parameters = set(map(id, _parameters(target))), []
    for inner in _inner_optimizers(target):
        parameters += [tensor for tensor in _parameters(inner) if id(tensor) not in own]
    parameters += _held_masters(tree, target, _parameters(target))
    # Some drive a schedule with an optimizer of a dummy, and save that optimizer.
    _check(tree, name, target, state_dict, [t for t in parameters if prod(t.shape) > 1])


def _category(value: object) -> str | None:
    return classify(type(value))[1]


def _held(value: Any, depth: int) -> Iterator[Any]:
    """What can be reached through attributes and containers, but not within a module."""
    if depth and _category(value) in (None, "optimizer") and not isinstance(value, type):
        found = [child for _, child in children(value)]
        if not found and hasattr(value, "step"):
            attributes = getattr(value, "__dict__", {})
            skipped = "state" if _category(value) == "optimizer" else None  # that is saved
            found = [child for name, child in attributes.items() if name != skipped]
        for child in found:
            yield child
            yield from _held(child, depth - 1)


def _inner_optimizers(target: object) -> list[Any]:
    found = (value for value in _held(target, _DEPTH) if _category(value) == "optimizer")
    return list({id(value): value for value in found if value is not target}.values())


def _parameters(optimizer: object) -> Iterator[Any]:
    for attribute in _GROUPS:
        for _, item in children(getattr(optimizer, attribute, None)):
            members = item.get("params", ()) if isinstance(item, dict) else [item]
            yield from (member for member in members if _category(member) == "tensor")


def _held_masters(tree: StateTree, target: object, known: Iterable[object]) -> list[Any]:
    """For a hand-written step: the wide tensors that it holds, and that round to a weight."""
    ids = {*tree.names, *map(id, known)}
    held = (value for value in _held(target, _DEPTH) if id(value) not in ids)
    wide = [shard for shard in _shards(held) if shard.dtype == "float32"]
    heads: dict[str, set[bytes]] = {"bfloat16": set(), "float16": set()}
    for member in tree.members.values() if wide else ():
        if member.local.dtype in heads and 0 not in member.local.layout.local_shape:
            head = _head(member.local)
            if len(set(head)) > 1:  # many a buffer starts with ones or zeros
                heads[member.local.dtype].add(head.tobytes())
    found = []
    for shard in wide:
        head = _head(shard).view(np.float32)
        with np.errstate(all="ignore"):
            if any(head.astype(DTYPES[d].numpy).tobytes() in seen for d, seen in heads.items()):
                found.append(shard.owner)
    return found


def _is_parameter(value: object) -> bool:
    return any("Param" in kind.__name__ for kind in type(value).__mro__)


def _are_the_models(stepped: list[Any], target: object) -> bool:
    """Whether they are parameters, and the object holds no others that they could be copies of."""
    ids = set(map(id, stepped))
    held = (value for value in _held(target, _DEPTH) if _category(value) == "tensor")
    others = (tensor for tensor in held if _is_parameter(tensor) and id(tensor) not in ids)
    return all(map(_is_parameter, stepped)) and next(others, None) is None


def _check(
    tree: StateTree, name: str, target: object, state_dict: object, stepped: list[Any]
) -> None:
    views = (view for views in tree.optimizers.values() for view in views)
    known = {*tree.names, *tree.leaves, *_seen_copied(target)}
    unknown = {id(tensor): tensor for tensor in stepped if id(tensor) not in known}
    if not unknown:
        return
    known = {id(member.tensor) for member in tree.members.values()}
    known.update(identity for view in views for g in view.groups() for identity in g.parameters)
    own = list(_shards(leaf for _, leaf in leaves(state_dict)))
    saved = [*own, *_shards(tensor_of(leaf.value) for leaf in tree.leaves.values())]
    for member in tree.members.values():
        saved += [member.local] if member.master is None else [member.local, member.master]
    memory = np.array([_extent(shard) for shard in saved], np.int64).reshape(-1, 2)
    apart = []
    for shard in _shards(tensor for key, tensor in unknown.items() if key not in known):
        start, stop = _extent(shard)
        if not ((memory[:, 0] < stop) & (start < memory[:, 1])).any():
            apart.append(shard)
    if lost := _without_copy(apart, own):
        raise refuse(
            name,
            f"{type(target).__name__} steps {len(lost)} tensors that are neither in the state nor "
            f"in its state_dict, the first of shape {lost[0].layout.shape}. If they are master "
            "copies, its next step would undo a load: have its state_dict and load_state_dict "
            "include them. If they are a module's parameters, put that module in the state",
        )
    with suppress(TypeError):  # it cannot be hashed or referred to weakly
        _copied.setdefault(target, set()).update(id(shard.owner) for shard in apart)


def _seen_copied(target: object) -> set[int]:
    try:
        return _copied.get(target, set())
    except TypeError:
        return set()


def _shards(values: Iterable[Any]) -> Iterator[LocalShard]:
    """The dense tensors among them that have elements on this rank."""
    for value in values:
        if _category(value) == "tensor":
            with suppress(CheckpointError):
                if prod((shard := shard_of(value, "")).layout.local_shape):
                    yield shard


def _extent(shard: LocalShard) -> tuple[int, int]:
    """The addresses that its memory lies between, if it is dense."""
    data = shard.data
    if not prod(shard.layout.local_shape):
        return 0, 0
    if isinstance(data, np.ndarray):
        start = address(data)
    else:
        start = int((data if hasattr(data, "data_ptr") else shard.owner).data_ptr())
    return start, start + prod(shard.layout.local_shape) * DTYPES[shard.dtype].size


def _windows(shard: LocalShard, limit: int = 1 << 20) -> Iterator[Array]:
    """Its raw elements in row-major order, at most `limit` at a time."""
    shard.device.begin()
    for window in Box.whole(shard.layout.local_shape).chunks(limit):
        into = np.empty(window.shape, DTYPES[shard.dtype].raw)
        shard.device.download(shard.data[window.slices() or ...], into)
        shard.device.wait()
        yield into.reshape(-1)


def _head(shard: LocalShard) -> Array:
    """Its first elements, however short its rows are."""
    return np.concatenate(list(islice(_windows(shard, _RUN), _RUN)))[:_RUN]


def _without_copy(wanted: list[LocalShard], saved: list[LocalShard]) -> list[LocalShard]:
    """Those whose values are not among the saved ones, however those are cut or joined.

    A copy is known by a few runs of elements. Runs of zeros tell nothing, and count as found.
    """
    runs: dict[str, dict[int, list[Array]]] = {}  # by dtype, and by position in `wanted`
    for i, shard in enumerate(wanted):
        first = next(_windows(shard))
        starts = {len(first) * third // 3 for third in range(3)}
        if found := [first[at : at + _RUN].copy() for at in starts if first[at]]:
            runs.setdefault(shard.dtype, {})[i] = found
    for shard in saved:
        for window in _windows(shard) if runs.get(shard.dtype) else ():
            pending = runs[shard.dtype]
            heads = [run[0] for found in pending.values() for run in found]
            seen = {
                window[at : at + length].tobytes()
                for at in np.flatnonzero(np.isin(window, heads))
                for length in range(1, _RUN + 1)
            }
            for i in [i for i, found in pending.items() if any(r.tobytes() in seen for r in found)]:
                del pending[i]
    return [wanted[i] for i in sorted(i for pending in runs.values() for i in pending)]
