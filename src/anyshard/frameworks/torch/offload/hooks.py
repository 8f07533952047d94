"""Attaches a keeper to its optimizer through torch's hooks, so that it stays the user's object."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from anyshard.frameworks.torch.offload import stored
from anyshard.frameworks.torch.offload.keeper import NARROW, Keeper, parameters
from anyshard.frameworks.torch.optimizers import SCALARS

MASTERS = "master_weights"  # in a state dict; an optimizer without masters ignores it


class _StandIn:
    """Takes the optimizer's place as `self` in its step.

    However the step was reached (a scheduler keeps its own reference to it), it runs all hooks and
    the closure once, and then asks for the groups. That is when the streamed step happens, and no
    groups are left for it.
    """

    def __init__(self, optimizer: Any, keeper: Keeper) -> None:
        self._real, self._keeper, self._stepped = optimizer, keeper, False

    def __getattr__(self, name: str) -> Any:
        if name == "param_groups":  # not a property, which would hide an AttributeError within
            return self._groups()
        return getattr(self._real, name)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _groups(self) -> Any:
        if self._stepped:
            return self._real.param_groups
        self._stepped = True
        self._keeper.step(self._real)
        return []


class _Sealed:
    """Carries a tensor past `load_state_dict`, which would put it on the device and narrow it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class Hooks:
    def __init__(self, optimizer: Any, keeper: Keeper) -> None:
        self.keeper = keeper
        self._incoming: dict[int, Tensor] = {}
        self._handles: Sequence[RemovableHandle] = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_state_dict_post_hook(self._add_masters, prepend=True),
            optimizer.register_load_state_dict_pre_hook(self._before_load),
            optimizer.register_load_state_dict_post_hook(self._after_load, prepend=True),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return (_StandIn(optimizer, self.keeper), *args[1:]), kwargs

    def _add_masters(self, optimizer: Any, saved: dict[str, Any]) -> None:
        keeper = self.keeper
        keeper.require_whole()
        if keeper.masters:
            saved[MASTERS] = {
                index: keeper.current_master(parameter)
                for index, parameter in enumerate(parameters(optimizer))
                if parameter in keeper.masters
            }

    def _before_load(self, optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
        self.keeper.readers.wait()
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        masters = saved.get(MASTERS, {}) if self.keeper.wants_masters else {}
        self._incoming = {at: masters[i] for at, i in enumerate(indices) if i in masters}
        known = set(indices)
        state = {i: _seal(fields) if i in known else fields for i, fields in saved["state"].items()}
        return {**saved, "state": state}

    def _after_load(self, optimizer: Any) -> None:
        keeper, (masters, self._incoming) = self.keeper, (self._incoming, {})
        keeper.replace_masters(
            {
                parameter: _beside(parameter, masters[at].detach().float())
                for at, parameter in enumerate(parameters(optimizer))
                if at in masters and parameter.dtype in NARROW
            }
        )
        for parameter in parameters(optimizer):
            state = optimizer.state.get(parameter, {})
            dtype = keeper.state_dtype(parameter, parameter.dtype)
            for field, value in state.items():
                if isinstance(value, _Sealed):
                    tensor = value.tensor.detach()
                    # `settle` widens the state of a master, in pieces.
                    keep = keeper.state_dtype(parameter, tensor.dtype) == dtype
                    state[field] = _beside(parameter, tensor if keep else tensor.to(dtype))
        keeper.torn = False
        keeper.settle(optimizer)


def _seal(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        field: _Sealed(value) if isinstance(value, Tensor) and field not in SCALARS else value
        for field, value in fields.items()
    }


def _beside(parameter: Tensor, value: Tensor) -> Tensor:
    """What is too small to be offloaded goes to the parameter's device."""
    return value if stored.is_bulk(value) else value.to(parameter.device)
