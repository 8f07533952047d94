"""Finds out whether ranks that hold the same elements hold the same values.

A later save takes one round for that, with a few bytes from each rank: a `Vote` only confirms that
the same tensors differ as at the last save. If it does not, four more rounds find out which do.
"""

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum
from typing import Any, Final, Literal, NamedTuple

import numpy as np
import xxhash
from msgspec import msgpack

from anyshard.engine.save.census import Census, ShardingGroup
from anyshard.engine.shards import HOST, Device, LocalShards
from anyshard.errors import StateMismatchError, some
from anyshard.format.dtypes import DTYPES, Array
from anyshard.ranks.team import Team

_SMALL = 1 << 16  # elements; such tensors are always compared in full
_SAMPLE = 1 << 12
_SAMPLED = ("parameter", "moment")  # after the first save

_BoxId = tuple[int, int]  # a sharding group's number, and a position in its `boxes`
_TensorId = tuple[int, int]  # a sharding group's number, and a position in its `specs`
_Hashes = dict[_BoxId, Array]  # of the boxes that a rank shares: a uint64 for each tensor


class Vote(NamedTuple):
    """What a rank says of its replicas.

    Attributes:
        checksum: Covers the tensors that were equal at the last save. Each two consecutive holders
            of a box both XOR in a hash of it, so all ranks' checksums cancel if those still are.
        witnessed: Hashes of tensors that differed. Each is sent only by two ranks on which it did.
    """

    checksum: bytes
    witnessed: list[tuple[_TensorId, int]]


class Verdict(Enum):
    """The outcome of all ranks' votes."""

    AS_BEFORE = 0
    COMPARE = 1  # other tensors may differ than at the last save
    NEW_STRUCTURE = 2  # some rank could not vote, because the census is not of its state
    ALL_FAILED = 3  # no rank could describe its state


_FAILED: Final = "failed"
_Ballot = Vote | Literal["failed"] | None  # None abstains


def count_votes(votes: Sequence[_Ballot]) -> Verdict:
    """On rank 0."""
    if all(vote == _FAILED for vote in votes):
        return Verdict.ALL_FAILED
    cast = [vote for vote in votes if isinstance(vote, Vote)]
    if len(cast) < len(votes):
        return Verdict.NEW_STRUCTURE
    checksums = np.frombuffer(b"".join(vote.checksum for vote in cast), np.uint64).reshape(-1, 2)
    witnessed = [one for vote in cast for one in vote.witnessed]
    if np.bitwise_xor.reduce(checksums).any() or len(set(witnessed)) < len(witnessed):
        return Verdict.COMPARE
    return Verdict.AS_BEFORE


def abstain(team: Team) -> None:
    """Collective, in place of `find_per_rank`: tell the others that a new census is needed."""
    team.all_reduce(None, _Ballot, count_votes, Verdict)


def have_all_failed(team: Team) -> bool:
    """Collective, in place of `find_per_rank`, on a rank that could not describe its state.

    The other ranks take that for an abstention. The caller brings its error to their next round.
    """
    return team.all_reduce(_FAILED, _Ballot, count_votes, Verdict) is Verdict.ALL_FAILED


class ReplicaCheck:
    """Compares the replicas of one census by their hashes, at every save."""

    def __init__(self, census: Census, rank: int, may_differ: bool = False) -> None:
        """With `may_differ`, any replica will do.

        A sharded tensor whose replicas differ is then taken for equal, and after the first save
        all large tensors are only sampled.
        """
        self._groups, self._rank, self._may_differ = census.groups, rank, may_differ
        self._always_per_rank = {
            spec.name
            for group in census.groups
            for spec in group.specs
            if group.uneven or spec.kind == "own"
        }
        self._shared: dict[_BoxId, list[int]] = {}  # with the holders just before and after us
        for number, group in enumerate(census.groups):
            for position in group.held_by(rank):
                if len(holders := group.holders[position]) > 1:
                    at = holders.index(rank)
                    neighbours = holders[max(at - 1, 0) : at] + holders[at + 1 : at + 2]
                    self._shared[number, position] = neighbours
        self._saves = 0
        self.differed: set[str] = set()  # at any save
        # What differed at the last save, each with a rank that had other values than the first.
        self._witnesses: dict[_TensorId, int] = {}

    def find_per_rank(
        self, team: Team, shards: LocalShards, complete: bool = True
    ) -> frozenset[str] | None:
        """Collective: the entries that each rank must store for itself. None if a rank abstains.

        Raises if parameters or sharded tensors differ. Unless `shards` is `complete`, the tensors
        that it lacks are taken to be equal.
        """
        hashes = {
            (number, position): self._hashes(self._groups[number], position, shards)
            for number, position in self._shared
        }
        verdict = team.all_reduce(self._vote(hashes), _Ballot, count_votes, Verdict)
        if verdict is Verdict.NEW_STRUCTURE:
            return None
        if verdict is Verdict.COMPARE:
            witnesses = self._compare(team, hashes)
            if self._may_differ:
                self.differed |= {self._groups[number].specs[i].name for number, i in witnesses}
                witnesses = {t: rank for t, rank in witnesses.items() if self._groups[t[0]].whole}
            self._refuse_drift(list(witnesses))
            self._witnesses = witnesses
        if complete:
            self._saves += 1
        differing = {self._groups[number].specs[i].name for number, i in self._witnesses}
        self.differed |= differing
        return frozenset(self._always_per_rank | differing)

    def _vote(self, hashes: _Hashes) -> Vote:
        equal = {box: row.copy() for box, row in hashes.items()}
        witnessed = []
        for (number, i), witness in self._witnesses.items():
            if (box := (number, 0)) in hashes:  # only whole tensors may differ
                equal[box][i] = 0
                if self._rank in (self._groups[number].holders[0][0], witness):
                    witnessed.append(((number, i), int(hashes[box][i])))
        checksum = 0
        for box, neighbours in self._shared.items():
            for neighbour in neighbours:
                pair = sorted((self._rank, neighbour))
                checksum ^= xxhash.xxh3_128_intdigest(msgpack.encode((box, pair, equal[box].data)))
        return Vote(checksum.to_bytes(16), witnessed)

    def _compare(self, team: Team, hashes: _Hashes) -> dict[_TensorId, int]:
        """Collective: the tensors that differ, each with a rank that differs from the first holder.

        No round takes something for each tensor from each rank: the first holders publish their
        hashes, and of the ranks that differ from those in the same tensors, one says which.
        """
        digests = {box: xxhash.xxh3_128_digest(row.data) for box, row in hashes.items()}
        disputed = team.all_reduce(digests, dict[_BoxId, bytes], _disputed, list[_BoxId])
        ours = {
            (number, position): hashes[number, position].tobytes()
            for number, position in disputed
            if self._groups[number].holders[position][0] == self._rank
        }
        firsts = team.all_reduce(ours, dict[_BoxId, bytes], _joined, dict[_BoxId, bytes])
        differing = [
            (box[0], int(i))
            for box in disputed
            if box in hashes
            for i in np.flatnonzero(hashes[box] != np.frombuffer(firsts[box], np.uint64))
        ]
        digest = xxhash.xxh3_128_digest(msgpack.encode(differing))
        speakers = team.all_reduce(digest, bytes, _one_rank_each, set[int])
        told = differing if self._rank in speakers else []
        return team.all_reduce(told, list[_TensorId], _witnesses, dict[_TensorId, int])

    def _refuse_drift(self, differing: list[_TensorId]) -> None:
        groups = self._groups
        wrong = [
            groups[number].specs[i]
            for number, i in sorted(differing)
            if groups[number].specs[i].kind in ("parameter", "piece") or not groups[number].whole
        ]
        if wrong:
            weights = [spec for spec in wrong if spec.kind == "parameter"]
            raise StateMismatchError(
                f"ranks hold different values for {some(spec.name for spec in weights or wrong)}, "
                "and no layout says why. If they are shards or experts, describe them with "
                "anyshard.declare; if they are replicas, they have drifted apart. Nothing was saved"
            )

    def _hashes(self, group: ShardingGroup, position: int, shards: LocalShards) -> Array:
        """A uint64 for each of the group's tensors: a hash of one box, or of a sample of it."""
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
            view = local.data if box.shape == local.layout.local_shape else local.view(box)
            may_sample = self._may_differ or spec.kind in _SAMPLED
            sampled = self._saves and may_sample and spec.name not in self.differed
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
        return np.frombuffer(b"".join(hashes), np.uint64)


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


def _disputed(by_rank: list[dict[_BoxId, bytes]]) -> list[_BoxId]:
    """For each sharding group, the first box on which its holders disagree.

    One is enough, since a group of several boxes may not differ at all.
    """
    seen: dict[_BoxId, set[bytes]] = defaultdict(set)
    for digests in by_rank:
        for box, digest in digests.items():
            seen[box].add(digest)
    first: dict[int, _BoxId] = {}
    for box in sorted(box for box, digests in seen.items() if len(digests) > 1):
        first.setdefault(box[0], box)
    return list(first.values())


def _joined(by_rank: list[dict[_BoxId, bytes]]) -> dict[_BoxId, bytes]:
    return {box: row for rows in by_rank for box, row in rows.items()}


def _one_rank_each(digests: list[bytes]) -> set[int]:
    return set({digest: rank for rank, digest in enumerate(digests)}.values())


def _witnesses(by_rank: list[list[_TensorId]]) -> dict[_TensorId, int]:
    return {tensor: rank for rank, tensors in enumerate(by_rank) for tensor in tensors}
