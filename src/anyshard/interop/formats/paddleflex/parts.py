"""Sorts the tensors of a flex checkpoint into weights, masters and optimizer state.

`sharded_state_dict()` names state after the parameter's path: "fc.weight.moment1_0", and
"fc.weight.w_0" for its master. An optimizer's `state_dict()` uses the parameter's own name instead:
"linear_0.w_0_moment1_0", with the masters in a dict "master_weights".
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from anyshard.format.values import MAX_DEPTH
from anyshard.interop.files import MalformedError
from anyshard.interop.formats.paddleflex.index import FlexSave
from anyshard.interop.tensors import LazyTensor

MASTER_SUFFIX = ".w_0"

_FIELD = r"(?P<field>(?:moment[12]?|moment2_max|beta[12]_pow_acc|velocity)_\d+)"
_BY_PATH = re.compile(rf"(?P<parameter>.+)\.{_FIELD}")
_BY_NAME = re.compile(rf"(?P<parameter>.+?)(?:_fp32_master_\d+)?_{_FIELD}")
_MASTERS = "master_weights"


@dataclass
class SavedOptimizer:
    """An optimizer's tensors, by their parameters' paths.

    Attributes:
        module: The keys that lead to the parameters' dict, if the files say.
        unnamed: Paddle's own names of the parameters whose paths are not known.
    """

    states: dict[str, dict[str, LazyTensor]] = field(default_factory=dict)
    masters: dict[str, LazyTensor] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    module: tuple[str, ...] | None = None
    unnamed: list[str] = field(default_factory=list)


def nested(save: FlexSave) -> dict[str, Any]:
    """The state as it was given to `save_state_dict`."""
    tree: dict[str, Any] = {}
    for key, (*above, last) in save.paths.items():
        parent: Any = tree
        for segment in above:
            parent = parent.setdefault(segment, {}) if isinstance(parent, dict) else None
        if not isinstance(parent, dict) or last in parent or len(above) >= MAX_DEPTH:
            raise MalformedError(f"{key} has no place of its own in the state")
        parent[last] = save.tensors[key]
    return tree


def take_optimizer(
    part: dict[str, Any], save: FlexSave, kept: Collection[str] = ()
) -> SavedOptimizer | None:
    """Removes from a dict what is an optimizer's, but for the keys in `kept`."""
    keys = [k for k, value in part.items() if isinstance(value, LazyTensor) and k not in kept]
    if optimizer := _take_states(part, keys, _BY_PATH.fullmatch):
        for key in keys:
            path = key.removesuffix(MASTER_SUFFIX)
            if path != key and key in part and (path in optimizer.states or path in part):
                optimizer.masters[path] = part.pop(key)
        return optimizer
    # A model may have a buffer called "layer_moment_0", but Paddle's own names have a number too.
    if optimizer := _take_states(part, keys, _own_name):
        if isinstance(masters := part.get(_MASTERS), dict):
            optimizer.masters = {k: t for k, t in masters.items() if isinstance(t, LazyTensor)}
            del part[_MASTERS]
        return _with_paths(optimizer, save)
    return None


def _own_name(key: str) -> re.Match[str] | None:
    found = _BY_NAME.fullmatch(key)
    return found if found and any(map(str.isdigit, found["parameter"])) else None


def _take_states(
    part: dict[str, Any], keys: list[str], parse: Callable[[str], re.Match[str] | None]
) -> SavedOptimizer | None:
    optimizer = SavedOptimizer()
    for found in filter(None, map(parse, keys)):
        optimizer.states.setdefault(found["parameter"], {})[found["field"]] = part.pop(found[0])
    return optimizer if optimizer.states else None


def _with_paths(optimizer: SavedOptimizer, save: FlexSave) -> SavedOptimizer:
    """The pickles say what each saved weight's own name was. Safetensors files do not."""
    wanted = optimizer.states.keys() | optimizer.masters.keys()
    modules: dict[tuple[str, ...], dict[str, str]] = {}
    for key, name in save.own_names().items():
        if name in wanted and key in save.paths and _MASTERS not in save.paths[key]:
            modules.setdefault(save.paths[key][:-1], {}).setdefault(name, save.paths[key][-1])
    paths: Mapping[str, str] = {}
    if modules:
        optimizer.module, paths = max(modules.items(), key=lambda item: len(item[1]))
    optimizer.unnamed = sorted(wanted - paths.keys())
    if not optimizer.unnamed:
        optimizer.states = {paths[name]: state for name, state in optimizer.states.items()}
        optimizer.masters = {paths[name]: master for name, master in optimizer.masters.items()}
    return optimizer
