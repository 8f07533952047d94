"""Settles the keys that a model's saving code writes or drops, and its loading code ignores.

`load_state_dict` refuses such a model's own state dict. But a save that succeeds must load.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from anyshard.frameworks.torch import private, tensors
from anyshard.frameworks.torch.protocol import detection
from anyshard.frameworks.torch.protocol.model import Model, OpenModel
from anyshard.frameworks.torch.protocol.saving import Item, trace
from anyshard.frameworks.torch.protocol.transfer import Transfer


class Leftovers:
    """Takes keys off torch's lists of missing and unexpected ones.

    Attributes:
        tolerated: The missing keys that the saving code drops, and that stay as they are.
    """

    def __init__(
        self,
        model: Model,
        view: OpenModel,
        transfer: Transfer,
        keys: Any,
        supplied: Collection[str],
    ) -> None:
        self._model, self._view, self._transfer = model, view, transfer
        self._missing, self._unexpected = keys.missing_keys, keys.unexpected_keys
        self.tolerated: list[str] = []
        for listed in (self._missing, self._unexpected):
            listed[:] = [key for key in listed if view.ours(key) not in supplied]

    def settle(self, state: Mapping[str, Any]) -> None:
        self._call_inner_overrides(state)
        if not (self._missing or self._unexpected):
            return
        items = self._live()
        known = [key for key in self._unexpected if key in items and key in state]
        renamed = [key for key in known if self._load_member(items[key], state[key])]
        others = [key for key in known if items[key].member is None]
        differing = [key for key in others if not _equal(items[key].value, state[key])]
        if differing:
            for key in differing:
                _copy(items[key].value, state[key])
            again = self._live()  # the copies went nowhere if those tensors were temporary
            differing = [
                k for k in differing if k not in again or not _equal(again[k].value, state[k])
            ]
        taken = {*renamed, *others}.difference(differing)
        self._unexpected[:] = [key for key in self._unexpected if key not in taken]
        self._excuse_missing(items, {items[key].member.identity for key in renamed})  # type: ignore[union-attr]

    def _live(self) -> dict[str, Item]:
        return {item.key: item for item in trace(self._model, self._view)[0].values()}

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

    def _load_member(self, item: Item, saved: Any) -> bool:
        if item.member is None:
            return False
        return _copy(self._view.tensors[item.member], saved)

    def _excuse_missing(self, items: Mapping[str, Item], loaded: set[Any]) -> None:
        by_path = {member.path: member for member in self._model.members}
        used = {source.identity for item in items.values() for source in item.sources}
        with private.unobserved():
            done = (*self._transfer.deferred, *self._transfer.written)
        for key in [key for key in self._missing if key not in items]:
            if (member := by_path.get(self._view.ours(key))) is None:
                continue
            tied = any(i.member and i.member.identity == member.identity for i in items.values())
            if member.identity in loaded or (
                tied and any(m.identity == member.identity for m in done)
            ):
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
