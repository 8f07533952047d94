"""Brings what all disks hold to rank 0, which decides for them.

A manifest is the same on every disk. So a leader tells only which checkpoints it has, and which of
their files. A checkpoint's description travels only if rank 0's own disk lacks it, and then once.
"""

import zlib
from collections.abc import Callable, Collection
from typing import NamedTuple, TypeVar

from anyshard.engine.commit.catalog import CheckpointInfo, merge_disks
from anyshard.format.lineage import Lineage
from anyshard.ranks.team import Team

R = TypeVar("R", bound=tuple[object, ...])

_Key = tuple[str, str, bool]  # `CheckpointInfo.key`


class DiskReport(NamedTuple):
    """What a leader has found on its disk. Other ranks have an empty one."""

    checkpoints: list[CheckpointInfo] = []  # noqa: RUF012
    write_back: bool = False
    note: Lineage | None = None


class RootReport(NamedTuple):
    """What the disks hold between them. Checkpoints come newest first."""

    checkpoints: list[CheckpointInfo]
    write_back: bool  # on any disk
    notes: list[Lineage]

    @staticmethod
    def of_one(disk: DiskReport) -> "RootReport":
        notes = [] if disk.note is None else [disk.note]
        return RootReport(merge_disks([disk.checkpoints]), disk.write_back, notes)


class _Brief(NamedTuple):
    """A `DiskReport` as it travels."""

    present: dict[_Key, bytes]  # compressed, since it has bits for all other disks' files too
    write_back: bool
    note: Lineage | None


def decide_for_disks(
    team: Team, mine: DiskReport, decide: Callable[[RootReport], R], result: type[R]
) -> R:
    """Collective: what rank 0 decides, given all disks' reports. As a rule it takes one round."""
    known = {info.key: info for info in mine.checkpoints}
    briefs: list[_Brief] = []

    def decide_or_ask(everyones: list[_Brief]) -> tuple[R | None, dict[_Key, int]]:
        briefs.extend(everyones)
        ask = {k: rank for rank, one in enumerate(briefs) for k in one.present if k not in known}
        return None if ask else decide(_merge(briefs, known)), ask

    def decide_with(answers: list[list[CheckpointInfo]]) -> R:
        known.update((info.key, info) for infos in answers for info in infos)
        return decide(_merge(briefs, known))

    present = {key: zlib.compress(info.present, 1) for key, info in known.items()}
    decision, asked = team.all_reduce(
        _Brief(present, mine.write_back, mine.note),
        _Brief,
        decide_or_ask,
        tuple[result | None, dict[_Key, int]],  # type: ignore[valid-type]
    )
    if decision is not None:
        return decision
    answer = [known[key] for key, rank in asked.items() if rank == team.rank]
    return team.all_reduce(answer, list[CheckpointInfo], decide_with, result)


def _merge(briefs: Collection[_Brief], known: dict[_Key, CheckpointInfo]) -> RootReport:
    bits, disks = dict.fromkeys(known, 0), dict.fromkeys(known, 0)
    for brief in briefs:
        for key, present in brief.present.items():
            size = len(known[key].present)
            bits[key] |= int.from_bytes(zlib.decompress(present)[:size], "little")
            disks[key] += 1
    checkpoints = [
        info._replace(present=bits[key].to_bytes(len(info.present), "little"), disks=disks[key])
        for key, info in known.items()
    ]
    notes = [brief.note for brief in briefs if brief.note is not None]
    return RootReport(merge_disks([checkpoints]), any(one.write_back for one in briefs), notes)
