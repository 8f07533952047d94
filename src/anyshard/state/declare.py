"""How hand-written parallelism spreads a module's parameters and children."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, cast

import numpy as np

from anyshard.errors import StateMismatchError, printable
from anyshard.layout import Layout, Shape, Span
from anyshard.state.frontend.framework import Framework
from anyshard.state.registry import classify

# Kept on the module as named tuples, so that they survive wrapping, `deepcopy` and `to_empty`.
_LAYOUTS = "_anyshard_layouts"
_NUMBERS = "_anyshard_numbers"
DECLARED = frozenset({_LAYOUTS, _NUMBERS})


@dataclass(frozen=True)
class Split:
    """For `declare`: the ranks' local tensors join along `dim`, in the order of the ranks.

    The local tensors may differ in size.

    Args:
        dim: The dimension that is cut.
        group: The process group or one-dimensional mesh that shares the tensor; by default all
            ranks.
        parts: The global sizes of fused parts, such as Q, K and V, each of which is cut on its own.
            An uneven part may be cut as `torch.chunk` or `torch.tensor_split` does. For any other
            cut, give that part as a list of the sizes of its shards.
        replicas: How many neighbouring ranks hold each shard: one number, or one for each part.
        size: The true global size, where the joined tensors end in padding. Padding is not saved,
            and a load sets it to zero.

    Example:
        >>> tp = None  # the tensor-parallel group
        >>> qkv = torch.nn.Linear(8, 16)  # this rank's rows of Q, then of K, then of V
        >>> fused = anyshard.Split(0, group=tp, parts=[8, 4, 4])
        >>> anyshard.declare(qkv, weight=fused, bias=fused)
    """

    dim: int
    _: KW_ONLY
    group: Any = None
    parts: Sequence[int | Sequence[int]] | None = None
    replicas: int | Sequence[int] = 1
    size: int | None = None


@dataclass(frozen=True)
class Numbered:
    """For `declare`: the global numbers of the children in a list of modules.

    The children are saved under these numbers, not under their places in this rank's list. Use it
    for a rank's experts, or for the layers of a pipeline stage.

    Args:
        numbers: A distinct number of 0 or more for each child, in the list's order.

    Example:
        >>> moe = torch.nn.Module()
        >>> moe.experts = torch.nn.ModuleList(torch.nn.Linear(8, 8, bias=False) for _ in range(2))
        >>> anyshard.declare(moe, experts=anyshard.Numbered([4, 5]))
        >>> sorted(anyshard.open(anyshard.save("experts", {"model": moe})))
        ['model/experts.4.weight', 'model/experts.5.weight']
    """

    numbers: Sequence[int]


def declare(module: Any, /, **layouts: Split | Sequence[Split] | Numbered) -> None:
    """Say how a module's parameters, buffers or lists of children are spread over the ranks.

    Collective over the group of each `Split`, since the ranks compare their local shapes. It is for
    parallelism that you wrote yourself; DTensor, FSDP and ZeRO need none. Call it once the tensors
    have their local shapes, and before FSDP or ZeRO wraps the module. Optimizer state that is
    shaped like its parameter follows the declaration. Declare a tied weight on each module that
    has it.

    Args:
        module: A PyTorch module or a Paddle layer.
        **layouts: By the attribute's name, which may be dotted: for a tensor a `Split`, or a list
            of them in the order of cutting; for a list of modules, a `Numbered`.

    Raises:
        TypeError: An attribute is missing, or is not what its declaration describes.
        ValueError: A declaration does not fit the ranks' shapes or the number of children, or the
            ranks' declarations differ.

    Example:
        >>> tp = None  # the tensor-parallel group
        >>> up, down = torch.nn.Linear(8, 16), torch.nn.Linear(16, 8)  # this rank's shards
        >>> rows, columns = anyshard.Split(0, group=tp), anyshard.Split(1, group=tp)
        >>> anyshard.declare(up, weight=rows, bias=rows)
        >>> anyshard.declare(down, weight=columns)
    """
    front_end, category = classify(type(module))
    if front_end is None or category != "module":
        raise TypeError(f"declare takes a module, not {type(module).__name__}")
    for path, layout in layouts.items():
        *parents, attribute = path.split(".")
        owner = module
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
    """The layouts that were declared for a module's own tensors, by attribute."""
    layouts: Mapping[str, Layout] = vars(module).get(_LAYOUTS, {})
    return layouts


def declarations(module: Any) -> object:
    """A copy of all that was declared for a module."""
    return dict(declared_layouts(module)), vars(module).get(_NUMBERS)


def child_names(module: Any, names: Sequence[str], where: str) -> Sequence[str]:
    """The global names of a module's children."""
    numbers = vars(module).get(_NUMBERS)
    if numbers is not None and len(numbers) != len(names):
        raise StateMismatchError(
            f"{printable(where)} has {len(names)} children but {len(numbers)} declared numbers; "
            "declare it again"
        )
    return names if numbers is None else [str(number) for number in numbers]


def compose(declared: Layout, inner: Layout, name: str) -> Layout:
    """The global layout of a tensor that FSDP, ZeRO or a mesh shards on top of a declaration."""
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
    """Collective over the split's group: this rank's layout in the joined tensor.

    All ranks check the same gathered facts, so they fail alike.
    """
    spec = Split(  # in plain numbers, and without the group, which cannot be sent
        operator.index(split.dim),
        parts=None if split.parts is None else [_ints(part) for part in split.parts],
        replicas=_ints(split.replicas),
        size=None if split.size is None else operator.index(split.size),
    )
    rank, everyone = front_end.all_gather((local, spec), split.group)
    if rank < 0:
        raise ValueError("this rank is not a member of `group`")
    for other, (_, theirs) in enumerate(everyone):
        if theirs != everyone[0][1]:
            first, second = _describe(everyone[0][1]), _describe(theirs)
            raise ValueError(f"the group's ranks 0 and {other} say {first} and {second}")
    return _layout(spec, rank, [shape for shape, _ in everyone])


def _describe(split: Split) -> str:
    return f"Split({split.dim}, parts={split.parts}, replicas={split.replicas}, size={split.size})"


def _ints(value: Any) -> int | list[int]:
    return [*map(operator.index, value)] if isinstance(value, Iterable) else operator.index(value)


def _layout(split: Split, rank: int, shapes: list[Shape]) -> Layout:
    """The layout of rank `rank`, given the local shapes of all the group's ranks."""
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
    for shards, copies in zip(_shard_sizes(split, replicas, sizes), replicas, strict=True):
        mine = rank // copies
        spans.append(Span(start + sum(shards[:mine]), shards[mine], at))
        start, at = start + sum(shards), at + shards[mine]
    if split.size is not None and (count > 1 or not 0 <= split.size <= start):
        raise ValueError(f"`size` must be at most the joined size {start}, of a single part")
    shape = (*local[:dim], start if split.size is None else split.size, *local[dim + 1 :])
    grid = [spans if d == dim else [Span(0, n, 0)] for d, n in enumerate(local)]
    return Layout.grid(shape, local, grid)


def _shard_sizes(split: Split, replicas: list[int], sizes: list[int]) -> list[list[int]]:
    """The sizes of each part's shards, given each rank's local size.

    A part is cut as `torch.chunk` or as `torch.tensor_split` does: whichever explains `sizes`.
    """

    def chunk(total: int, n: int) -> list[int]:
        step = -(-total // n)
        return [max(0, min(step, total - i * step)) for i in range(n)]

    def tensor_split(total: int, n: int) -> list[int]:
        return [total // n + (i < total % n) for i in range(n)]

    fitting = []
    for cut in (chunk, tensor_split):
        shards = [
            cut(part, len(sizes) // r) if isinstance(part, int) else list(part)
            for part, r in zip(split.parts or [sizes[:: replicas[0]]], replicas, strict=True)
        ]
        pairs = list(zip(shards, replicas, strict=True))
        if all(len(s) * r == len(sizes) for s, r in pairs) and shards not in fitting:
            if [sum(s[i // r] for s, r in pairs) for i in range(len(sizes))] == sizes:
                fitting.append(shards)
    if len(fitting) != 1:
        raise ValueError(
            f"parts {split.parts} with replicas {replicas} do not explain the ranks' sizes {sizes}."
            " Parts are global sizes; give one that is cut unevenly as a list of its slices"
        )
    return fitting[0]
