"""Finds out whether ranks that hold the same elements hold the same values."""

from collections import defaultdict
from typing import Any

import numpy as np
import xxhash

from anyshard.engine.save.census import Census, ShardingGroup
from anyshard.engine.shards import HOST, Device, EntrySpec, LocalShards
from anyshard.errors import StateMismatchError, some
from anyshard.format.dtypes import DTYPES, Array
from anyshard.ranks.team import Team

_SMALL = 1 << 16  # elements; such tensors are always compared in full
_SAMPLE = 1 << 12
_SAMPLED = ("parameter", "moment")  # after the first save


class ReplicaCheck:
    """Compares replicas by their hashes, at every save.

    A rank sends one vote for each box of a sharding group that it shares with others: the text
    "<group> <box> <hash over all tensors>". Only if votes differ are single tensors compared.
    """

    def __init__(self, census: Census, rank: int) -> None:
        self._groups = census.groups
        self._always_per_rank = {
            spec.name
            for group in census.groups
            for spec in group.specs
            if group.uneven or spec.kind == "own"
        }
        self._shared = [
            (number, position)
            for number, group in enumerate(census.groups)
            for position in group.held_by(rank)
            if len(group.holders[position]) > 1
        ]
        self._needed = any(len(ranks) > 1 for group in census.groups for ranks in group.holders)
        self._saves = 0
        self._differed: set[str] = set()

    def find_per_rank(
        self, team: Team, shards: LocalShards, complete: bool = True
    ) -> frozenset[str]:
        """Collective: the entries that each rank must store for itself.

        Raises if parameters or sharded tensors differ. Unless `shards` is `complete`, the tensors
        that it lacks are taken to be equal.
        """
        if not self._needed:
            return frozenset(self._always_per_rank)
        votes = {}
        for number, position in self._shared:
            hashes = self._hashes(self._groups[number], position, shards)
            votes[f"{number} {position} {xxhash.xxh3_128_hexdigest(hashes)}"] = hashes
        contested = team.all_reduce(list(votes), list[str], disputed, dict[str, int])
        differing: dict[str, tuple[ShardingGroup, EntrySpec]] = {}
        if contested:
            mine = {vote: votes[vote] for vote, rank in contested.items() if rank == team.rank}
            found = team.all_reduce(mine, dict[str, bytes], _differences, list[tuple[int, int]])
            for number, i in found:
                group = self._groups[number]
                differing[group.specs[i].name] = group, group.specs[i]
        wrong = [
            name
            for name, (group, spec) in differing.items()
            if spec.kind in ("parameter", "piece") or not group.whole
        ]
        if wrong:
            weights = [name for name in wrong if differing[name][1].kind == "parameter"]
            raise StateMismatchError(
                f"ranks hold different values for {some(weights or wrong)}, and no layout says "
                "why. If they are shards or experts, describe them with anyshard.declare; if they "
                "are replicas, they have drifted apart. Nothing was saved"
            )
        if complete:
            self._saves += 1
        self._differed.update(differing)
        return frozenset(self._always_per_rank | differing.keys())

    def _hashes(self, group: ShardingGroup, position: int, shards: LocalShards) -> bytes:
        """Eight bytes for each of the group's tensors: a hash of one box, or of a sample of it."""
        hashes: list[bytes] = []
        downloading: list[tuple[int, Array]] = []
        devices: set[Device] = set()

        def hash_downloads() -> None:
            for device in devices:
                device.wait()
            for at, array in downloading:
                hashes[at] = xxhash.xxh3_64_digest(array.tobytes())
            downloading.clear()

        box = group.boxes[position]
        large = box.size > _SMALL
        for spec in group.specs:
            hashes.append(bytes(8))
            if spec.name in self._always_per_rank or spec.name not in shards:
                continue
            local = shards[spec.name]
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
            downloading.append((len(hashes) - 1, np.empty(view.shape, DTYPES[local.dtype].raw)))
            local.device.download(view, downloading[-1][1])
            devices.add(local.device)
            if len(downloading) == 64:
                hash_downloads()
        hash_downloads()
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


def disputed(all_votes: list[list[str]]) -> dict[str, int]:
    """The votes for boxes on which the ranks disagree, each with the first rank that cast it."""
    by_box: dict[str, dict[str, int]] = defaultdict(dict)
    for rank, votes in enumerate(all_votes):
        for vote in votes:
            by_box[vote.rpartition(" ")[0]].setdefault(vote, rank)
    return {vote: rank for seen in by_box.values() if len(seen) > 1 for vote, rank in seen.items()}


def _differences(all_hashes: list[dict[str, bytes]]) -> list[tuple[int, int]]:
    """The tensors whose hashes differ, each as its group's number and its place in the group."""
    firsts: dict[str, Array] = {}
    found: set[tuple[int, int]] = set()
    for by_vote in all_hashes:
        for vote, data in by_vote.items():
            hashes = np.frombuffer(data, np.uint64)
            first = firsts.setdefault(vote.rpartition(" ")[0], hashes)
            found.update((int(vote.split()[0]), int(i)) for i in np.flatnonzero(first != hashes))
    return sorted(found)
