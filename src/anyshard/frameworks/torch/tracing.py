"""Runs code that rearranges tensors on stand-ins without data, to learn what goes where.

transformers converts between a model's files and its memory with such code. A stand-in follows the
operators that only move elements, and keeps the result as an `Assembly`. It refuses all others.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import Any

import torch

from anyshard.layout import Assembly, Shape


class UntraceableError(Exception):
    """An operator computes new values, so its result is no set of boxes of its inputs."""


class TracedTensor(torch.Tensor):
    """A tensor that has a shape and a dtype, and in place of data says where that would be from."""

    assembly: Assembly

    @staticmethod
    def __new__(cls: Any, assembly: Assembly, dtype: torch.dtype = torch.float32) -> "TracedTensor":
        # It claims to be contiguous, so that `reshape` and `contiguous` need no operators of ours.
        self: TracedTensor = cls._make_wrapper_subclass(
            cls, assembly.shape, dtype=dtype, device="cpu"
        )
        self.assembly = assembly
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, (first, *rest), kwargs = operator.overloadpacket.__name__, args, kwargs or {}
        inputs = first if name in ("cat", "stack") else [first]
        if name not in _OPERATORS or not all(isinstance(x, TracedTensor) for x in inputs):
            raise UntraceableError(f"it computes values with torch's {name}")
        if operator is torch.ops.aten.view.dtype:
            raise UntraceableError("it reinterprets bytes")
        assemblies = [x.assembly for x in inputs]
        result = _OPERATORS[name](assemblies if inputs is first else assemblies[0], *rest, **kwargs)
        dtype = kwargs.get("dtype") or inputs[0].dtype
        if isinstance(result, Assembly):
            return TracedTensor(result, dtype)
        return [TracedTensor(part, dtype) for part in result]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TracedTensor(shape={self.assembly.shape})"


def trace(
    function: Callable[[dict[str, Any]], Mapping[str, Any]], shapes: Mapping[str, Shape]
) -> dict[str, Assembly]:
    """What a function from named tensors to named tensors makes of tensors of these shapes.

    A change of dtype is not recorded. An input that is passed through, perhaps under another name,
    equals `Assembly.whole(name, shape)`.

    Raises:
        UntraceableError: The function does more than move elements.
    """
    with torch.no_grad():
        inputs = {name: TracedTensor(Assembly.whole(name, shape)) for name, shape in shapes.items()}
        outputs = function(inputs)
    if made_up := [
        name for name, tensor in outputs.items() if not isinstance(tensor, TracedTensor)
    ]:
        raise UntraceableError(f"it makes {made_up[0]} out of no stored tensor")
    return {name: tensor.assembly for name, tensor in outputs.items()}


def _dim(x: Assembly, dim: int, extra: int = 0) -> int:
    return range(len(x.shape) + extra)[dim]


def _view(x: Assembly, shape: Sequence[int]) -> Assembly:
    known = prod(n for n in shape if n != -1)
    return x.reshape(tuple(prod(x.shape) // known if n == -1 else n for n in shape))


def _permute(x: Assembly, dims: Sequence[int]) -> Assembly:
    return x.permute([_dim(x, dim) for dim in dims])


def _transpose(x: Assembly, first: int, second: int) -> Assembly:
    order = list(range(len(x.shape)))
    order[first], order[second] = order[second], order[first]
    return x.permute(order)


def _slice(
    x: Assembly, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Assembly:
    dim = _dim(x, dim)
    kept = range(x.shape[dim])[start:end:step]
    if step == 1 or not kept:
        return x.narrow(dim, kept.start, len(kept))
    return _take(x, dim, kept)


def _take(x: Assembly, dim: int, positions: Sequence[int]) -> Assembly:
    return Assembly.concat([x.narrow(dim, range(x.shape[dim])[at], 1) for at in positions], dim)


def _index(x: Assembly, indices: Sequence[Any]) -> Assembly:
    """Only `x[:, [0, 3]]` and the like: one dimension, indexed by a list of numbers."""
    *before, last = indices
    is_list = type(last) is torch.Tensor and last.dtype == torch.int64 and last.ndim == 1
    if not is_list or any(index is not None for index in before):
        raise UntraceableError("it indexes with tensors")
    return _take(x, len(before), last.tolist())


def _squeeze(x: Assembly, dims: int | Sequence[int] | None = None) -> Assembly:
    if dims is None:
        dims = range(len(x.shape))
    gone = {_dim(x, dim) for dim in ([dims] if isinstance(dims, int) else dims)}
    return x.reshape(tuple(n for dim, n in enumerate(x.shape) if n != 1 or dim not in gone))


def _unsqueeze(x: Assembly, dim: int) -> Assembly:
    dim = _dim(x, dim, extra=1)
    return x.reshape((*x.shape[:dim], 1, *x.shape[dim:]))


def _select(x: Assembly, dim: int, at: int) -> Assembly:
    return _squeeze(_take(x, _dim(x, dim), [at]), dim)


def _split_with_sizes(x: Assembly, sizes: Sequence[int], dim: int = 0) -> list[Assembly]:
    if sum(sizes) != x.shape[dim]:
        raise ValueError(f"a tensor of shape {x.shape} cannot be split into {list(sizes)}")
    ends = accumulate(sizes)
    return [x.narrow(_dim(x, dim), end - n, n) for end, n in zip(ends, sizes, strict=True)]


def _split(x: Assembly, size: int, dim: int = 0) -> list[Assembly]:
    return [_slice(x, dim, at, at + size) for at in range(0, x.shape[dim], size)]


def _cat(parts: Sequence[Assembly], dim: int = 0) -> Assembly:
    return Assembly.concat(parts, _dim(parts[0], dim))


_OPERATORS: dict[str, Callable[..., Assembly | list[Assembly]]] = {
    **dict.fromkeys(("alias", "clone", "detach", "_to_copy"), lambda x, **_: x),
    **dict.fromkeys(("view", "_unsafe_view"), _view),
    "new_zeros": lambda x, shape, **_: Assembly(tuple(shape), ()),
    "permute": _permute,
    "transpose": _transpose,
    "t": lambda x: _transpose(x, 0, -1),
    "slice": _slice,
    "select": _select,
    "index": _index,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "split": _split,
    "split_with_sizes": _split_with_sizes,
    "unbind": lambda x, dim=0: [_select(x, dim, at) for at in range(x.shape[dim])],
    "cat": _cat,
    "stack": lambda parts, dim=0: _cat([_unsqueeze(x, dim) for x in parts], dim),
}
