"""Keeps saves and loads right when an optimizer's step is replayed from a captured graph.

A replay runs no Python, so no hook can make it wait. It writes to the addresses that the state had
when it was captured, whatever lies there now.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from anyshard.errors import log
from anyshard.frameworks.torch import devices
from anyshard.frameworks.torch.optimizers import private
from anyshard.frameworks.torch.tensors import is_composite, is_opaque, local_tensor

_Field = tuple[Tensor, Hashable]  # a parameter, and a key of its state


def _is_capturable(optimizer: Any) -> bool:
    return any(group.get("capturable") for group in getattr(optimizer, "param_groups", ()))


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
    replaced = [field for field in old if new.get(field) is not old[field]]
    if not replaced:
        return True
    parameters = [key for key in state if _is_dense(key)]
    users = Counter(map(_address, [*old.values(), *new.values(), *parameters]))
    for field in replaced:
        kept, loaded = old[field], new.get(field)
        if loaded is None or _form(kept) != _form(loaded):
            complete = False
        elif _address(kept) == _address(loaded):
            continue
        elif users[_address(kept)] == users[_address(loaded)] == 1:
            with torch.inference_mode():
                local_tensor(kept).copy_(local_tensor(loaded))
            state[field[0]][field[1]] = kept
        else:  # memory that fields share must stay shared as it was saved
            complete = False
    return complete


def _address(tensor: Tensor) -> int:
    return local_tensor(tensor).data_ptr()


def _form(tensor: Tensor) -> Sequence[object]:
    data, placements = local_tensor(tensor), getattr(tensor, "placements", None)
    return type(tensor), placements, data.device, data.dtype, data.shape, data.stride()
