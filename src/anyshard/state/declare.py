"""How hand-written parallelism spreads a module's parameters and children."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from anyshard.errors import StateMismatchError, printable
from anyshard.layout import Layout, Shape, Span
from anyshard.state.frontend import Framework
from anyshard.state.registry import classify

# Kept on the module as named tuples, so that they survive wrapping, `deepcopy` and `to_empty`.
_LAYOUTS = "_anyshard_layouts"
_NUMBERS = "_anyshard_numbers"


@dataclass(frozen=True)
class Split:
    """The ranks' local tensors, even or not, join along `dim` in the order of `group`'s ranks.

    `parts` are the global sizes of fused parts (Q, K, V), each of which is cut on its own. A part
    that is cut unevenly may be given as the size of each rank's slice.
    `replicas` is how many neighbouring ranks hold each slice: one number, or one for each part.
    `size` is the true global size, where the joined tensors end in padding.
    """

    dim: int
    _: KW_ONLY
    group: Any = None
    parts: Sequence[int | Sequence[int]] | None = None
    replicas: int | Sequence[int] = 1
    size: int | None = None


@dataclass(frozen=True)
class Numbered:
    """The global numbers of the children in a list of modules, such as a rank's experts."""

    numbers: Sequence[int]


class _Terms(NamedTuple):
    """What the ranks of a split must agree on."""

    dim: int
    parts: list[int | list[int]] | None
    replicas: int | list[int]
    size: int | None

    def __repr__(self) -> str:
        return f"Split({self.dim}, parts={self.parts}, replicas={self.replicas}, size={self.size})"


def declare(module: Any, /, **layouts: Split | Sequence[Split] | Numbered) -> None:
    """Say how a module's parameters, buffers or lists of children are spread over the ranks.

    Call it before wrapping the module. With a `Split`, every rank of its group must make the call,
    since they compare their local shapes. Several splits of one tensor go in the order of cutting.
    """
    front_end, sort = classify(type(module))
    if front_end is None or sort != "module":
        raise TypeError(f"declare takes a module, not {type(module).__name__}")
    for path, layout in layouts.items():
        owner, (*parents, attribute) = module, path.split(".")
        for parent in parents:
            owner = getattr(owner, parent, None)
        target: Any = getattr(owner, attribute, None)
        where = printable(f"{type(module).__name__}.{path}")
        found = classify(type(target))[1]
        splits = layout if isinstance(layout, Sequence) else [layout]
        if isinstance(layout, Numbered) and found == "module":
            vars(target)[_NUMBERS] = _numbers(layout, target, where)
        elif found == "tensor" and splits and all(isinstance(split, Split) for split in splits):
            joined = Layout.whole(tuple(target.shape))
            for split in reversed(cast("Sequence[Split]", splits)):
                try:
                    joined = _join(front_end, split, joined.shape).then(joined)
                except ValueError as error:
                    raise ValueError(f"cannot split {where}: {error}") from None
            vars(owner).setdefault(_LAYOUTS, {})[attribute] = joined
        else:
            raise TypeError(
                f"{where} must be a tensor with a Split, or a list of modules with Numbered"
            )


def declared_layouts(module: Any) -> Mapping[str, Layout]:
    layouts: Mapping[str, Layout] = vars(module).get(_LAYOUTS, {})
    return layouts


def child_names(module: Any, names: Sequence[str], where: str) -> Sequence[str]:
    """The global names of a module's children."""
    numbers = vars(module).get(_NUMBERS)
    if numbers is not None and len(numbers) != len(names):
        raise StateMismatchError(
            f"{printable(where)} has {len(names)} children but {len(numbers)} declared numbers; "
            "declare it again"
        )
    return names if numbers is None else [str(number) for number in numbers]


def compose(declared: Layout | None, inner: Layout, name: str) -> Layout:
    """The global layout of a tensor that FSDP, ZeRO or a mesh shards on top of a declaration."""
    if declared is None:
        return inner
    if declared.local_shape != inner.shape:
        raise StateMismatchError(
            f"{printable(name)} was declared with the local shape {declared.local_shape} and now "
            f"has {inner.shape}. Call declare after its last resize and before wrapping"
        )
    return declared.then(inner)


def _numbers(layout: Numbered, target: Any, where: str) -> tuple[int, ...]:
    numbers = tuple(map(operator.index, layout.numbers))
    count = len(list(target.children()))
    if len(numbers) != count:
        raise ValueError(f"{where} has {count} child modules, but {len(numbers)} numbers")
    if len(set(numbers)) != count or min(numbers, default=0) < 0:
        raise ValueError(f"{where} needs distinct numbers of 0 or more, not {list(numbers)}")
    return numbers


def _join(front_end: Framework, split: Split, local: Shape) -> Layout:
    """Collective over the split's group, whose ranks all see the same facts and so fail alike."""
    terms = _Terms(
        operator.index(split.dim),
        None if split.parts is None else [_ints(part) for part in split.parts],
        _ints(split.replicas),
        None if split.size is None else operator.index(split.size),
    )
    rank, everyone = front_end.all_gather((local, terms), split.group)
    if rank < 0:
        raise ValueError("this rank is not a member of `group`")
    for other, (_, theirs) in enumerate(everyone):
        if theirs != everyone[0][1]:
            raise ValueError(f"the group's ranks 0 and {other} say {everyone[0][1]} and {theirs}")
    return _layout(terms, rank, [shape for shape, _ in everyone])


def _ints(value: Any) -> int | list[int]:
    return [*map(operator.index, value)] if isinstance(value, Iterable) else operator.index(value)


def _layout(split: _Terms, rank: int, shapes: list[Shape]) -> Layout:
    local = shapes[rank]
    if not all(-len(shape) <= split.dim < len(shape) for shape in shapes):
        raise ValueError(f"a tensor of {min(shapes, key=len)} has no dimension {split.dim}")
    dim = split.dim % len(local)
    if len({(len(shape), shape[:dim], shape[dim + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"the ranks' shapes {shapes} differ outside dimension {dim}")
    if split.parts == [] or any(np.min(part, initial=0) < 0 for part in split.parts or ()):
        raise ValueError(f"`parts` must be one or more sizes, not {split.parts}")
    count = 1 if split.parts is None else len(split.parts)
    replicas = [split.replicas] * count if isinstance(split.replicas, int) else list(split.replicas)
    if len(replicas) != count or any(r < 1 or len(shapes) % r for r in replicas):
        raise ValueError(
            f"`replicas` must divide the {len(shapes)} ranks, for each of {count} parts"
        )
    sizes = [shape[dim] for shape in shapes]
    spans, start, at = [], 0, 0
    for slices, copies in zip(_slices(split.parts, replicas, sizes), replicas, strict=True):
        mine = rank // copies
        spans.append(Span(start + sum(slices[:mine]), slices[mine], at))
        start, at = start + sum(slices), at + slices[mine]
    if split.size is not None and (count > 1 or not 0 <= split.size <= start):
        raise ValueError(f"`size` must be at most the joined size {start}, of a single part")
    shape = (*local[:dim], start if split.size is None else split.size, *local[dim + 1 :])
    grid = [spans if d == dim else [Span(0, n, 0)] for d, n in enumerate(local)]
    return Layout.grid(shape, local, grid)


def _slices(
    parts: Sequence[int | Sequence[int]] | None, replicas: list[int], sizes: list[int]
) -> list[list[int]]:
    """The sizes of each part's slices: the one usual way of cutting that gives the local sizes."""

    def chunked(total: int, n: int) -> list[int]:
        step = -(-total // n)
        return [max(0, min(step, total - i * step)) for i in range(n)]

    def spread(total: int, n: int) -> list[int]:
        return [total // n + (i < total % n) for i in range(n)]

    fitting = []
    for cut in (chunked, spread):
        slices = [
            cut(part, len(sizes) // r) if isinstance(part, int) else list(part)
            for part, r in zip(parts or [sizes[:: replicas[0]]], replicas, strict=True)
        ]
        pairs = list(zip(slices, replicas, strict=True))
        if all(len(s) * r == len(sizes) for s, r in pairs) and slices not in fitting:
            if [sum(s[i // r] for s, r in pairs) for i in range(len(sizes))] == sizes:
                fitting.append(slices)
    if len(fitting) != 1:
        raise ValueError(
            f"parts {parts} with replicas {replicas} do not explain the ranks' sizes {sizes}. "
            "Parts are global sizes; give one that is cut unevenly as a list of its slices"
        )
    return fitting[0]
