"""A source whose tensors are renamed, transposed, split or joined as they are read."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from anyshard.engine.read.blocks import Block
from anyshard.engine.read.index import EntryIndex
from anyshard.engine.read.plan import read_whole
from anyshard.engine.read.source import Entry, ShardQuery, Source, StoredShard
from anyshard.format import values
from anyshard.format.dtypes import DTYPES, VALUE, Array
from anyshard.format.records import GroupRecord
from anyshard.interop.tensors import LazyTensor
from anyshard.ranks.team import Team


class Recast(Source):
    """Another source with some of its entries replaced.

    It starts with the entries of the source that it wraps. All ranks must make the same changes.
    """

    def __init__(self, inner: Source) -> None:
        self.inner = inner
        self.entries: dict[str, Entry] = dict(inner.entries)
        self.path, self.folder, self.step = inner.path, inner.folder, inner.step
        self.world_size, self.weights, self.lossy = inner.world_size, inner.weights, inner.lossy
        self.layout, self.format = inner.layout, inner.format
        self._changed: dict[str, LazyTensor | str] = {}  # a tensor, or the name that it had

    def add(self, name: str, entry: Entry, content: LazyTensor | str) -> None:
        """`content` is a tensor in memory, one made of the wrapped entries, or such an entry."""
        self.entries[name], self._changed[name] = entry, content

    def add_array(self, name: str, array: Array) -> None:
        self.add(name, Entry(array.dtype.name, array.shape), LazyTensor.of_array(array))

    def add_value(self, name: str, value: object) -> None:
        encoded = StoredShard.of_value(values.encode(value, name))
        self.add(name, Entry(VALUE, ()), LazyTensor.of_stored(encoded))

    def locate(self, team: Team, queries: Sequence[ShardQuery]) -> list[list[StoredShard]]:
        asked = list(dict.fromkeys((n, q.rank) for q in queries for n in self._origins(q.name)))
        located = self.inner.locate(team, [ShardQuery(name, None, rank) for name, rank in asked])
        found = dict(zip(asked, located, strict=True))

        def shards(name: str, rank: int | None) -> list[StoredShard]:
            if isinstance(content := self._changed.get(name, name), str):
                return found[content, rank]
            return content.stored({origin: found[origin, rank] for origin in content.entry_names})

        return [shards(query.name, query.rank) for query in queries]

    def _origins(self, name: str) -> list[str]:
        content = self._changed.get(name, name)
        return [content] if isinstance(content, str) else content.entry_names

    def require_stored(self, name: str) -> None:
        for origin in self._origins(name):
            self.inner.require_stored(origin)

    def fetch(self, team: Team, blocks: Iterable[Block]) -> None:
        self.inner.fetch(team, blocks)

    def share_reads(self, share: bool) -> None:
        self.inner.share_reads(share)


def read_small(team: Team, source: Source, names: Sequence[str]) -> dict[str, Any]:
    """Collective: plain values, and small tensors as arrays. Of per-rank copies, the first."""
    index, found = EntryIndex(source.entries), {}
    queries = [ShardQuery(name, None, index.lowest_rank(name)) for name in names]
    for name, (dtype, raw) in zip(names, read_whole(team, source, queries), strict=True):
        if dtype == VALUE:
            found[name] = values.decode(raw.tobytes(), name, unpack=_number)
        else:
            found[name] = raw.view(DTYPES[dtype].numpy)
    return found


def read_groups(team: Team, source: Source, names: Sequence[str]) -> dict[str, GroupRecord]:
    """Collective: these records of parameter groups."""
    found = read_small(team, source, names).items()
    return {name: GroupRecord.from_value(value, name, source.path) for name, value in found}


def _number(packed: values.Packed) -> float | None:
    """A learning rate may be one of PyTorch's tensors, and PyTorch may not be installed."""
    if packed.kind != "tensor":
        return None
    return float(np.frombuffer(packed.content[2], DTYPES[packed.content[0]].numpy)[0])
