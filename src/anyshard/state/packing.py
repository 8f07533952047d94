"""Sends lists of named things that differ between ranks, with what they share sent only once.

Under expert parallelism each rank lists its own experts among the dense layers that all have.
"""

import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from msgspec import msgpack

from anyshard.ranks.team import Team
from anyshard.state.unique import key_of, reduce_unique, split_names

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")


class PackedList(NamedTuple):
    """Stands for a list whose items are in a `PartPool`."""

    parts: list[bytes]  # their keys
    order: bytes  # compressed: for each item, the number of its part


class PartPool:
    """The parts of packed lists: this rank's, and after `all_gather` those of all ranks."""

    def __init__(self) -> None:
        self._encoded: dict[bytes, bytes] = {}
        self._decoded: dict[tuple[bytes, object], list[Any]] = {}  # lists share their items

    def pack(self, items: Iterable[tuple[str, object]]) -> PackedList:
        """Each item is a name and a value."""
        listed = list(items)
        groups = split_names(name for name, _ in listed)
        part_of = {name: number for number, names in enumerate(groups) for name in names}
        parts: list[list[tuple[str, object]]] = [[] for _ in groups]
        for name, value in listed:
            parts[part_of[name]].append((name, value))
        encoded = list(map(msgpack.encode, parts))
        keys = list(map(key_of, encoded))
        self._encoded.update(zip(keys, encoded, strict=True))
        return PackedList(keys, zlib.compress(bytes(part_of[name] for name, _ in listed)))

    def pack_names(self, names: Iterable[str]) -> PackedList:
        return self.pack((name, None) for name in names)

    def all_gather(self, team: Team) -> None:
        """Collective: get the parts of the other ranks' pools."""
        everyones = reduce_unique(team, self._encoded, bytes, list, list[bytes])
        self._encoded = {key_of(part): part for part in everyones}

    def unpack(self, packed: PackedList, kind: "TypeForm[T]") -> list[tuple[str, T]]:
        """The list as it was, on whichever rank packed it. `kind` is the type of its values."""
        items = list[tuple[str, kind]]  # type: ignore[valid-type]
        for key in packed.parts:
            if (key, kind) not in self._decoded:
                self._decoded[key, kind] = msgpack.decode(self._encoded[key], type=items)
        parts = [iter(self._decoded[key, kind]) for key in packed.parts]
        return [next(parts[number]) for number in zlib.decompress(packed.order)]

    def unpack_names(self, packed: PackedList) -> list[str]:
        return [name for name, _ in self.unpack(packed, None)]
