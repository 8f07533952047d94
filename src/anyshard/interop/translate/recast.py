"""A source whose tensors are renamed, transposed, split or joined as they are read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from anyshard.engine.read.plan import read_whole
from anyshard.engine.read.source import Entry, ShardQuery, Source, StoredShard
from anyshard.format import values
from anyshard.format.dtypes import DTYPES, VALUE, Array, as_bytes
from anyshard.layout import Box, Shape


class Slab(NamedTuple):
    """A box of a saved tensor, and its corner in the new one."""

    name: str
    box: Box
    at: Shape
    transposed: bool = False  # in its last two dimensions


class Recipe(NamedTuple):
    shape: Shape
    slabs: tuple[Slab, ...]

    @staticmethod
    def whole(name: str, shape: Shape, transposed: bool = False) -> "Recipe":
        slab = Slab(name, Box.whole(shape), (0,) * len(shape), transposed)
        return Recipe(swapped(shape) if transposed else shape, (slab,))

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(slab.name for slab in self.slabs))

    def of(self, names: dict[str, str]) -> "Recipe":
        """The same cuts, of other tensors."""
        return Recipe(self.shape, tuple(s._replace(name=names[s.name]) for s in self.slabs))


def swapped(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2])


class Recast(Source):
    """Starts as the source that it wraps. All ranks must make the same changes to `entries`."""

    entries: dict[str, Entry]

    def __init__(self, inner: Source) -> None:
        self.inner, self.entries = inner, dict(inner.entries)
        self.path, self.files, self.step = inner.path, inner.files, inner.step
        self.world_size, self.weights, self.lossy = inner.world_size, inner.weights, inner.lossy
        self.layout, self.format = inner.layout, inner.format
        self._recipes: dict[str, Recipe] = {}
        self._renamed: dict[str, str] = {}
        self._computed: dict[str, StoredShard] = {}

    def add(self, name: str, recipe: Recipe, **changes: Any) -> None:
        first = self.inner.entries[recipe.slabs[0].name]
        self.entries[name] = first._replace(shape=recipe.shape, **changes)
        self._recipes[name] = recipe

    def add_alike(self, name: str, saved: str) -> None:
        self.entries[name], self._renamed[name] = self.inner.entries[saved], saved

    def add_array(self, name: str, array: Array) -> None:
        dtype = array.dtype.name
        self.entries[name] = Entry(dtype, array.shape)
        self._computed[name] = StoredShard(
            Box.whole(array.shape), dtype, "", 0, data=as_bytes(array)
        )

    def add_value(self, name: str, value: Any) -> None:
        data = np.frombuffer(values.encode(value, name), np.uint8)
        self.entries[name] = Entry(VALUE, ())
        self._computed[name] = StoredShard(Box.whole(data.shape), VALUE, "", 0, data=data)

    def locate(self, queries: Sequence[ShardQuery]) -> list[list[StoredShard]]:
        asked = list(dict.fromkeys((n, q.rank) for q in queries for n in self._sources(q.name)))
        located = self.inner.locate([ShardQuery(name, None, rank) for name, rank in asked])
        found = dict(zip(asked, located, strict=True))

        def pieces(name: str, rank: int | None) -> list[StoredShard]:
            if name in self._computed:
                return [self._computed[name]]
            if name not in self._recipes:
                return found[self._renamed.get(name, name), rank]
            moved = (_move(p, s) for s in self._recipes[name].slabs for p in found[s.name, rank])
            return [piece for piece in moved if piece is not None]

        return [pieces(query.name, query.rank) for query in queries]

    def _sources(self, name: str) -> list[str]:
        if name in self._computed:
            return []
        recipe = self._recipes.get(name)
        return recipe.sources if recipe else [self._renamed.get(name, name)]


def _move(piece: StoredShard, slab: Slab) -> StoredShard | None:
    """What a piece has of a slab, in the new tensor's coordinates."""
    window, axes = piece.region.intersect(slab.box), piece.axes
    if window is None:
        return None
    box, window = piece.box.within(slab.box), window.within(slab.box)
    if slab.transposed:
        plain = tuple(range(len(box.shape)))
        order = swapped(plain)
        box, window = box.permute(order), window.permute(order)
        axes = tuple(order[axis] for axis in axes or plain)
        axes = None if axes == plain else axes
    shown = None if window == box else window.shift(slab.at)
    return replace(piece, box=box.shift(slab.at), window=shown, axes=axes)


def read_small(source: Source, names: Sequence[str]) -> dict[str, Any]:
    """Collective: plain values, and small tensors as arrays. Of several copies, the first."""
    queries = [ShardQuery(n, None, next(iter(source.entries[n].ranks or ()), None)) for n in names]
    return {
        name: (
            values.decode(raw.tobytes(), name, unpack=_number)
            if dtype == VALUE
            else raw.view(DTYPES[dtype].numpy)
        )
        for name, (dtype, raw) in zip(names, read_whole(source, queries), strict=True)
    }


def _number(packed: values.Packed) -> float | None:
    """A learning rate may be one of PyTorch's tensors, and PyTorch may not be installed."""
    if packed.kind != "tensor":
        return None
    return float(np.frombuffer(packed.content[2], DTYPES[packed.content[0]].numpy)[0])
