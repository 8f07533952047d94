"""Finds out whether ranks that hold the same elements hold the same values."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from anyshard.engine.device import HOST, Device
from anyshard.engine.save.census import Census, ShardingGroup
from anyshard.engine.shards import EntrySpec, LocalShard
from anyshard.errors import StateMismatchError, some
from anyshard.format.dtypes import DTYPES, Array
from anyshard.ranks.team import Team

_SMALL = 1 << 16  # elements; such tensors are always compared in full
_SAMPLE = 1 << 12
_SAMPLED = ("parameter", "moment")  # after the first save


class Replicas:
    """Compares one hash for each shared cell of a family, and single tensors only if that fails."""

    def __init__(self, census: Census, rank: int) -> None:
        self._families = census.families
        self._own = {
            spec.name
            for family in census.families
            for spec in family.specs
            if family.uneven or spec.kind == "own"
        }
        self._mine = [
            (f, c)
            for f, family in enumerate(census.families)
            for c in family.cells_of(rank)
            if len(family.holders[c]) > 1
        ]
        self._needed = any(len(h) > 1 for family in census.families for h in family.holders)
        self._saves = 0
        self._differed: set[str] = set()

    def per_rank(
        self, team: Team, live: Mapping[str, LocalShard], complete: bool = True
    ) -> frozenset[str]:
        """The names that each rank must store for itself. Raises where that is no answer.

        If `live` is not `complete`, what it lacks is taken to be equal.
        """
        if not self._needed:
            return frozenset(self._own)
        prints = {}
        for f, c in self._mine:
            data = self._fingerprints(self._families[f], c, live)
            prints[f"{f} {c} {xxhash.xxh3_128_hexdigest(data)}"] = data
        contested = team.all_reduce(list(prints), list[str], disputed, dict[str, int])
        differing: dict[str, tuple[ShardingGroup, EntrySpec]] = {}
        if contested:
            mine = {key: prints[key] for key, rank in contested.items() if rank == team.rank}
            for f, i in team.all_reduce(
                mine, dict[str, bytes], _differences, list[tuple[int, int]]
            ):
                spec = self._families[f].specs[i]
                differing[spec.name] = self._families[f], spec
        wrong = [
            name
            for name, (family, spec) in differing.items()
            if spec.kind in ("parameter", "piece") or not family.whole
        ]
        if wrong:
            weights = [name for name in wrong if differing[name][1].kind == "parameter"]
            raise StateMismatchError(
                f"ranks hold different values for {some(weights or wrong)}, and no layout says "
                "why. If they are shards or experts, describe them with anyshard.declare; if they "
                "are replicas, they have drifted apart. Nothing was saved"
            )
        self._saves += complete
        self._differed.update(differing)
        return frozenset(self._own | differing.keys())

    def _fingerprints(
        self, family: ShardingGroup, cell: int, live: Mapping[str, LocalShard]
    ) -> bytes:
        hashes: list[bytes] = []
        coming: list[tuple[int, Array]] = []
        devices: set[Device] = set()

        def land() -> None:
            for device in devices:
                device.wait()
            for at, array in coming:
                hashes[at] = xxhash.xxh3_64_digest(array.tobytes())
            coming.clear()

        box = family.cells[cell]
        large = box.size > _SMALL
        for spec in family.specs:
            hashes.append(bytes(8))
            if spec.name in self._own or spec.name not in live:
                continue
            local = live[spec.name]
            view = local.view(box)
            sampled = self._saves and spec.kind in _SAMPLED and spec.name not in self._differed
            if large and not sampled:
                hasher = xxhash.xxh3_64()
                for data in local.stream(view):
                    hasher.update(data.data)
                hashes[-1] = hasher.digest()
                continue
            if large:
                view = _sample(view, self._saves)
            if local.device is HOST:
                hashes[-1] = xxhash.xxh3_64_digest(view.tobytes())
                continue
            # One wait for many small copies, since each wait is a round trip to the device.
            coming.append((len(hashes) - 1, np.empty(view.shape, DTYPES[local.dtype].raw)))
            local.device.download(view, coming[-1][1])
            devices.add(local.device)
            if len(coming) == 64:
                land()
        land()
        return b"".join(hashes)


def _sample(view: Any, turn: int) -> Any:
    """Short runs from all over a tensor, at other places on each turn."""
    shape = tuple(view.shape)
    width = min(shape[-1], 64 if len(shape) > 1 else _SAMPLE)
    start = turn * width % (shape[-1] - width + 1)
    index, rows = [slice(start, start + width)], _SAMPLE // width
    for size in shape[-2::-1]:
        step = -(-size // max(rows, 1))
        index.append(slice(turn % step, None, step))
        rows //= -(-size // step)
    return view[tuple(index[::-1])]


def disputed(all_keys: list[list[str]]) -> dict[str, int]:
    """For each cell with several hashes, the first rank that has each of them."""
    cells: dict[str, dict[str, int]] = defaultdict(dict)
    for rank, keys in enumerate(all_keys):
        for key in keys:
            cells[key.rpartition(" ")[0]].setdefault(key, rank)
    return {key: rank for seen in cells.values() if len(seen) > 1 for key, rank in seen.items()}


def _differences(all_prints: list[dict[str, bytes]]) -> list[tuple[int, int]]:
    firsts: dict[str, Array] = {}
    found: set[tuple[int, int]] = set()
    for prints in all_prints:
        for key, data in prints.items():
            hashes = np.frombuffer(data, np.uint64)
            first = firsts.setdefault(key.rpartition(" ")[0], hashes)
            found.update((int(key.split()[0]), int(i)) for i in np.flatnonzero(first != hashes))
    return sorted(found)
