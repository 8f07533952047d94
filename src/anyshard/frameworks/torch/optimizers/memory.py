"""Gives loaded optimizer state the strides, the sharing and the dtypes that it was saved with."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anyshard.frameworks.torch import tensors
from anyshard.state.optimizer_dicts import SplitDict, leaves, replaced
from anyshard.state.optimizer_dicts.metadata import Placement, apply_placements


def placement(value: object) -> Placement | None:
    if not isinstance(value, Tensor) or value.layout is not torch.strided:
        return None
    return Placement(id(value), tuple(value.shape), value.stride())


def restore(parts: SplitDict, metadata: Mapping[Hashable, dict[str, Any]]) -> None:
    """Apply the metadata, in place."""
    apply_placements(parts, metadata, _in_order, partial(_shared, {}))


def _in_order(order: list[int], value: Any) -> Any:
    if type(value) is not Tensor or sorted(order) != list(range(value.dim())):
        return value
    return value.permute(order).contiguous().permute([order.index(d) for d in range(len(order))])


def _shared(known: dict[int, Tensor], number: int, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    # Two pipeline stages that are now one have each numbered their own.
    first = known.setdefault(number, value)
    return first if _equal(first, value) else value


def _equal(one: Tensor, other: Tensor) -> bool:
    """Compares local tensors, and so involves no other rank."""
    if (one.dtype, one.shape, one.layout) != (other.dtype, other.shape, torch.strided):
        return False
    one, other = tensors.local_tensor(one), tensors.local_tensor(other)
    if tensors.is_composite(one) or one.shape != other.shape:
        return False
    return torch.allclose(one, other.to(one.device), rtol=0, atol=0, equal_nan=True)


@contextmanager
def casts_undone(optimizer: Any, exact: Collection[int]) -> Iterator[None]:
    """Torch's loader casts state to its parameter's dtype, and garbles strings. Put them back.

    That is done for the tensors whose ids are in `exact`, before the user's post-hooks run. The
    dict `optimizer.state` also stays the one that others may hold.
    """
    given: dict[Tensor, Any] = {}
    state = vars(optimizer).get("state")

    def before(_: object, state_dict: dict[str, Any]) -> None:
        ids = (id_ for group in state_dict["param_groups"] for id_ in group["params"])
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        given.update(zip(parameters, map(state_dict["state"].get, ids), strict=False))

    def after(_: object) -> None:
        for parameter, fields in given.items():
            for path, value in leaves(fields):
                if isinstance(value, str) or id(value) in exact:
                    with suppress(LookupError, TypeError):  # `__setstate__` has rearranged it
                        _put_back(optimizer.state, parameter, path, value)
        if state is not None and state is not optimizer.state:
            state.clear()
            state.update(optimizer.state)
            optimizer.state = state

    with (
        optimizer.register_load_state_dict_pre_hook(before),
        optimizer.register_load_state_dict_post_hook(after, prepend=True),
    ):
        yield


def _put_back(state: Any, parameter: Tensor, path: tuple[Any, ...], value: Any) -> None:
    def choose(now: Any) -> Any:
        if isinstance(value, str):
            return value if str(now).startswith("<generator object") else now
        is_cast = isinstance(now, Tensor) and value.dtype != now.dtype == parameter.dtype
        if is_cast and path[-1:] != ("step",) and _equal(now, value.to(now.dtype)):
            return value.to(now.device)
        return now

    if parameter in state:
        replaced(state, (parameter, *path), choose)
