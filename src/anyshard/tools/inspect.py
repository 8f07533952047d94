"""What a checkpoint holds, by role, and the range of its numbers."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from anyshard.engine.read.scan import Scanner, is_float, record_kind
from anyshard.engine.read.source import Source
from anyshard.format.dtypes import DTYPES, VALUE
from anyshard.format.names import GROUP, MASTER, is_under
from anyshard.layout import Shape

ROLES = ("parameters", "buffers", "masters", "optimizer", "other")

_STEP = 1 << 18  # elements widened at once, so that they stay in the cache


class Item(NamedTuple):
    name: str
    role: str
    dtype: str
    shape: Shape
    nbytes: int  # of all its copies, before any compression; 0 for a tie or a plain value
    tied_to: str | None
    copies: int | None  # how many ranks stored their own


@dataclass
class Stats:
    """The extremes are those of the finite elements; for complex ones, of their two parts."""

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


def natural(name: str) -> list[tuple[int, str]]:
    """A sort key that puts layer 2 before layer 10."""
    return [(len(part) * part.isdecimal(), part) for part in re.split(r"(\d+)", name)]


def items_of(source: Source) -> list[Item]:
    """From the metadata alone. Ranks' own copies all count as large as the lowest rank's."""
    records = filter(None, map(record_kind, source.entries))
    optimizers = {prefix for prefix, kind in records if kind == GROUP}
    items = []
    for name, entry in source.entries.items():
        if name.startswith(f"{MASTER}/") and name.partition("/")[2] in source.entries:
            role = "masters"
        elif any(is_under(name, prefix) for prefix in optimizers):
            role = "optimizer"
        else:
            role = {"parameter": "parameters", "buffer": "buffers"}.get(entry.role, "other")
        copies = None if entry.ranks is None else len(entry.ranks)
        nbytes = prod(entry.shape) * DTYPES[entry.dtype].size * (copies or 1)
        nbytes *= entry.alias is None and entry.dtype != VALUE
        items.append(Item(name, role, entry.dtype, entry.shape, nbytes, entry.alias, copies))
    return items


def gather_stats(scanner: Scanner) -> dict[str, Stats]:
    """For each floating-point tensor, over all ranks' copies; and for plain floats."""
    copies = [copy for copy in scanner.stored() if is_float(copy.dtype) or copy.dtype == VALUE]
    scanner.progress.expect(sum(copy.nbytes for copy in copies if copy.dtype != VALUE))
    found: dict[str, Stats] = {}
    for copy in copies:
        arrays: Iterable[np.ndarray]
        if copy.dtype != VALUE:
            arrays = (raw.view(DTYPES[copy.dtype].numpy) for raw in scanner.windows(copy))
        elif isinstance(value := scanner.value(copy), float):
            arrays = [np.array([value])]
        else:
            continue
        stats = found.setdefault(copy.name, Stats())
        for array in arrays:
            for at in range(0, len(array), _STEP):
                stats.add(_stats_of(array[at : at + _STEP]))
    return found


def _stats_of(array: np.ndarray) -> Stats:
    with np.errstate(all="ignore"):
        if array.dtype.kind == "c":
            array = array.view(array.real.dtype)
        elif array.itemsize < 4:
            array = array.astype(np.float32)
        low, high = float(array.min()), float(array.max())
    if np.isfinite([low, high]).all():
        return Stats(0, 0, low, high)
    finite = array[np.isfinite(array)]
    stats = Stats(int(np.isnan(array).sum()), int(np.isinf(array).sum()))
    if len(finite):
        stats.min, stats.max = float(finite.min()), float(finite.max())
    return stats
