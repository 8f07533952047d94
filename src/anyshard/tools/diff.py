"""Compares two checkpoints by name, bit for bit, whatever layouts or tools wrote them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from anyshard.engine.read.removal import require_unchanged
from anyshard.engine.read.scan import QUIET, Copy, Progress, Scanner
from anyshard.engine.read.source import Source
from anyshard.errors import CheckpointError, RemovedError
from anyshard.format import values
from anyshard.format.dtypes import DTYPES, VALUE, Array, as_bytes, convertible
from anyshard.format.names import GROUP, SCHEDULE, join, lineage
from anyshard.format.records import GroupRecord, ScheduleRecord, record_kind
from anyshard.ranks.team import Team
from anyshard.run.newest import read_newest
from anyshard.storage import Location

Kind = Literal[
    "only in A", "only in B", "shape", "dtype", "elements", "value", "ranks", "unreadable"
]
# What one checkpoint has under a name: an entry's copies, or the encoded values of a setting.
_Content = list[Copy] | frozenset[bytes]

_STEP = 1 << 18  # elements widened at once
_SHORT = values.Brief(60)


@dataclass
class Difference:
    """One way in which the checkpoints A and B differ under one name."""

    name: str
    kind: Kind
    a: str | None = None  # each side's shape, dtype, value or ranks, for people
    b: str | None = None
    rank: int | None = None  # if it is in a per-rank copy
    count: int | None = None  # of the elements that differ
    size: int | None = None
    largest: float | None = None  # absolute; inf where only one side is finite

    @property
    def one_sided(self) -> bool:
        return self.kind in ("only in A", "only in B")


class Comparison(NamedTuple):
    """The paths of the two checkpoints, how many names both have, and how they differ."""

    a: str
    b: str
    compared: int
    differences: list[Difference]


def compare_paths(a: Location, b: Location, progress: Progress = QUIET) -> Comparison:
    """A root stands for its newest checkpoint."""

    def both(left: Source, right: Source) -> Comparison:
        result = Comparison(left.path, right.path, *compare(left, right, progress))
        require_unchanged(Team(), right)
        return result

    def with_left(left: Source) -> Comparison:
        try:
            result = read_newest(b, partial(both, left))
        except RemovedError as error:  # B's, which is no reason to start over on A
            raise CheckpointError(str(error)) from None
        require_unchanged(Team(), left)
        return result

    return read_newest(a, with_left)


def compare(a: Source, b: Source, progress: Progress = QUIET) -> tuple[int, list[Difference]]:
    """How many names both sides have, and the differences by name. Equal checkpoints have none."""
    left, right = Scanner(a, progress), Scanner(b)
    ours, theirs = _contents(left), _contents(right)
    parents = _parents(ours) & _parents(theirs)
    compared, found = 0, []
    names_of: dict[tuple[Copy, Copy], list[str]] = defaultdict(list)  # so ties are read once
    for name in sorted(ours.keys() | theirs.keys()):
        if name not in ours or name not in theirs:
            # A dict of tensors has an entry of its own; a module with the same tensors has none.
            if name not in parents:
                found.append(Difference(name, "only in A" if name in ours else "only in B"))
            continue
        if name in left.refused or name in right.refused:
            found.append(Difference(name, "unreadable"))
            continue
        compared += 1
        mine, other = ours[name], theirs[name]
        if isinstance(mine, list) and isinstance(other, list):
            pairs = _pairs(mine, other)
            for pair in pairs:
                names_of[pair].append(name)
            if not pairs:
                found.append(Difference(name, "ranks", _ranks(mine), _ranks(other)))
        elif mine != other:
            found.append(Difference(name, "value", _show(mine, name), _show(other, name)))
    progress.expect(sum(x.nbytes for x, y in names_of if _comparable(x, y)))
    for (x, y), names in names_of.items():
        if (difference := _compare_copies(left, x, right, y)) is not None:
            rank = y.rank if x.rank is None else x.rank
            found += [replace(difference, name=name, rank=rank) for name in names]
    return compared, sorted(found, key=lambda difference: difference.name)


def _parents(names: Iterable[str]) -> set[str]:
    return {above for name in names for above in lineage(name) if above != name}


def _contents(scanner: Scanner) -> dict[str, _Content]:
    """What is to be compared, by name.

    Records are named after their sets of parameters, which depend on the layout. So each is
    replaced by its settings, under a name for each parameter.
    """
    entries: dict[str, list[Copy]] = {}
    settings: dict[str, set[bytes]] = defaultdict(set)
    for name in scanner.source.entries:
        if (found := record_kind(name)) is None:
            entries[name] = scanner.copies(name)
            continue
        for copy in scanner.copies(name):
            if found.kind == GROUP:
                pairs = _group_settings(found.owner, scanner.read_record(copy, GroupRecord))
            else:
                pairs = _schedule_settings(found.owner, scanner.read_record(copy, ScheduleRecord))
            for key, value in pairs:
                settings[key].add(value)
    return {**entries, **{key: frozenset(encoded) for key, encoded in settings.items()}}


def _group_settings(prefix: str, record: GroupRecord) -> Iterator[tuple[str, bytes]]:
    settings = {key: _canonical(value, prefix) for key, value in record.settings.items()}
    for parameter in record.params or ["@empty"]:
        for key, value in settings.items():
            yield join(f"{prefix}/{parameter}/{GROUP}", key), value
    if record.algorithm:
        yield f"{prefix}/@algorithm", _canonical(record.algorithm, prefix)


def _schedule_settings(prefix: str, record: ScheduleRecord) -> Iterator[tuple[str, bytes]]:
    """A list as long as the optimizer's groups is taken to hold a setting for each group."""
    if record.number:  # a further scheduler of the same parameters
        prefix = f"{prefix}/@{record.number}"

    def walk(name: str, value: object) -> Iterator[tuple[str, bytes]]:
        if type(value) is dict and value:
            for key, child in value.items():
                yield from walk(join(name, key), child)
        elif name.endswith("/_schedulers") and type(value) is list:
            for i, child in enumerate(value):
                yield from walk(join(name, i), child)
        elif type(value) is list and len(value) == len(record.groups) and any(record.groups):
            for group, item in zip(record.groups, value, strict=True):
                encoded, key = _canonical(item, name), name.removeprefix(prefix)
                for parameter in group or ["@empty"]:
                    yield f"{prefix}/{parameter}/{SCHEDULE}{key}", encoded
        else:
            yield name, _canonical(value, name)

    return walk(prefix, record.state)


def _canonical(value: object, name: str) -> bytes:
    """An encoding that is equal for equal values, whatever the order of a plain dict's keys."""

    def ordered(item: object) -> object:
        if type(item) is dict:
            return {key: ordered(item[key]) for key in sorted(item, key=repr)}
        if type(item) is list or type(item) is tuple:
            return type(item)(map(ordered, item))
        return item

    return values.encode(ordered(value), name)


def _show(side: _Content, name: str) -> str:
    if isinstance(side, list):
        return _form(side[0])
    return " or ".join(_SHORT.repr(values.decode(data, name)) for data in sorted(side))


def _form(copy: Copy) -> str:
    return "a plain value" if copy.dtype == VALUE else f"{copy.dtype} {list(copy.shape)}"


def _ranks(copies: list[Copy]) -> str:
    return f"the own copies of ranks {_SHORT.repr([copy.rank for copy in copies])}"


def _pairs(ours: list[Copy], theirs: list[Copy]) -> list[tuple[Copy, Copy]]:
    """Which copies to compare. An only copy is compared with each per-rank copy of the other side.

    Empty if both sides have per-rank copies, but of different ranks.
    """
    if ours[0].rank is None or theirs[0].rank is None:
        return [(x, y) for x in ours for y in theirs]
    same = [x.rank for x in ours] == [y.rank for y in theirs]
    return list(zip(ours, theirs, strict=True)) if same else []


def _comparable(x: Copy, y: Copy) -> bool:
    castable = convertible(x.dtype, y.dtype) or convertible(y.dtype, x.dtype)
    return VALUE not in (x.dtype, y.dtype) and x.shape == y.shape and castable


def _compare_copies(left: Scanner, x: Copy, right: Scanner, y: Copy) -> Difference | None:
    """The caller fills in the name, since ties give one pair of copies several."""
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
    gap_size = largest if DTYPES[x.dtype].numpy.name == x.dtype else None  # else it is packed
    return Difference("", kind, _form(x), _form(y), count=count, size=size, largest=gap_size)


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
