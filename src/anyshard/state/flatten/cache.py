"""Keeps the write items of modules and optimizers from one save to the next.

Describing a tensor takes tens of microseconds, and comparing its `Fingerprint` a few. So a
*part* of the state is described again only when its fingerprints have changed. All modules together
are one part, since they share their ties, and each optimizer's tensors are another. Plain values,
and whatever runs the user's code, are never kept.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from anyshard.engine.shards import LocalShard, Timing, WriteItem
from anyshard.format.dtypes import VALUE
from anyshard.state.flatten.collector import Collector
from anyshard.state.frontend.fingerprint import Fingerprint

T = TypeVar("T")
_Place = tuple[int, int]  # which of a part's fingerprints has a tensor, and its position there


class _Holder:
    """Owns the memory behind a part's host arrays while a save reads them, and nothing after."""

    memory: object = None


@dataclass(repr=False)  # printing it, as a traceback with locals does, could read freed memory
class _Part:
    """What describing a part has given.

    Attributes:
        facts: What must be equal for the rest to hold.
        addresses: Those of each fingerprint. They must be equal too, but for the `scalars`.
        summary: What the code that described it needs besides the items.
        items: By name. They have no `owner`, and those of tensors on accelerators have no `data`.
            The others' `data` may be read only once `facts` and `addresses` are found equal.
        on_devices: The tensors of the latter, by name.
        scalars: The host scalars that may be replaced without a new description, by name.
        later: For each fingerprint, the names of its tensors with the timing LATER, by position.
    """

    facts: object
    addresses: list[Sequence[int]]
    summary: Any
    items: dict[str, WriteItem] = field(default_factory=dict)
    on_devices: dict[str, _Place] = field(default_factory=dict)
    scalars: dict[str, _Place] = field(default_factory=dict)
    later: dict[int, dict[int, str]] = field(default_factory=dict)
    holder: _Holder = field(default_factory=_Holder)


class DescriptionCache:
    """The parts of the last save. Between saves it keeps no tensor and no memory alive.

    Follow each `flatten` that uses it with `release`, or after a failure with `clear`.
    """

    def __init__(self) -> None:
        self._parts: dict[Hashable, _Part] = {}
        self._earlier: dict[Hashable, _Part] = {}

    def begin(self) -> None:
        """Start on a save. A part that it does not ask for is gone by the next."""
        self._earlier, self._parts = self._parts, {}

    def add_part(
        self,
        collector: Collector,
        key: Hashable,
        fingerprints: Sequence[Fingerprint],
        facts: object,
        describe: Callable[[], T],
        keep: Callable[[T], bool] = lambda summary: True,
        holds: Callable[[T], bool] = lambda summary: True,
        follow_scalars: bool = False,
    ) -> T:
        """Add a part's items to the collector, as `describe` does or did, and return its result.

        Args:
            key: Tells the part from the others.
            facts: All else that `describe` depends on, besides the fingerprints.
            keep: Whether a new description may be used again.
            holds: A last check of an old one, whose facts are equal.
            follow_scalars: Whether the description is the same wherever its scalars are in memory.
        """
        facts = facts, [fingerprint.facts for fingerprint in fingerprints]
        part = self._earlier.pop(key, None)
        if (
            part is not None
            and part.facts == facts
            and holds(part.summary)
            and _update_addresses(part, fingerprints)
        ):
            summary: T = part.summary
            _add_again(collector, part, fingerprints)
        else:
            known = len(collector.items)
            summary = describe()
            part = _Part(facts, [fingerprint.addresses for fingerprint in fingerprints], summary)
            items = list(islice(collector.items.values(), known, None))
            if not keep(summary) or not _fill(part, items, fingerprints, follow_scalars):
                return summary
        part.holder.memory = [fingerprint.memory for fingerprint in fingerprints]
        self._parts[key] = part
        return summary

    def release(self) -> None:
        """Nothing reads the last request's tensors any more, so let go of their memory."""
        for part in self._parts.values():
            part.holder.memory = None

    def clear(self) -> None:
        """Drop all parts. A thread that still has one of their arrays keeps its memory alive."""
        self._earlier, self._parts = {}, {}


def _fill(
    part: _Part, items: list[WriteItem], fingerprints: Sequence[Fingerprint], follow_scalars: bool
) -> bool:
    """Put new items into a part. False, with nothing changed, if a fingerprint lacks a tensor."""
    places = {
        id(tensor): (number, position)
        for number, fingerprint in enumerate(fingerprints)
        for position, tensor in enumerate(fingerprint.tensors)
    }
    if any(local.dtype != VALUE and id(local.owner) not in places for _, local in items):
        return False
    # A tensor that is there twice has one place, which cannot stand for two new tensors.
    follow_scalars &= len(places) == sum(len(fingerprint.tensors) for fingerprint in fingerprints)
    for spec, (data, dtype, layout, device, timing, owner) in items:
        if dtype != VALUE:
            place = places[id(owner)]
            if isinstance(data, np.ndarray):
                fingerprints[place[0]].disown(data, part.holder)
                if follow_scalars and not data.ndim:
                    part.scalars[spec.name] = place
            else:
                data, part.on_devices[spec.name] = None, place
            if timing is Timing.LATER:
                part.later.setdefault(place[0], {}).setdefault(place[1], spec.name)
        part.items[spec.name] = WriteItem(spec, LocalShard(data, dtype, layout, device, timing))
    return True


def _update_addresses(part: _Part, fingerprints: Sequence[Fingerprint]) -> bool:
    """Follow the scalars that have moved, as each load moves an optimizer's step counters.

    False if any other tensor has.
    """
    addresses = [fingerprint.addresses for fingerprint in fingerprints]
    if addresses == part.addresses:
        return True
    moved = {
        (number, position)
        for number, pair in enumerate(zip(part.addresses, addresses, strict=True))
        for position, (old, new) in enumerate(zip(*pair, strict=True))
        if old != new
    }
    if not moved.issubset(part.scalars.values()):
        return False
    for name, (number, position) in part.scalars.items():
        if (number, position) in moved:
            spec, (_, dtype, layout, device, timing, _) = part.items[name]
            data = fingerprints[number].host_view(position, name)
            fingerprints[number].disown(data, part.holder)
            part.items[name] = WriteItem(spec, LocalShard(data, dtype, layout, device, timing))
    part.addresses = addresses
    return True


def _add_again(collector: Collector, part: _Part, fingerprints: Sequence[Fingerprint]) -> None:
    collector.add_items(part.items)
    for name, (number, position) in part.on_devices.items():
        spec, (_, dtype, layout, device, timing, _) = part.items[name]
        data = fingerprints[number].device_view(position)
        collector.items[name] = WriteItem(spec, LocalShard(data, dtype, layout, device, timing))
    for number, names in part.later.items():
        versions = fingerprints[number].versions(list(names))
        check = partial(_first_changed, fingerprints[number], names, versions)
        collector.request.checks.append(check)


def _first_changed(
    fingerprint: Fingerprint, names: dict[int, str], then: Sequence[int]
) -> str | None:
    versions = zip(names.values(), then, fingerprint.versions(list(names)), strict=True)
    return next((name for name, old, new in versions if old != new), None)
