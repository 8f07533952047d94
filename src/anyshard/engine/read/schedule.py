"""Divides the blocks that ranks read for each other into steps of bounded size.

A reader divides its work into *windows*, each of which it can hold and send at once. Many readers'
windows may have blocks for the same client. So a client divides what a window brings it into
*steps*, and all ranks take as many steps as the client that needs the most.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from anyshard.engine.read.messages import send_values, tree_all_reduce
from anyshard.engine.read.parcels import Delivery, Parcel
from anyshard.engine.read.sharing import GOLDEN, Assignment
from anyshard.ranks.team import Team

READ_BYTES = 32 << 20  # by a rank for a window
_SEND_BYTES = 64 << 20  # in a window
_RECEIVE_BYTES = 64 << 20  # in a step; no less than READ_BYTES, so that one message fits


@dataclass
class RelayStep:
    """One rank's part in one exchange. Each list is a message, and is sorted."""

    sends: dict[int, list[Parcel]] = field(default_factory=dict)
    receives: dict[int, list[Delivery]] = field(default_factory=dict)


def make_schedule(team: Team, assignment: Assignment, in_order: bool) -> list[list[RelayStep]]:
    """Collective, on a worker: the steps of each window, of which all ranks get as many.

    With `in_order`, what one reader has for one client arrives sorted.
    """
    sends = _windows(team.rank, assignment.clients, in_order)
    promises: dict[int, list[tuple[Parcel, int]]] = defaultdict(list)
    for window, messages in enumerate(sends):
        for client, parcels in messages.items():
            promises[client] += [(parcel, window) for parcel in parcels]
    numbers = {client: [window for _, window in sorted(p)] for client, p in promises.items()}
    receives: dict[int, dict[int, list[Delivery]]] = defaultdict(lambda: defaultdict(list))
    for reader, windows in send_values(team, numbers, assignment.sources, list[int]).items():
        for delivery, window in zip(assignment.sources[reader], windows, strict=True):
            receives[window][reader].append(delivery)

    turns = {window: _turns(team.rank, messages) for window, messages in receives.items()}
    needed = [0] * (1 + max(turns, default=-1))
    for window, by_reader in turns.items():
        needed[window] = 1 + max(by_reader.values())
    counts = tree_all_reduce(team, needed, list[int], _largest)
    schedule = [[RelayStep() for _ in range(count)] for count in counts]

    later: dict[int, dict[int, int]] = {reader: {} for reader in assignment.sources}
    for window, by_reader in turns.items():
        for reader, turn in by_reader.items():
            schedule[window][turn].receives[reader] = receives[window][reader]
            later[reader][window] = turn
    is_split = any(count > 1 for count in counts)
    chosen = send_values(team, later, promises, dict[int, int]) if is_split else {}
    for window, messages in enumerate(sends):
        for client, parcels in messages.items():
            turn = chosen[client][window] if is_split else 0
            schedule[window][turn].sends[client] = sorted(parcels)
    return schedule


def _windows(
    rank: int, clients: Mapping[Parcel, list[int]], in_order: bool
) -> list[dict[int, list[Parcel]]]:
    """A reader's messages in each window, by client.

    Readers begin at different parcels and clients, or all would serve the same few ranks at once.
    """
    parcels = sorted(clients)
    first = 0 if in_order else int(rank * GOLDEN % 1 * len(parcels))
    windows: list[dict[int, list[Parcel]]] = []
    read = sent = 0
    for parcel in parcels[first:] + parcels[:first]:
        read += parcel.size
        for client in sorted(clients[parcel], key=lambda client: (client < rank, client)):
            if not windows or (sent and (read > READ_BYTES or sent + parcel.size > _SEND_BYTES)):
                windows.append(defaultdict(list))
                read, sent = min(parcel.size, READ_BYTES), 0
            windows[-1][client].append(parcel)
            sent += parcel.size
    return windows


def _turns(rank: int, messages: Mapping[int, Sequence[Delivery]]) -> dict[int, int]:
    """For each reader that has parcels for a client in a window, the step to send them in."""
    turns, turn, received = {}, 0, 0
    for reader in sorted(messages, key=lambda reader: (reader < rank, reader)):
        size = sum(delivery.parcel.size for delivery in messages[reader])
        if received and received + size > _RECEIVE_BYTES:
            turn, received = turn + 1, 0
        turns[reader], received = turn, received + size
    return turns


def _largest(counts: list[list[int]]) -> list[int]:
    return [max(column) for column in zip_longest(*counts, fillvalue=0)]
