"""Decides which rank reads each block for the others, so that few ranks open a file.

No rank could hold all ranks' requests. So each file has a *coordinator*, which ranks work out for
themselves and which can read the file. It gets the requests for that file alone, and chooses its
*readers*. If those requests would be too many, each cohort of neighbouring ranks has a coordinator.
"""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from math import ceil
from typing import NamedTuple

from anyshard.engine.read.blocks import BATCH_BYTES
from anyshard.engine.read.messages import send_values
from anyshard.engine.read.parcels import Delivery, Parcel
from anyshard.ranks.team import Team

GOLDEN = (5**0.5 - 1) / 2  # its multiples, modulo 1, are spread evenly however many there are

_LEAST_COHORT = 32
_FEW_READERS = 4
# A cohort asks at most so many times what one rank wants of all files together:
_COHORT_PARCELS = 32
_COHORT_BYTES = 16
_COHORT_BYTES_UNAIDED = 4  # if the cohort lacks the file, so that its coordinator sends it all
_SMALL_PARCELS, _SMALL_BYTES = 1024, 16 << 20  # a rank that wants less counts as wanting this
_READER_BYTES = 2  # a file gets another reader where one would send so many times the mean
_ALONE = -1  # in place of a reader: nobody else wants the parcel

# For each copy of a file, the ranks that can read it.
Holders = Sequence[Sequence[int]]
# What a rank wants of each file, by coordinator.
Asks = Mapping[int, Mapping[str, Sequence[Delivery]]]


class FileRequest(NamedTuple):
    """What one rank wants of one file."""

    path: str
    parcels: list[Parcel]
    can_read: bool  # whether it has the file, and would read for others


class Assignment(NamedTuple):
    """What one rank gets from others, and reads for them. Both may include the rank itself."""

    sources: dict[int, list[Delivery]]  # by reader, sorted
    clients: dict[Parcel, list[int]]


class _Reply(NamedTuple):
    """A coordinator's answer to one rank."""

    readers: list[int]  # for each parcel of its requests
    work: list[tuple[Parcel, list[int]]]  # what it is to read, and for whom


def choose_coordinators(
    rank: int,
    files: Mapping[str, Sequence[Delivery]],
    holders: Callable[[str], Holders],
    can_read: Callable[[str], bool],
) -> dict[str, int]:
    """A coordinator for each file that some rank has, taking this rank's wants as typical."""
    sizes = {
        path: sum(delivery.parcel.size for delivery in deliveries)
        for path, deliveries in files.items()
    }
    all_bytes = max(sum(sizes.values()), _SMALL_BYTES)
    all_parcels = max(sum(map(len, files.values())), _SMALL_PARCELS)
    chosen = {}
    for path, deliveries in files.items():
        if disks := holders(path):
            times = _COHORT_BYTES if can_read(path) else _COHORT_BYTES_UNAIDED
            most = min(
                times * all_bytes // max(sizes[path], 1),
                _COHORT_PARCELS * all_parcels // len(deliveries),
            )
            # A power of two, so that ranks which want about as much agree on it.
            cohort = rank >> (max(most, _LEAST_COHORT).bit_length() - 1)
            disk, within = divmod(_position(path, cohort) * len(disks), 1)
            chosen[path] = _pick(disks[int(disk)], within)
    return chosen


def assign_readers(
    team: Team,
    asks: Asks,
    can_read: Callable[[str], bool],
    askers: Sequence[int],
    mean_bytes: float,
) -> Assignment:
    """Collective, on a worker: ask coordinators for each file's parcels, and answer the `askers`.

    A parcel that no other rank wants, and that this one is to read, is left out of the result.
    """
    mine = {
        coordinator: [
            FileRequest(path, [delivery.parcel for delivery in deliveries], can_read(path))
            for path, deliveries in files.items()
        ]
        for coordinator, files in asks.items()
    }
    replies = _coordinate(team.rank, send_values(team, mine, askers, list[FileRequest]), mean_bytes)
    own_work = [] if team.rank in askers else replies.pop(team.rank).work
    answers = send_values(team, replies, asks, _Reply)

    found = Assignment(sources=defaultdict(list), clients=defaultdict(list))
    for coordinator, answer in answers.items():
        deliveries = (delivery for of_file in asks[coordinator].values() for delivery in of_file)
        for delivery, reader in zip(deliveries, answer.readers, strict=True):
            if reader != _ALONE:
                found.sources[reader].append(delivery)
    for work in (own_work, *(answer.work for answer in answers.values())):
        for parcel, clients in work:
            found.clients[parcel] += clients
    for from_reader in found.sources.values():
        from_reader.sort(key=lambda delivery: delivery.parcel)
    return found


def _coordinate(
    rank: int, requests: Mapping[int, list[FileRequest]], mean_bytes: float
) -> dict[int, _Reply]:
    """A reply to each rank that has asked, and one to the coordinator itself."""
    clients: dict[str, dict[Parcel, list[int]]] = defaultdict(lambda: defaultdict(list))
    able: dict[str, set[int]] = defaultdict(set)
    for client, files in requests.items():
        for request in files:
            for parcel in request.parcels:
                clients[request.path][parcel].append(client)
            if request.can_read:
                able[request.path].add(client)
    replies = {client: _Reply(readers=[], work=[]) for client in (*requests, rank)}
    readers: dict[Parcel, int] = {}
    for path, of_file in clients.items():
        if able[path]:
            readers |= _choose_readers(path, of_file, able[path], _READER_BYTES * mean_bytes)
        else:
            readers |= dict.fromkeys(of_file, rank)
        for parcel, wanted_by in of_file.items():
            if wanted_by == [readers[parcel]] and readers[parcel] in able[path]:
                readers[parcel] = _ALONE
            else:
                replies[readers[parcel]].work.append((parcel, wanted_by))
    for client, files in requests.items():
        replies[client].readers.extend(readers[p] for request in files for p in request.parcels)
    return replies


def _choose_readers(
    path: str, clients: Mapping[Parcel, list[int]], able: set[int], most_bytes: float
) -> dict[Parcel, int]:
    """For each parcel of a file, one of the ranks that are `able` to read it."""
    stripes = ceil(sum(parcel.size for parcel in clients) / BATCH_BYTES)
    readers = {}
    if len(able) <= _FEW_READERS and stripes > 1:  # all may open it, so none reads what it can skip
        for parcel, wanted_by in clients.items():
            choices = sorted(able.intersection(wanted_by) or able)
            turn = int(_position(path) * len(choices)) + parcel.offset // BATCH_BYTES
            readers[parcel] = choices[turn % len(choices)]
        return readers
    sent = sum(parcel.size * len(wanted_by) for parcel, wanted_by in clients.items())
    count = max(1, min(stripes, ceil(sent / max(most_bytes, 1))))
    runs: dict[int, list[Parcel]] = defaultdict(list)
    before = 0
    for parcel in sorted(clients):
        runs[before * count // max(sent, 1)].append(parcel)
        before += parcel.size * len(clients[parcel])
    for number, run in runs.items():
        wants = Counter(rank for parcel in run for rank in clients[parcel] if rank in able)
        most = max(wants.values(), default=0)
        choices = sorted([rank for rank, wanted in wants.items() if 2 * wanted >= most] or able)
        readers |= dict.fromkeys(run, _pick(choices, (_position(path) + number / count) % 1))
    return readers


def _position(path: str, cohort: int = 0) -> float:
    """From 0 to 1. Unlike a hash, it keeps apart the files that are numbered in sequence."""
    number = re.search(r"\d{1,9}", path)
    rest = path if number is None else path[: number.start()] + path[number.end() :]
    start = zlib.crc32(rest.encode(errors="replace")) / 2**32
    return float((start + GOLDEN * int(number[0] if number else 0) + 2**0.5 * cohort) % 1)


def _pick(ranks: Sequence[int], position: float) -> int:
    return ranks[int(position * len(ranks))]
