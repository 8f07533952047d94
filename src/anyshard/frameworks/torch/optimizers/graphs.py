"""Keeps saves and loads right when an optimizer's step is replayed from a captured graph.

A replay runs no Python, so no hook can make it wait. It writes to the addresses that the state had
when it was captured, whatever lies there now.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Event
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from anyshard.errors import log
from anyshard.frameworks.torch import devices
from anyshard.frameworks.torch.optimizers import private
from anyshard.frameworks.torch.tensors import is_composite, is_opaque, local_tensor
from anyshard.offloading.backends import PendingSaves

_Field = tuple[Tensor, Hashable]  # a parameter, and a key of its state


def _is_capturable(optimizer: Any) -> bool:
    return any(group.get("capturable") for group in getattr(optimizer, "param_groups", ()))


def _may_have_been_captured(optimizer: Any) -> bool:
    """Before our hook could see it. An optimizer that refuses captures has `capturable=False`."""
    has_setting = all("capturable" in group for group in getattr(optimizer, "param_groups", ()))
    return not has_setting and devices.may_have_graphs()


@dataclass
class _StepGuard:
    """The saves that one optimizer's step waits for, and what its hook has seen of that step."""

    saves: PendingSaves = field(default_factory=PendingSaves)
    was_called: bool = False  # since the last save
    was_captured: bool = False  # ever, or possibly before the hook was added


_guards: WeakKeyDictionary[Any, _StepGuard] = WeakKeyDictionary()  # by optimizer


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_step(optimizer: Any, *_: object) -> None:
    if (guard := _guards.get(optimizer)) is not None:
        guard.saves.wait()
        guard.was_called = True
        guard.was_captured |= devices.is_capturing()


def hold_next_step(optimizer: Any, copied: Event) -> bool:
    """Make the optimizer's next step wait for the event. False if that step may be a replay."""
    is_called = is_in_graph = False
    for one in (optimizer, *private.inner_optimizers(optimizer)):  # a wrapper may skip its hooks
        if private.BEFORE_STEP in vars(one):
            if one not in _guards:
                _guards[one] = _StepGuard(was_captured=_may_have_been_captured(one))
                one.register_step_pre_hook(_before_step)
            guard = _guards[one]
            guard.saves.add(copied)
            is_called |= guard.was_called
            is_in_graph |= guard.was_captured or _is_capturable(one)
            guard.was_called = False
    return not devices.is_in_use() or (is_called and not is_in_graph)


@contextmanager
def addresses_kept(optimizer: Any) -> Iterator[None]:
    """Around a load: state on an accelerator ends up in the tensors that held it before.

    Most of it is read straight into those. This is for the rest, such as `step`.
    """
    # Another library's optimizer may refer to its new tensors from elsewhere.
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    if not devices.is_in_use() or not (is_torchs or _is_capturable(optimizer)):
        yield
        return
    optimizers = [optimizer, *private.inner_optimizers(optimizer)]
    before = [_on_device(one) for one in optimizers]
    yield
    for one, old in zip(optimizers, before, strict=True):
        if not _move_back(one, old) and _is_capturable(one):
            log.warning(
                "the load has replaced or removed tensors in the state of %s. If its step is in a "
                "captured graph, capture that again",
                type(one).__name__,
            )


def _on_device(optimizer: Any) -> dict[_Field, Tensor]:
    return {
        (parameter, key): value
        for parameter, fields in private.state_of(optimizer).items()
        if isinstance(fields, dict)
        for key, value in fields.items()
        if _is_dense(value) and not local_tensor(value).is_cpu
    }


def _is_dense(value: object) -> bool:
    if not isinstance(value, Tensor) or is_opaque(type(value)):
        return False
    return value.layout is torch.strided and not is_composite(value)


def _move_back(optimizer: Any, old: dict[_Field, Tensor]) -> bool:
    """Copy each new tensor into the old one, and put that in its place. False if one cannot be."""
    new, state, complete = _on_device(optimizer), private.state_of(optimizer), True
    replaced = [place for place in old if new.get(place) is not old[place]]
    if not replaced:
        return True
    parameters = [key for key in state if _is_dense(key)]
    users = Counter(map(_address, [*old.values(), *new.values(), *parameters]))
    for parameter, key in replaced:
        kept, loaded = old[parameter, key], new.get((parameter, key))
        if loaded is None or _form(kept) != _form(loaded):
            complete = False
        elif _address(kept) == _address(loaded):
            continue
        elif users[_address(kept)] == users[_address(loaded)] == 1:
            with torch.inference_mode():
                local_tensor(kept).copy_(local_tensor(loaded))
            state[parameter][key] = kept
        else:  # memory that fields share must stay shared as it was saved
            complete = False
    return complete


def _address(tensor: Tensor) -> int:
    return local_tensor(tensor).data_ptr()


def _form(tensor: Tensor) -> Sequence[object]:
    data, placements = local_tensor(tensor), getattr(tensor, "placements", None)
    return type(tensor), placements, data.device, data.dtype, data.shape, data.stride()
