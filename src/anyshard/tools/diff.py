"""Compares two checkpoints by name, bit for bit, whatever layouts or tools wrote them."""

import reprlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from anyshard.engine.read.scan import QUIET, Copy, Progress, Scanner, record_kind
from anyshard.engine.read.source import Source
from anyshard.format import values
from anyshard.format.dtypes import DTYPES, VALUE, Array, as_bytes, convertible
from anyshard.format.names import GROUP, SCHEDULE, join

Kind = Literal[
    "only in A", "only in B", "shape", "dtype", "elements", "value", "ranks", "unreadable"
]

_STEP = 1 << 18  # elements widened at once
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 60


@dataclass
class Difference:
    name: str
    kind: Kind
    a: str | None = None  # each side's shape, dtype, value or ranks, for people
    b: str | None = None
    rank: int | None = None  # if it is in one rank's own copy
    count: int | None = None  # of the elements that differ
    size: int | None = None
    largest: float | None = None  # absolute; inf where only one side is finite


@dataclass
class Comparison:
    compared: int = 0  # names that both sides have
    differences: list[Difference] = field(default_factory=list)


def compare(a: Source, b: Source, progress: Progress = QUIET) -> Comparison:
    left, right = Scanner(a, progress), Scanner(b)
    ours, theirs = _names(left), _names(right)
    parents = [_parents(side) for side in (ours, theirs)]
    result = Comparison()
    found = result.differences
    work: list[tuple[str, Copy, Copy]] = []
    for name in sorted(ours.keys() | theirs.keys()):
        if name not in ours or name not in theirs:
            # What was saved as a module has no entry of its own, and as a dict of tensors has one.
            if not (name in parents[0] and name in parents[1]):
                found.append(Difference(name, "only in A" if name in ours else "only in B"))
            continue
        if name in left.refused or name in right.refused:
            found.append(Difference(name, "unreadable"))
            continue
        result.compared += 1
        mine, other = ours[name], theirs[name]
        if isinstance(mine, list) and isinstance(other, list):
            pairs = _pairs(mine, other)
            work += [(name, *pair) for pair in pairs]
            if not pairs:
                found.append(Difference(name, "ranks", _ranks(mine), _ranks(other)))
        elif mine != other:
            found.append(Difference(name, "value", _show(mine, name), _show(other, name)))
    distinct = {(x, y) for _, x, y in work}  # ties are read once
    progress.expect(sum(x.nbytes for x, y in distinct if _comparable(x, y)))
    done: dict[tuple[Copy, Copy], Difference | None] = {}
    for name, x, y in work:
        if (x, y) not in done:
            done[x, y] = _compare(left, x, right, y)
        if (difference := done[x, y]) is not None:
            rank = y.rank if x.rank is None else x.rank
            found.append(replace(difference, name=name, rank=rank))
    found.sort(key=lambda difference: difference.name)
    return result


def _parents(names: Iterable[str]) -> set[str]:
    return {name[:i] for name in names for i, c in enumerate(name) if c == "/"}


def _names(scanner: Scanner) -> dict[str, list[Copy] | frozenset[bytes]]:
    """The copies of each entry, and in place of the records, what they say of each parameter.

    Records are named by their sets of parameters, which depend on the layout.
    """
    entries: dict[str, list[Copy]] = {}
    facts: dict[str, set[bytes]] = defaultdict(set)
    for name in scanner.source.entries:
        if (found := record_kind(name)) is None:
            entries[name] = scanner.copies(name)
            continue
        prefix, kind = found
        for copy in scanner.copies(name):
            record = scanner.record(copy, kind)
            for key, value in (_settings if kind == GROUP else _schedule)(prefix, record):
                facts[key].add(value)
    return {**entries, **{key: frozenset(found) for key, found in facts.items()}}


def _settings(prefix: str, record: Mapping[str, Any]) -> Iterator[tuple[str, bytes]]:
    settings = {key: _canonical(value, prefix) for key, value in record["settings"].items()}
    for parameter in record["params"] or ["@empty"]:
        for key, value in settings.items():
            yield join(f"{prefix}/{parameter}/{GROUP}", key), value
    if record.get("algorithm"):
        yield f"{prefix}/@algorithm", _canonical(record["algorithm"], prefix)


def _schedule(prefix: str, record: Mapping[str, Any]) -> Iterator[tuple[str, bytes]]:
    """A list with an item for each group is taken to be about the groups."""
    groups = record["groups"]

    def walk(name: str, value: Any) -> Iterator[tuple[str, bytes]]:
        if type(value) is dict and value:
            for key, child in value.items():
                yield from walk(join(name, key), child)
        elif name.endswith("/_schedulers") and type(value) is list:
            for i, child in enumerate(value):
                yield from walk(join(name, i), child)
        elif type(value) is list and len(value) == len(groups) and any(groups):
            for group, item in zip(groups, value, strict=True):
                encoded, key = _canonical(item, name), name.removeprefix(prefix)
                for parameter in group or ["@empty"]:
                    yield f"{prefix}/{parameter}/{SCHEDULE}{key}", encoded
        else:
            yield name, _canonical(value, name)

    return walk(prefix, record["state"])


def _canonical(value: Any, name: str) -> bytes:
    """Equal for equal values. The order of a plain dict's keys is no part of its value."""

    def ordered(item: Any) -> Any:
        if type(item) is dict:
            return {key: ordered(item[key]) for key in sorted(item, key=repr)}
        return type(item)(map(ordered, item)) if type(item) in (list, tuple) else item

    return values.encode(ordered(value), name)


def _show(side: list[Copy] | frozenset[bytes], name: str) -> str:
    if isinstance(side, list):
        return _form(side[0])
    return " or ".join(_SHORT.repr(values.decode(data, name)) for data in sorted(side))


def _form(copy: Copy) -> str:
    return "a plain value" if copy.dtype == VALUE else f"{copy.dtype} {list(copy.shape)}"


def _ranks(copies: list[Copy]) -> str:
    return f"the own copies of ranks {_SHORT.repr([copy.rank for copy in copies])}"


def _pairs(ours: list[Copy], theirs: list[Copy]) -> list[tuple[Copy, Copy]]:
    """A copy that ranks share stands for each of them. Nothing, if the ranks are not the same."""
    if ours[0].rank is None or theirs[0].rank is None:
        return [(x, y) for x in ours for y in theirs]
    same = [x.rank for x in ours] == [y.rank for y in theirs]
    return list(zip(ours, theirs, strict=True)) if same else []


def _comparable(x: Copy, y: Copy) -> bool:
    castable = convertible(x.dtype, y.dtype) or convertible(y.dtype, x.dtype)
    return VALUE not in (x.dtype, y.dtype) and x.shape == y.shape and castable


def _compare(left: Scanner, x: Copy, right: Scanner, y: Copy) -> Difference | None:
    if x.dtype == y.dtype == VALUE:
        a, b = left.value(x), right.value(y)
        same = _canonical(a, x.name) == _canonical(b, y.name)
        return None if same else Difference("", "value", _SHORT.repr(a), _SHORT.repr(b))
    if not _comparable(x, y):
        shapes = x.shape != y.shape and VALUE not in (x.dtype, y.dtype)
        return Difference("", "shape" if shapes else "dtype", _form(x), _form(y))
    count = size = 0
    largest = 0.0
    for ours, theirs in zip(left.windows(x), right.windows(y), strict=True):
        size += len(ours)
        for at in range(0, len(ours), _STEP):
            n, gap = _gaps(ours[at : at + _STEP], x.dtype, theirs[at : at + _STEP], y.dtype)
            count, largest = count + n, max(largest, gap)
    if x.dtype == y.dtype and not count:
        return None
    kind: Kind = "elements" if x.dtype == y.dtype else "dtype"
    numeric = DTYPES[x.dtype].numpy.name == x.dtype
    return Difference("", kind, _form(x), _form(y), None, count, size, largest if numeric else None)


def _gaps(a: Array, a_dtype: str, b: Array, b_dtype: str) -> tuple[int, float]:
    """How many raw elements differ, in bits if the dtypes are the same, and by how much at most."""
    if a_dtype == b_dtype:
        if np.array_equal(as_bytes(a), as_bytes(b)):
            return 0, 0.0
        unequal = (as_bytes(a) != as_bytes(b)).reshape(len(a), -1).any(axis=1)
        a, b = a[unequal], b[unequal]
    a, b = a.view(DTYPES[a_dtype].numpy), b.view(DTYPES[b_dtype].numpy)
    wide = np.complex128 if "complex" in a_dtype + b_dtype else np.float64
    with np.errstate(all="ignore"):
        if a_dtype == b_dtype and a.dtype.kind in "iu":  # float64 would round large ones together
            gaps = (np.maximum(a, b) - np.minimum(a, b)).view(DTYPES[a_dtype].raw)
            return len(a), float(gaps.max())
        a, b = a.astype(wide), b.astype(wide)
        alike = (a == b) | (np.isnan(a) & np.isnan(b))
        gaps = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)[~alike]
    return len(a if a_dtype == b_dtype else gaps), float(gaps.max(initial=0))
