"""What a checkpoint holds, by role, and the range of its numbers."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from anyshard.engine.read.index import EntryIndex
from anyshard.engine.read.removal import raise_if_removed, require_unchanged
from anyshard.engine.read.scan import Progress, Scanner
from anyshard.engine.read.source import Source
from anyshard.errors import CheckpointError
from anyshard.format.dtypes import DTYPES, VALUE
from anyshard.format.names import natural, top
from anyshard.format.records import record_kind
from anyshard.format.values import Brief
from anyshard.layout import Shape
from anyshard.ranks.team import Team
from anyshard.run.newest import read_newest
from anyshard.storage import Location

_ROLES = ("parameters", "buffers", "masters", "optimizer", "other")
_STEP = 1 << 18  # elements widened at once, so that they stay in the cache
_SHORT = Brief(40)


class EntryInfo(NamedTuple):
    """What the metadata says about one entry."""

    name: str
    role: str  # one of `_ROLES`
    dtype: str
    shape: Shape
    nbytes: int  # of all its copies, before any compression; 0 for a tie or a value
    tied_to: str | None
    copies: int | None  # how many ranks stored their own

    @property
    def inner_name(self) -> str:
        """The name without its top-level key."""
        return self.name.partition("/")[2]

    @property
    def is_value(self) -> bool:
        return self.dtype == VALUE

    @property
    def is_record(self) -> bool:
        return record_kind(self.name) is not None


@dataclass
class Stats:
    """How many elements are NaN or infinite, and the range of the rest.

    A complex element counts as its two parts. `min` and `max` are None if nothing is finite.
    """

    nan: int = 0
    inf: int = 0
    min: float | None = None
    max: float | None = None

    def add(self, other: "Stats") -> None:
        self.nan += other.nan
        self.inf += other.inf
        if other.min is not None and other.max is not None:
            self.min = other.min if self.min is None else min(self.min, other.min)
            self.max = other.max if self.max is None else max(self.max, other.max)


class Inspection:
    """A checkpoint's entries, and totals over them. Only the `read_` methods read data."""

    def __init__(self, source: Source) -> None:
        self.source, index = source, EntryIndex(source.entries)
        self.entries = [_describe(index, name) for name in source.entries]
        self.assets = sorted(source.manifest.fixed_names) if source.manifest else []
        self.bytes_by_role = {r: sum(e.nbytes for e in self.entries if e.role == r) for r in _ROLES}
        weights = (e for e in self.entries if e.role == "parameters" and not e.tied_to)
        self.parameters = sum(prod(entry.shape) for entry in weights)
        self.stats: dict[str, Stats] = {}  # by name, without ties
        self.previews: dict[str, str] = {}  # by name

    def by_key(self) -> list[tuple[str, list[EntryInfo]]]:
        """The entries under each top-level key, the largest key first."""
        keys: dict[str, list[EntryInfo]] = defaultdict(list)
        for entry in sorted(self.entries, key=lambda entry: natural(entry.name)):
            keys[top(entry.name)].append(entry)
        return sorted(keys.items(), key=lambda pair: -sum(entry.nbytes for entry in pair[1]))

    def read_previews(self) -> None:
        """Fill `previews` with the top-level plain values, each shortened to fit on a line."""
        scanner = Scanner(self.source)
        parents = {top(entry.name) for entry in self.entries if "/" in entry.name}
        for entry in self.entries:
            name = entry.name
            if entry.is_value and entry.copies is None and "/" not in name and name not in parents:
                try:
                    self.previews[name] = _SHORT.repr(scanner.value(scanner.copies(name)[0]))
                except CheckpointError:  # the outline of a damaged checkpoint is worth seeing
                    raise_if_removed(scanner.team, self.source.path, self.source.is_gone)
                    self.previews[name] = "value (unreadable)"

    def read_stats(self, progress: Progress) -> None:
        """Fill `stats` for floating-point tensors, over all ranks' copies, and for plain floats."""
        scanner = Scanner(self.source, progress)
        copies = [copy for copy in scanner.stored() if _is_float(copy.dtype) or copy.dtype == VALUE]
        progress.expect(sum(copy.nbytes for copy in copies if copy.dtype != VALUE))
        for copy in copies:
            arrays: Iterable[np.ndarray]
            if copy.dtype != VALUE:
                arrays = (raw.view(DTYPES[copy.dtype].numpy) for raw in scanner.windows(copy))
            elif isinstance(value := scanner.value(copy), float):
                arrays = [np.array([value])]
            else:
                continue
            stats = self.stats.setdefault(copy.name, Stats())
            for array in arrays:
                for at in range(0, len(array), _STEP):
                    stats.add(_measure(array[at : at + _STEP]))

    def total_stats(self, entries: Iterable[EntryInfo]) -> Stats:
        """The statistics of several entries together. Ties add nothing."""
        total = Stats()
        for entry in entries:
            total.add(self.stats.get(entry.name, Stats()))
        return total


def inspect_path(location: Location, previews: bool, stats: Progress | None) -> Inspection:
    """A root stands for its newest checkpoint. With `stats`, every tensor is read."""

    def read(source: Source) -> Inspection:
        found = Inspection(source)
        if previews:
            found.read_previews()
        if stats is not None:
            found.read_stats(stats)
        require_unchanged(Team(), source)
        return found

    return read_newest(location, read)


def _describe(index: EntryIndex, name: str) -> EntryInfo:
    """Per-rank copies all count as large as the lowest rank's."""
    entry, tied_to = index.entries[name], index.tied_to(name)
    if index.weight_of(name) is not None:
        role = "masters"
    elif index.optimizer_of(name) is not None:
        role = "optimizer"
    else:
        role = {"parameter": "parameters", "buffer": "buffers"}.get(entry.role, "other")
    copies = None if entry.ranks is None else len(entry.ranks)
    nbytes = 0
    if tied_to is None and entry.dtype != VALUE:
        nbytes = prod(entry.shape) * DTYPES[entry.dtype].size * (copies or 1)
    return EntryInfo(name, role, entry.dtype, entry.shape, nbytes, tied_to, copies)


def _is_float(dtype: str) -> bool:
    """Whether this is a floating-point or complex dtype that NumPy can compute with."""
    return ("float" in dtype or "complex" in dtype) and DTYPES[dtype].numpy.name == dtype


def _measure(array: np.ndarray) -> Stats:
    with np.errstate(all="ignore"):
        if array.dtype.kind == "c":
            array = array.view(array.real.dtype)
        elif array.itemsize < 4:
            array = array.astype(np.float32)
        low, high = float(array.min()), float(array.max())
    if np.isfinite([low, high]).all():
        return Stats(min=low, max=high)
    finite = array[np.isfinite(array)]
    stats = Stats(nan=int(np.isnan(array).sum()), inf=int(np.isinf(array).sum()))
    if len(finite):
        stats.min, stats.max = float(finite.min()), float(finite.max())
    return stats
