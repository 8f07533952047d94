"""Attaches an `OffloadManager` through torch's hooks, so that the optimizer stays the user's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from anyshard.frameworks.torch.offload import memory
from anyshard.frameworks.torch.offload.manager import HALF, OffloadManager, parameters
from anyshard.frameworks.torch.offload.step import step
from anyshard.frameworks.torch.optimizers import SCALARS

MASTERS = "master_weights"  # in a state dict; an optimizer without masters ignores it


class _StepProxy:
    """Takes the optimizer's place as `self` in its step.

    However the step was reached (a scheduler keeps its own reference to it), it runs all hooks and
    the closure once, and then asks for the groups. That is when the streamed step happens, and no
    groups are left for it.
    """

    def __init__(self, optimizer: Any, manager: OffloadManager) -> None:
        self._real, self._manager, self._stepped = optimizer, manager, False

    def __getattr__(self, name: str) -> Any:
        if name == "param_groups":  # not a property, which would hide an AttributeError within
            return self._groups()
        return getattr(self._real, name)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _groups(self) -> Any:
        if self._stepped:
            return self._real.param_groups
        self._stepped = True
        step(self._real, self._manager)
        return []


class _OpaqueTensor:
    """Hides a tensor from `load_state_dict`, which would move and cast it like its parameter."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class OffloadHooks:
    """The hooks on one offloaded optimizer.

    They replace its step with ours, add the masters to its `state_dict`, and make `load_state_dict`
    put state in the backend without passing through the device.
    """

    def __init__(self, optimizer: Any, manager: OffloadManager) -> None:
        self.manager = manager
        self._loaded_masters: dict[int, Tensor] = {}  # by the parameter's position
        self._with_masters = True
        self._handles = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_state_dict_post_hook(self._add_masters, prepend=True),
            optimizer.register_load_state_dict_pre_hook(self._before_load),
            optimizer.register_load_state_dict_post_hook(self._after_load, prepend=True),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    @contextmanager
    def without_masters(self) -> Iterator[None]:
        """Keep the masters out of state dicts. A checkpoint has them under names of their own."""
        self._with_masters = False
        try:
            yield
        finally:
            self._with_masters = True

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return (_StepProxy(optimizer, self.manager), *args[1:]), kwargs

    def _add_masters(self, optimizer: Any, saved: dict[str, Any]) -> None:
        self.manager.check_intact()
        if self.manager.masters and self._with_masters:
            saved[MASTERS] = {
                index: self.manager.current_master(parameter)
                for index, parameter in enumerate(parameters(optimizer))
                if parameter in self.manager.masters
            }

    def _before_load(self, optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
        self.manager.saves.wait()
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        masters = saved.get(MASTERS, {}) if self.manager.wants_masters else {}
        self._loaded_masters = {at: masters[i] for at, i in enumerate(indices) if i in masters}
        known = set(indices)
        state = {i: _hide(fields) if i in known else fields for i, fields in saved["state"].items()}
        return {**saved, "state": state}

    def _after_load(self, optimizer: Any) -> None:
        manager = self.manager
        loaded, self._loaded_masters = self._loaded_masters, {}
        half = ((at, p) for at, p in enumerate(parameters(optimizer)) if p.dtype in HALF)
        masters = {p: _place(p, loaded[at].detach().float()) for at, p in half if at in loaded}
        if self._with_masters:
            manager.replace_masters(masters)
        for parameter in parameters(optimizer):
            state = optimizer.state.get(parameter, {})
            dtype = manager.state_dtype(parameter, parameter.dtype)
            for field, value in state.items():
                if isinstance(value, _OpaqueTensor):
                    tensor = value.tensor.detach()
                    if manager.state_dtype(parameter, tensor.dtype) != dtype:
                        tensor = tensor.to(dtype)  # else `migrate` widens it, a window at a time
                    state[field] = _place(parameter, tensor)
        manager.partly_updated = False
        manager.migrate(optimizer)


def _hide(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        field: _OpaqueTensor(value) if isinstance(value, Tensor) and field not in SCALARS else value
        for field, value in fields.items()
    }


def _place(parameter: Tensor, value: Tensor) -> Tensor:
    """What cannot be offloaded goes to the parameter's device. The rest is left to `migrate`."""
    return value if memory.is_offloadable(value) else value.to(parameter.device)
