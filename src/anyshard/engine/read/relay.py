"""Ranks read blocks for each other: to share reads, or because only they have the file.

Each server goes through what is asked of it in file order, a bounded amount a round. Sends are
posted before any receive is waited for, so no round can deadlock. Receivers check what they get.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from anyshard.engine.read.blocks import BATCH_BYTES, Block, BlockReader, Extent, batches
from anyshard.format.dtypes import Array
from anyshard.ranks.team import Team
from anyshard.ranks.watchdog import worker_tasks

_READ_BYTES = 32 << 20
_SEND_BYTES = 64 << 20
_ABSENT, _READ, _FAILING = range(3)  # a failing store is no proof of damage


def relay(team: Team, reader: BlockReader, asks: Mapping[int, Sequence[Block]]) -> None:
    """Collective: get each sorted list of blocks from its rank, which may be this one.

    A block that its rank cannot deliver is left with a `problem`.
    """
    team.connect()
    asked = team.all_to_all({peer: [b.extent for b in asks[peer]] for peer in asks}, list[Extent])
    clients: dict[Extent, list[int]] = defaultdict(list)
    for client, extents in asked.items():
        for extent in extents:
            clients[extent].append(client)
    rounds = _rounds(clients)
    counts = {client: [0] * len(rounds) for client in asked}
    for number, extents in enumerate(rounds):
        for client in (client for extent in extents for client in clients[extent]):
            counts[client][number] += 1
    promised = team.all_to_all(counts, list[int])
    queues = {peer: iter(blocks) for peer, blocks in asks.items()}
    errors: list[Exception] = []
    down: list[OSError] = []  # once the store has failed, it is not tried for every other batch

    def accept(peer: int, blocks: list[Block], message: Array) -> None:
        at = 0
        for block, status in zip(blocks, message[-len(blocks) :].tolist(), strict=True):
            failed = f"rank {peer} cannot read it"
            block.problem = OSError(f"{failed} now") if status == _FAILING else failed
            try:
                if status == _READ:
                    block.accept(message[at : at + block.extent.size])
            except Exception as error:  # peers still depend on our part in the later rounds
                errors.append(error)
            at += block.extent.size

    def exchange(number: int, data: dict[Extent, Array | None]) -> None:
        with team.abort_on_error():
            parts: dict[int, list[Extent]] = defaultdict(list)
            for extent in data:
                for client in clients[extent]:
                    parts[client].append(extent)
            packed = {key: _pack(key, data, bool(down)) for key in set(map(tuple, parts.values()))}
            messages = {client: packed[tuple(extents)] for client, extents in parts.items()}
            due = {
                peer: [next(queues[peer]) for _ in range(schedule[number])]
                for peer, schedule in promised.items()
                if number < len(schedule) and schedule[number]
            }
            sizes = {peer: sum(b.extent.size + 1 for b in due[peer]) for peer in due}
            incoming = {peer: np.empty(size, np.uint8) for peer, size in sizes.items()}
            team.exchange(messages, incoming)
            for peer, blocks in due.items():
                accept(peer, blocks, incoming[peer])

    def read(into: dict[Extent, Array | None], batch: Sequence[Extent]) -> None:
        buffers = [np.empty(extent.size, np.uint8) for extent in batch]
        try:
            problem = down[0] if down else reader.read(batch[0], buffers)
            if problem is None:
                into.update(zip(batch, buffers, strict=True))
            elif isinstance(problem, OSError):
                down.append(problem)
        except Exception as error:
            errors.append(error)
        team.watchdog.tick()

    # Each round's exchange runs beside the reading of the next one.
    data: dict[Extent, Array | None] = {}
    for number in range(-1, max([len(rounds), *map(len, promised.values())])):
        extents = rounds[number + 1] if number + 1 < len(rounds) else []
        coming: dict[Extent, Array | None] = dict.fromkeys(extents)
        reads = (extents[batch] for batch in batches(extents))
        tasks = worker_tasks(partial(read, coming), reads, _READ_BYTES // BATCH_BYTES)
        if number >= 0:
            tasks.append(partial(exchange, number, data))
        team.run(tasks, "reading for other ranks")
        data = coming
    if errors:
        raise errors[0]


def _rounds(clients: Mapping[Extent, list[int]]) -> list[list[Extent]]:
    """Divide the extents so that no round reads or sends more than its limit."""
    rounds: list[list[Extent]] = []
    read = sent = 0
    for extent in sorted(clients):
        copies = extent.size * len(clients[extent])
        if not rounds or read + extent.size > _READ_BYTES or sent + copies > _SEND_BYTES:
            rounds.append([])
            read = sent = 0
        rounds[-1].append(extent)
        read, sent = read + extent.size, sent + copies
    return rounds


def _pack(extents: Sequence[Extent], data: Mapping[Extent, Array | None], down: bool) -> Array:
    """The blocks, then the status of each."""
    found = [data[extent] for extent in extents]
    blocks = [
        np.zeros(e.size, np.uint8) if d is None else d for e, d in zip(extents, found, strict=True)
    ]
    statuses = [_READ if d is not None else _FAILING if down else _ABSENT for d in found]
    return np.concatenate([*blocks, np.array(statuses, np.uint8)])
