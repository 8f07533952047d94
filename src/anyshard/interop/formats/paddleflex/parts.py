"""Sorts the tensors of a flex checkpoint into weights, masters and optimizer state.

`sharded_state_dict()` names state after the parameter's path: "fc.weight.moment1_0", and
"fc.weight.w_0" for its master. An optimizer's `state_dict()` uses the parameter's own name instead:
"linear_0.w_0_moment1_0", with the masters in a dict "master_weights".
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from anyshard.format.values import MAX_DEPTH
from anyshard.interop.files import MalformedError
from anyshard.interop.formats.paddleflex.index import FlexSave
from anyshard.interop.tensors import LazyTensor

MASTER_SUFFIX = ".w_0"
MASTERS = "master_weights"

_FIELD = r"(?P<field>(?:moment[12]?|moment2_max|beta[12]_pow_acc|velocity)_\d+)"
_BY_PATH = re.compile(rf"(?P<parameter>.+)\.{_FIELD}")
# A model's own "first_moment_0" is no match, since Paddle's names end in a number.
_BY_NAME = re.compile(rf"(?P<parameter>.+?_\d+)(?:_fp32_master_\d+)?_{_FIELD}")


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


def split_optimizer(
    part: dict[str, Any], save: FlexSave
) -> tuple[dict[str, Any], SavedOptimizer | None]:
    """The rest of a dict, and the optimizer whose state is in it.

    A rest that has none of its parameters shows that the keys only look like an optimizer's.
    """
    rest = dict(part)
    optimizer = _take_by_path(rest) or _take_by_name(rest, save)
    if optimizer is None or (rest and not optimizer.unnamed and not optimizer.states.keys() & rest):
        return part, None
    return rest, optimizer


def _take_by_path(part: dict[str, Any]) -> SavedOptimizer | None:
    optimizer = _take_states(part, _BY_PATH)
    if optimizer is not None:
        for key in [key for key in part if key.endswith(MASTER_SUFFIX)]:
            path = key.removesuffix(MASTER_SUFFIX)
            if isinstance(part[key], LazyTensor) and (path in optimizer.states or path in part):
                optimizer.masters[path] = part.pop(key)
    return optimizer


def _take_by_name(part: dict[str, Any], save: FlexSave) -> SavedOptimizer | None:
    optimizer = _take_states(part, _BY_NAME)
    if optimizer is None:
        return None
    masters = part.get(MASTERS)
    if isinstance(masters, dict) and all(isinstance(t, LazyTensor) for t in masters.values()):
        optimizer.masters = part.pop(MASTERS)
    return _with_paths(optimizer, save)


def _take_states(part: dict[str, Any], pattern: re.Pattern[str]) -> SavedOptimizer | None:
    optimizer = SavedOptimizer()
    for key in list(part):
        if isinstance(part[key], LazyTensor) and (found := pattern.fullmatch(key)):
            optimizer.states.setdefault(found["parameter"], {})[found["field"]] = part.pop(key)
    return optimizer if optimizer.states else None


def _with_paths(optimizer: SavedOptimizer, save: FlexSave) -> SavedOptimizer:
    """The pickles say what each saved weight's own name was. Safetensors files do not."""
    wanted = optimizer.states.keys() | optimizer.masters.keys()
    modules: dict[tuple[str, ...], dict[str, str]] = {}
    for key, name in save.own_names().items():
        if name in wanted and key in save.paths and MASTERS not in save.paths[key]:
            modules.setdefault(save.paths[key][:-1], {}).setdefault(name, save.paths[key][-1])
    paths: Mapping[str, str] = {}
    if modules:
        optimizer.module, paths = max(modules.items(), key=lambda item: len(item[1]))
    optimizer.unnamed = sorted(wanted - paths.keys())
    if not optimizer.unnamed:
        optimizer.states = {paths[name]: state for name, state in optimizer.states.items()}
        optimizer.masters = {paths[name]: master for name, master in optimizer.masters.items()}
    return optimizer
