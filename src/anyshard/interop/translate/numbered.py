"""Matches a checkpoint's numbered models and optimizers to live ones with keys of the user's own.

Nothing records which was which, and a state's order need not be the one that they were saved in.
So a part is matched only if its names and shapes leave no choice.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from anyshard.engine.read.source import StateOutline
from anyshard.errors import StateMismatchError, printable, some
from anyshard.format.names import unescape
from anyshard.interop.contents import is_optimizer
from anyshard.interop.tensors import LazyTensor
from anyshard.interop.translate.wrappers import plain_paths


def numbered_key(stem: str, number: int) -> str:
    return f"{stem}_{number}" if number else stem


def numbered_keys(tree: Mapping[str, Any], stem: str) -> list[str]:
    """The keys "model", "model_1" and so on, as far as the tree has them."""
    keys: list[str] = []
    while numbered_key(stem, len(keys)) in tree:
        keys.append(numbered_key(stem, len(keys)))
    return keys


def match(
    tree: Mapping[str, Any], stem: str, names: Sequence[str], live: StateOutline, where: str
) -> dict[str, str]:
    """The saved key for each of the live `names` that is not a saved key itself."""
    saved = numbered_keys(tree, stem)
    free = [key for key in saved if key not in live.keys]
    found: dict[str, str] = {}
    for name in names:
        if name in tree or "/" in name or not free:
            continue
        fitting = free
        if stem in _FITS:
            fitting = [key for key in free if _FITS[stem](tree[key], name, live)]
        if len(fitting) != 1 or fitting[0] in found.values():
            raise StateMismatchError(
                f"{printable(where)} has {some(saved)}, and names and shapes do not tell which of "
                f"them {printable(unescape(name))!r} is. Give it one of those keys: they are "
                "numbered in the order in which they were prepared. Nothing was loaded"
            )
        found[name] = fitting[0]
    return found


def _module_fits(saved: Any, name: str, live: StateOutline) -> bool:
    """Whether the live module has all the saved tensors. Of tied ones, a file may have one."""
    if not isinstance(saved, dict):
        return True  # it could be any
    below = {key.removeprefix(f"{name}/"): key for key in live.shapes if key.startswith(f"{name}/")}
    shapes = {unescape(path): live.shapes[key] for path, key in below.items()}
    paths = plain_paths(saved, shapes).items()
    tensors = {path: saved[key] for key, path in paths if isinstance(saved[key], LazyTensor)}
    return all(shapes.get(path) == tensor.shape for path, tensor in tensors.items())


def _optimizer_fits(saved: Any, name: str, live: StateOutline) -> bool:
    """False only if it cannot be that optimizer's: its state has shapes that no parameter has."""
    if not is_optimizer(saved):
        return True
    groups = live.groups[name]
    shapes = {live.shapes.get(parameter) for group in groups for parameter, _ in group}
    states = [fields for fields in saved.get("state", {}).values() if isinstance(fields, dict)]
    if len(states) > sum(map(len, groups)):
        return False
    if sum(len(group["params"]) for group in saved["param_groups"]) < sum(
        trainable for group in groups for _, trainable in group
    ):
        return False
    moments = (fields.get(key) for fields in states for key in _MOMENTS)
    return None in shapes or all(m.shape in shapes for m in moments if isinstance(m, LazyTensor))


_MOMENTS = ("exp_avg", "momentum_buffer", "square_avg")  # shaped like their parameter
_FITS = {"model": _module_fits, "optimizer": _optimizer_fits}
