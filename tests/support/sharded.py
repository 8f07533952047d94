"""Random distributed states for the engine, each with a NumPy oracle.

A rank's part of a tensor is described twice. The engine gets a `Layout`. The oracle is an array of
the local shape with each element's flat index in the global tensor, or -1 for padding. It comes
from slicing an `arange`, and so shares no arithmetic with the engine.
"""

import random
import zlib
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from anyshard.engine.save import plan, schedule
from anyshard.engine.save.census import build_census, group_locally
from anyshard.engine.shards import EntrySpec, LocalShard, SaveRequest, WriteItem
from anyshard.format.dtypes import VALUE
from anyshard.layout import Box, Layout, Span
from support.seeded import SEED

RAW = {"uint8": np.uint8, "bfloat16": np.uint16, "float32": np.uint32, "int64": np.uint64}
FILE_BYTES, WINDOW_BYTES = 300, 64  # under `shrink_limits`


class Held(NamedTuple):
    """One rank's part of a tensor."""

    layout: Layout
    indices: np.ndarray


def numbered(shape):
    return np.arange(prod(shape)).reshape(shape)


def region(box):
    """The index of a box in its global tensor."""
    return (*(slice(a, a + n) for a, n in zip(box.offset, box.shape, strict=True)), ...)


def _ranges(rng, length, count):
    """`count` ranges that cover `length`, of which some may be empty."""
    return list(pairwise([0, *sorted(rng.randint(0, length) for _ in range(count - 1)), length]))


def _along(shape, dim, start, stop):
    offset = tuple(start if d == dim else 0 for d in range(len(shape)))
    return Box(offset, (*shape[:dim], stop - start, *shape[dim + 1 :]))


def whole(rng, shape, count):
    return [Held(Layout.whole(shape), numbered(shape))] * count


def uneven(rng, shape, count):
    """Slices of one dimension, as under tensor parallelism."""
    dim = rng.randrange(len(shape))
    boxes = [_along(shape, dim, *ends) for ends in _ranges(rng, shape[dim], count)]
    return [Held(Layout.box(shape, box), numbered(shape)[region(box)]) for box in boxes]


def padded(rng, shape, count):
    """Equal numbers of rows, as under FSDP2."""
    rows = -(-shape[0] // count)
    indices = np.concatenate([numbered(shape), np.full((rows * count - shape[0], *shape[1:]), -1)])
    boxes = [_along(shape, 0, i * rows, (i + 1) * rows) for i in range(count)]
    return [Held(Layout.box(shape, box), indices[region(box)]) for box in boxes]


def strided(rng, shape, count):
    """Several ranges of one dimension each, as in a fused weight."""
    dim, held = rng.randrange(len(shape)), []
    ranges = _ranges(rng, shape[dim], 2 * count)
    for (a, b), (c, d) in zip(ranges[:count], ranges[count:], strict=True):
        spans = [[Span(0, n, 0)] for n in shape]
        spans[dim] = [Span(a, b - a, 0), Span(c, d - c, b - a)]
        indices = numbered(shape).take(np.r_[a:b, c:d], axis=dim)
        held.append(Held(Layout.grid(shape, indices.shape, spans), indices))
    return held


def flat(rng, shape, count):
    """Runs of the flattened and padded tensor, as under ZeRO."""
    indices = np.concatenate([numbered(shape).ravel(), np.full(rng.randint(0, 3), -1)])
    ranges = _ranges(rng, len(indices), count)
    return [Held(Layout.flat(shape, a, b - a), indices[a:b]) for a, b in ranges]


def nested(rng, shape, count):
    """Two slices that are each sharded again: a grid, or ZeRO on top of tensor parallelism."""
    if count == 1:
        return whole(rng, shape, count)
    held = []
    for outer, n in zip(uneven(rng, shape, 2), (count // 2, count - count // 2), strict=True):
        for inner in rng.choice([uneven, flat])(rng, outer.indices.shape, n):
            indices = np.append(outer.indices.ravel(), -1)[inner.indices]
            held.append(Held(outer.layout.then(inner.layout), indices))
    return held


def sharding(rng, shape, ranks):
    """What each rank holds. Sets of ranks are replicas, sharded alike or each in its own way."""
    ways = [whole, uneven, padded, strided, flat, nested] if shape else [whole, flat]
    ranks, held = rng.sample(ranks, len(ranks)), []
    width, alike = rng.randint(1, len(ranks)), rng.random() < 0.5
    while len(held) < len(ranks):
        count = min(width, len(ranks) - len(held))
        held += (
            held[:width]
            if held and alike and count == width
            else rng.choice(ways)(rng, shape, count)
        )
    return dict(sorted(zip(ranks, held, strict=True)))


@dataclass
class Tensor:
    """An entry, and what each rank that knows it holds. With `per_rank`, their values differ."""

    spec: EntrySpec
    shape: tuple
    held: dict
    per_rank: bool = False

    def values(self, step=0, rank=None):
        """The raw global tensor, or the bytes of a plain value. A tie has those of its target."""
        spec = self.spec
        owner = (min(self.held) if rank is None else rank) if self.per_rank else 0
        name = zlib.crc32((spec.alias or spec.name).encode())
        rng = np.random.default_rng([name, 0 if spec.frozen else step, owner])
        if spec.dtype == VALUE:
            return np.frombuffer(b'"%s"' % rng.bytes(4 + owner).hex().encode(), np.uint8)
        raw = np.dtype(RAW[spec.dtype])
        return np.frombuffer(rng.bytes(prod(self.shape) * raw.itemsize), raw).reshape(self.shape)

    def local(self, rank, step=0):
        values, (layout, indices) = self.values(step, rank), self.held[rank]
        if self.spec.dtype == VALUE:
            return LocalShard.of_value(values.tobytes())
        with_padding = np.concatenate([values.ravel(), np.full(1, rank, values.dtype)])
        return LocalShard(np.asarray(with_padding[indices]), self.spec.dtype, layout)

    def holds(self, rank):
        """A mask of the global tensor."""
        indices = self.held[rank].indices if rank in self.held else []
        return np.isin(numbered(self.shape), indices)


class State:
    """A random state of `size` ranks: weights, optimizer state, ties and per-rank entries."""

    def __init__(self, seed, size=None):
        rng = self.rng = random.Random(f"{SEED} {seed}")
        self.size = size or rng.randint(1, 6)
        self.tensors = {}
        for _ in range(rng.randint(2, 4)):
            self._add_layer()
        for kind, dtype in (("buffer", "float32"), ("own", "int64"), ("state", VALUE)):
            if rng.random() < 0.6:
                shape, ranks = () if dtype == VALUE else (3,), self._stage()
                held = dict(zip(ranks, whole(rng, shape, len(ranks)), strict=True))
                self._add(kind, dtype, shape, held, per_rank=len(ranks) > 1 or kind == "own")

    def _stage(self):
        """All ranks, or those of one pipeline stage."""
        count = self.size if self.rng.random() < 0.6 else self.rng.randint(1, self.size)
        return sorted(self.rng.sample(range(self.size), count))

    def _add_layer(self):
        """Tensors that are sharded alike. Layers often share a shape, but not their sharding."""
        rng = self.rng
        shape = rng.choice([(), (0, 3), (1,), (23,), (6, 7), (6, 7), (9, 4), (3, 4, 5)])
        held, frozen = sharding(rng, shape, self._stage()), rng.random() < 0.3
        weight = self._add("parameter", rng.choice(list(RAW)), shape, held, frozen=frozen)
        for _ in range(rng.randint(0, 3)):
            kind = rng.choice(["parameter", "moment", "moment"])
            self._add(kind, rng.choice(list(RAW)), shape, held, frozen=rng.random() < 0.2)
        if rng.random() < 0.3:
            self._add("parameter", weight.dtype, shape, held, frozen=frozen, alias=weight.name)

    def _add(self, kind, dtype, shape, held, per_rank=False, **fields):
        key = f"t{len(self.tensors)}"
        if kind in ("parameter", "buffer"):
            spec = EntrySpec(f"model/{key}", dtype, kind, key=key, **fields)
        else:
            spec = EntrySpec(f"state/{key}", dtype, kind, **fields)
        self.tensors[spec.name] = Tensor(spec, shape, held, per_rank)
        return spec

    @property
    def stored(self):
        """All tensors but the ties."""
        return {name: t for name, t in self.tensors.items() if t.spec.alias is None}

    @property
    def per_rank(self):
        return frozenset(name for name, tensor in self.tensors.items() if tensor.per_rank)

    def _known_to(self, rank):
        """Each rank lists its tensors in another order."""
        known = [tensor for tensor in self.tensors.values() if rank in tensor.held]
        return random.Random(rank).sample(known, len(known))

    def structure(self, rank):
        return [(tensor.spec, tensor.held[rank].layout) for tensor in self._known_to(rank)]

    def request(self, rank, step=0):
        items = [WriteItem(t.spec, t.local(rank, step)) for t in self._known_to(rank)]
        return SaveRequest(items=items, weights="model")

    def census(self):
        """The census, taken without a team."""
        outlines, groups = zip(
            *map(group_locally, map(self.structure, range(self.size))), strict=True
        )
        return build_census(
            outlines, {key: group for part in groups for key, group in part.items()}
        )


def shrink_limits(monkeypatch):
    """Make these small tensors take the paths of large ones."""
    monkeypatch.setattr(plan, "MODEL_FILE_BYTES", FILE_BYTES)
    monkeypatch.setattr(plan, "_SPLIT_BYTES", 64)
    monkeypatch.setattr(plan, "_TINY_BYTES", 8)
    monkeypatch.setattr(plan, "_FROZEN_BYTES", 64)
    monkeypatch.setattr(schedule, "WINDOW_BYTES", WINDOW_BYTES)
    monkeypatch.setattr(schedule, "FETCHES_IN_STEP", 2)
    monkeypatch.setattr(schedule, "WRITES_IN_STEP", 3)
    monkeypatch.setattr(schedule, "MOST_FETCHED", 4)
