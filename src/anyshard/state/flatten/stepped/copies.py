"""Tells whether tensors are copies of others, by their addresses or by a few of their elements."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from math import prod
from typing import Any

import numpy as np

from anyshard.engine.shards import LocalShard
from anyshard.errors import CheckpointError
from anyshard.format.dtypes import DTYPES, Array
from anyshard.layout import Box
from anyshard.state.categories import shard_of
from anyshard.state.flatten.stepped.holders import category
from anyshard.storage.pages import address

_RUN = 4  # consecutive elements by which a copy of a tensor is known
_FLOATS = ("bfloat16", "float16", "float32")
_MASTERS = ("float32", "float64")


class Weights:
    """The first elements of each weight."""

    def __init__(self, weights: Iterable[LocalShard]) -> None:
        self._heads: dict[str, set[bytes]] = defaultdict(set)
        for weight in weights:
            if weight.dtype in _FLOATS and 0 not in weight.layout.local_shape:
                self._heads[weight.dtype].add(_head(weight).tobytes())

    def are_copied_by(self, tensors: Iterable[LocalShard]) -> bool:
        """Whether each fp32 or fp64 tensor starts like some weight, once it is rounded."""
        heads = (_head(one).view(one.dtype) for one in tensors if one.dtype in _MASTERS)
        # Many a buffer starts with ones or zeros.
        telling = [head for head in heads if len(set(head)) > 1]
        return bool(telling) and all(map(self._has, telling))

    def _has(self, head: Array) -> bool:
        with np.errstate(all="ignore"):
            rounded = {dtype: head.astype(DTYPES[dtype].numpy) for dtype in self._heads}
        return any(rounded[dtype].tobytes() in heads for dtype, heads in self._heads.items())


def outside(wanted: Iterable[LocalShard], saved: Iterable[LocalShard]) -> list[LocalShard]:
    """Those that have memory, and share none of it with a saved tensor."""
    starts, stops = np.array(list(map(_extent, saved)), np.int64).reshape(-1, 2).T
    extents = ((shard, *_extent(shard)) for shard in wanted)
    return [
        one
        for one, start, stop in extents
        if start and not ((starts < stop) & (start < stops)).any()
    ]


def shards(values: Iterable[Any]) -> Iterator[LocalShard]:
    """The dense tensors among them that have elements on this rank."""
    for value in values:
        if category(value) == "tensor":
            with suppress(CheckpointError):
                if prod((shard := shard_of(value, "")).layout.local_shape):
                    yield shard


def _extent(shard: LocalShard) -> tuple[int, int]:
    """The addresses that its memory lies between, if it is dense."""
    data = shard.data
    if not prod(shard.layout.local_shape):
        return 0, 0
    if isinstance(data, np.ndarray):
        start = address(data)
    else:
        start = int((data if hasattr(data, "data_ptr") else shard.owner).data_ptr())
    return start, start + prod(shard.layout.local_shape) * DTYPES[shard.dtype].size


def _windows(shard: LocalShard, limit: int = 1 << 20) -> Iterator[Array]:
    """Its raw elements in row-major order, at most `limit` at a time."""
    shard.device.begin()
    for window in Box.whole(shard.layout.local_shape).chunks(limit):
        into = np.empty(window.shape, DTYPES[shard.dtype].raw)
        shard.device.download(shard.data[window.slices() or ...], into)
        shard.device.wait()
        yield into.reshape(-1)


def _head(shard: LocalShard) -> Array:
    """Its first elements, however short its rows are."""
    return np.concatenate(list(islice(_windows(shard, _RUN), _RUN)))[:_RUN]


def without_copy(wanted: list[LocalShard], saved: list[LocalShard]) -> list[LocalShard]:
    """Those whose values are not among the saved ones, however those are cut or joined.

    A copy is known by a few runs of elements. Runs of zeros tell nothing, and count as found.
    """
    runs: dict[str, dict[int, list[Array]]] = {}  # by dtype, and by position in `wanted`
    for i, shard in enumerate(wanted):
        first = next(_windows(shard))
        starts = {len(first) * third // 3 for third in range(3)}
        if found := [first[at : at + _RUN].copy() for at in starts if first[at]]:
            runs.setdefault(shard.dtype, {})[i] = found
    for shard in saved:
        for window in _windows(shard) if runs.get(shard.dtype) else ():
            pending = runs[shard.dtype]
            heads = [run[0] for found in pending.values() for run in found]
            seen = {
                window[at : at + length].tobytes()
                for at in np.flatnonzero(np.isin(window, heads))
                for length in range(1, _RUN + 1)
            }
            for i in [i for i, found in pending.items() if any(r.tobytes() in seen for r in found)]:
                del pending[i]
    return [wanted[i] for i in sorted(i for pending in runs.values() for i in pending)]
