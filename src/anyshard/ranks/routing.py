"""How messages travel in a large job, so that no rank connects to all others.

The ranks form rows, each of which is a host or a few. A message first goes along its sender's row,
to the rank in its receiver's column. That rank joins the row's messages for one receiver, and sends
them down the column. So a rank connects only to its row and its column.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import numpy as np

from anyshard.format.dtypes import Array

DIRECT_RANKS = 256  # up to this many, every message goes straight to its receiver
_MOST_ROWS = 512
_WIDEST_HOST = 64

Messages = Mapping[int, Array]  # flat arrays of bytes, by peer
Step = Callable[[Messages, Messages], None]  # sends the first, and receives into the second


def row_width(hosts: Sequence[int]) -> int:
    """The number of ranks in a row. 1 means that messages go directly."""
    if len(hosts) <= DIRECT_RANKS:
        return 1
    host = min(hosts.count(0), _WIDEST_HOST)
    return host * -(-len(hosts) // (host * _MOST_ROWS))


def _row(width: int, size: int, rank: int) -> range:
    first = rank - rank % width
    return range(first, min(first + width, size))


def _via(width: int, size: int, sender: int, receiver: int) -> int:
    row = _row(width, size, sender)
    return row[receiver % width % len(row)]  # the last row may be short


def possible_peers(rank: int, hosts: Sequence[int]) -> set[int]:
    """The ranks that `route` could have this one send to or receive from."""
    width, size = row_width(hosts), len(hosts)
    receivers = {other for other in range(size) if _via(width, size, rank, other) == rank}
    senders = {_via(width, size, other, rank) for other in range(size)}
    return {*_row(width, size, rank), *receivers, *senders}


def route(
    step: Step, rank: int, hosts: Sequence[int], outgoing: Messages, incoming: Messages
) -> None:
    """Collective: deliver all ranks' messages. `step` moves them between two ranks directly."""
    outgoing = {peer: data for peer, data in outgoing.items() if len(data)}
    incoming = {peer: into for peer, into in incoming.items() if len(into)}
    if (width := row_width(hosts)) == 1:
        step(outgoing, incoming)
        return
    row, via = partial(_row, width, len(hosts)), partial(_via, width, len(hosts))
    bundles: dict[int, dict[int, Array]] = {mate: {} for mate in row(rank)}
    for receiver, data in outgoing.items():
        bundles[via(rank, receiver)][receiver] = data
    arrived = send_unannounced(step, {mate: _pack(b) for mate, b in bundles.items()}, row(rank))
    parts: dict[int, list[Array]] = defaultdict(list)
    for bundle in arrived.values():
        for receiver, data in _unpack(bundle).items():
            parts[receiver].append(data)
    expected: dict[int, list[Array]] = defaultdict(list)
    for sender in sorted(incoming):
        expected[via(sender, rank)].append(incoming[sender])
    joined = {peer: np.empty(sum(map(len, each)), np.uint8) for peer, each in expected.items()}
    step({receiver: np.concatenate(each) for receiver, each in parts.items()}, joined)
    for peer, each in expected.items():
        for into, data in zip(each, _split(joined[peer], [len(one) for one in each]), strict=True):
            into[:] = data


def send_unannounced(step: Step, outgoing: Messages, senders: Sequence[int]) -> dict[int, Array]:
    """Two steps that deliver messages whose sizes the receivers do not know. Keeps their order."""
    sizes = {peer: np.empty(8, np.uint8) for peer in senders}
    step({peer: _numbers([len(data)]) for peer, data in outgoing.items()}, sizes)
    incoming = {peer: np.empty(int(size.view("<i8")[0]), np.uint8) for peer, size in sizes.items()}
    step(outgoing, incoming)
    return incoming


def table_row(receivers: Collection[int], size: int) -> bytes:
    """A rank's row in the table of who sends to whom, which has a bit for each pair."""
    bits = np.zeros(size, np.uint8)
    bits[list(receivers)] = 1
    return np.packbits(bits).tobytes()


def join_table(rows: list[bytes]) -> bytes:
    """The table, compressed, since all ranks read it. Empty if no rank sends anything."""
    table = b"".join(rows)
    return zlib.compress(table) if table.strip(b"\0") else b""


def table_column(table: bytes, rank: int, size: int) -> list[int]:
    """The ranks that send to this one."""
    rows = np.frombuffer(zlib.decompress(table), np.uint8).reshape(size, -1)
    return [int(sender) for sender in np.flatnonzero(rows[:, rank // 8] & (128 >> rank % 8))]


def _numbers(values: Sequence[int]) -> Array:
    return np.array(values, "<i8").view(np.uint8)


def _split(data: Array, sizes: Sequence[int]) -> list[Array]:
    return np.split(data, np.cumsum(sizes, dtype=np.int64))[:-1]


def _pack(messages: Messages) -> Array:
    """Their number, their receivers, their sizes, and then the messages."""
    header = _numbers([len(messages), *messages, *map(len, messages.values())])
    return np.concatenate([header, *messages.values()])


def _unpack(bundle: Array) -> dict[int, Array]:
    end = 8 + 16 * int(bundle[:8].view("<i8")[0])
    receivers, sizes = bundle[8:end].view("<i8").reshape(2, -1).tolist()
    return dict(zip(receivers, _split(bundle[end:], sizes), strict=True))
