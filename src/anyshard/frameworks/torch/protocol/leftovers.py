"""Settles the keys that a model's saving code writes or drops, and its loading code ignores.

`load_state_dict` refuses such a model's own state dict. But a save that succeeds must load.
"""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from anyshard.frameworks.torch import tensors
from anyshard.frameworks.torch.protocol import detection
from anyshard.frameworks.torch.protocol.model import Model, OpenModel
from anyshard.frameworks.torch.protocol.saving import Item


class LeftoverKeys:
    """Takes keys off torch's lists of missing and unexpected ones.

    Attributes:
        tolerated: The missing keys that the saving code drops, and that stay as they are.
    """

    def __init__(self, model: Model, view: OpenModel, keys: Any, supplied: Collection[str]) -> None:
        self._model, self._view = model, view
        self._missing, self._unexpected = keys.missing_keys, keys.unexpected_keys
        self.tolerated: list[str] = []
        for listed in (self._missing, self._unexpected):
            listed[:] = [key for key in listed if view.ours(key) not in supplied]

    def settle(self, state: Mapping[str, Any], live: Callable[[], Mapping[str, Item]]) -> None:
        """`state` is what was loaded, and `live` runs the saving code."""
        self._call_inner_overrides(state)
        if not (self._missing or self._unexpected):
            return
        items = {item.key: item for item in live().values()}
        loaded, others = set(), []
        for key in [key for key in self._unexpected if key in items and key in state]:
            if (member := items[key].member) is None:
                others.append(key)
            elif _copy(self._view.tensors[member], state[key]):  # it was only renamed
                loaded.add(member.identity)
                self._unexpected.remove(key)
        differing = [key for key in others if not _equal(items[key].value, state[key])]
        if differing:
            for key in differing:
                _copy(items[key].value, state[key])
            # The copies went nowhere if those tensors were temporary.
            now = {item.key: item.value for item in live().values()}
            differing = [key for key in differing if not _equal(now.get(key), state[key])]
        taken = set(others).difference(differing)
        self._unexpected[:] = [key for key in self._unexpected if key not in taken]
        self._excuse_missing(items, loaded)

    def _call_inner_overrides(self, state: Mapping[str, Any]) -> None:
        """Torch calls a submodule's `state_dict`, but never its `load_state_dict`."""
        for path, module in self._view.modules.items():
            code, prefix = detection.code_of(module), f"{path}."
            if not (path and code and code.saves and "load_state_dict" in code.methods):
                continue
            if any(key.startswith(prefix) for key in (*self._missing, *self._unexpected)):
                own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
                module.load_state_dict(own)
                for listed in (self._missing, self._unexpected):
                    listed[:] = [key for key in listed if not key.startswith(prefix)]

    def _excuse_missing(self, items: Mapping[str, Item], loaded: set[Hashable]) -> None:
        by_path = {member.path: member for member in self._model.members}
        used = {source.identity for item in items.values() for source in item.sources}
        # A member that is tied to one with a key has been loaded with it, or else that is missing.
        wanted = set(self._missing) | set(self._unexpected)
        loaded |= {
            i.member.identity
            for key, i in items.items()
            if i.member and key not in wanted and self._view.ours(key) in by_path
        }
        for key in [key for key in self._missing if key not in items]:
            if (member := by_path.get(self._view.ours(key))) is None:
                continue
            if member.identity in loaded:
                self._missing.remove(key)
            elif member.identity not in used and not member.trainable:
                self._missing.remove(key)
                self.tolerated.append(member.path)


def _copy(target: Any, source: Any) -> bool:
    if not (isinstance(target, Tensor) and isinstance(source, Tensor)):
        return False
    if target.shape != source.shape:
        return False
    with torch.no_grad():
        target.copy_(source)
    return True


def _equal(live: Any, saved: Any) -> bool:
    if isinstance(live, Tensor) and isinstance(saved, Tensor):
        live, saved = tensors.local_tensor(live), tensors.local_tensor(saved)
        if (live.shape, live.dtype) != (saved.shape, saved.dtype):
            return False
        saved = saved.to(live.device)
        return bool(((live == saved) | ((live != live) & (saved != saved))).all())
    if isinstance(live, Mapping) and isinstance(saved, Mapping):
        return live.keys() == saved.keys() and all(_equal(live[key], saved[key]) for key in live)
    if isinstance(live, list | tuple) and isinstance(saved, list | tuple):
        return len(live) == len(saved) and all(map(_equal, live, saved))
    return type(live) is type(saved) and repr(live) == repr(saved)
