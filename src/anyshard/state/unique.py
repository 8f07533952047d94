"""Collectives about named tensors, in which no rank handles every name once for each rank.

Most ranks have the same names, or one of a few sets of them. So a rank first sends digests, and
only the lowest rank that has a digest sends what it stands for. An answer of yes or no for each
name travels as a compressed bitmap.
"""

import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import compress
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from msgspec import msgpack
from xxhash import xxh3_128_digest

from anyshard.ranks.team import Team

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")
R = TypeVar("R")

_NUMBER = re.compile(r"\d+")
_MAX_PARTS = 64


def key_of(value: object) -> bytes:
    """A digest of anything that ranks can send."""
    return xxh3_128_digest(msgpack.encode(value))


def reduce_unique(
    team: Team,
    parts: Mapping[bytes, T],
    kind: "TypeForm[T]",
    reducer: Callable[[list[T]], R],
    result: "TypeForm[R]",
) -> R:
    """Collective: like `all_reduce`, but the reducer gets one part for each key that any rank has.

    That is the part of the lowest rank with the key, and they come in the order of those ranks.
    It takes one round if rank 0 has all the keys, and else two.
    """

    def reduce_or_ask(keys_by_rank: list[list[bytes]]) -> tuple[list[R], bytes]:
        if all(key in parts for keys in keys_by_rank for key in keys):
            return [reducer(list(parts.values()))], b""
        return [], _senders(keys_by_rank)

    def reduce(everyone: list[list[T]]) -> R:
        return reducer([*parts.values(), *(part for theirs in everyone for part in theirs)])

    answer = tuple[list[result], bytes]  # type: ignore[valid-type]
    reduced, senders = team.all_reduce(list(parts), list[bytes], reduce_or_ask, answer)
    if reduced:
        return reduced[0]
    is_wanted = np.frombuffer(zlib.decompress(senders), bool).reshape(team.size, -1)[team.rank]
    mine = list(compress(parts.values(), is_wanted))
    return team.all_reduce(mine, list[kind], reduce, result)  # type: ignore[valid-type]


def _senders(keys_by_rank: list[list[bytes]]) -> bytes:
    """A compressed table, with a row for each rank, of the parts that it must send to rank 0."""
    table = np.zeros((len(keys_by_rank), max(map(len, keys_by_rank))), bool)
    seen = set(keys_by_rank[0])
    for rank, keys in enumerate(keys_by_rank):
        table[rank, : len(keys)] = [key not in seen for key in keys]
        seen.update(keys)
    return zlib.compress(table.tobytes())


def split_names(names: Iterable[str]) -> list[list[str]]:
    """Cut names into a few parts, of which other ranks are likely to have all or nothing.

    The names in a part differ only in their numbers. So ranks with different experts still have
    their dense layers in common.
    """
    listed = list(names)
    patterns = [_NUMBER.sub("", name) for name in listed]
    too_many = len(set(patterns)) > _MAX_PARTS
    parts: dict[str | int, list[str]] = defaultdict(list)
    for name, pattern in zip(listed, patterns, strict=True):
        parts[zlib.crc32(pattern.encode()) % _MAX_PARTS if too_many else pattern].append(name)
    return list(parts.values())


def all_gather_named(team: Team, mine: Mapping[str, T], kind: "TypeForm[T]") -> dict[str, T]:
    """Collective: the union of the ranks' dicts. For a shared name, the lowest rank wins."""

    def union(everyone: list[dict[str, T]]) -> dict[str, T]:
        joined: dict[str, T] = {}
        for part in everyone:
            for name, value in part.items():
                joined.setdefault(name, value)
        return joined

    parts = {key_of(names): {n: mine[n] for n in names} for names in split_names(sorted(mine))}
    dicts: TypeForm[dict[str, T]] = dict[str, kind]  # type: ignore[valid-type]
    return reduce_unique(team, parts, dicts, union, dicts)


def all_gather_names(team: Team, mine: Iterable[str]) -> list[str]:
    """Collective: the names that any rank has, sorted. If all have the same, none is sent."""
    names = sorted(set(mine))
    if team.all_reduce(key_of(names), bytes, lambda keys: len(set(keys)) == 1, bool):
        return names
    return sorted(all_gather_named(team, dict.fromkeys(names), None))


def first_given(team: Team, value: T, kind: "TypeForm[T]") -> T | None:
    """Collective: the value of the lowest rank on which it is not empty."""
    found = reduce_unique(team, {b"": value} if value else {}, kind, list, list[kind])  # type: ignore[valid-type]
    return found[0] if found else None


def bitmap_of(flags: Iterable[bool]) -> bytes:
    return zlib.compress(np.packbits(np.fromiter(flags, bool)).tobytes())


def marked(names: Iterable[str], bitmaps: Iterable[bytes]) -> list[str]:
    """The names whose bit is set in any of the bitmaps."""
    return list(compress(names, np.unpackbits(np.frombuffer(_either(bitmaps), np.uint8)).tolist()))


def _either(bitmaps: Iterable[bytes]) -> bytes:
    """Their bitwise OR, decompressed."""
    joined = size = 0
    for bits in map(zlib.decompress, set(bitmaps)):
        joined, size = joined | int.from_bytes(bits), len(bits)
    return joined.to_bytes(size)


def marked_by_any(team: Team, names: Collection[str], mine: Collection[str]) -> set[str]:
    """Collective: those of `names`, which all ranks pass alike, that are in any rank's `mine`."""
    bitmap = bitmap_of(name in mine for name in names)
    joined = team.all_reduce(bitmap, bytes, lambda all_: zlib.compress(_either(all_)), bytes)
    return set(marked(names, [joined]))
