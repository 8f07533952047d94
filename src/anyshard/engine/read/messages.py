"""Messages between ranks that go over the transport, and so cost the key-value store nothing.

All functions here run on a worker of a team that has connected, and all ranks call them.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from msgspec import msgpack

from anyshard.ranks.routing import send_unannounced
from anyshard.ranks.team import Team

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")

_FAN_OUT = 16


def send_values(
    team: Team, values: Mapping[int, T], senders: Iterable[int], kind: "TypeForm[T]"
) -> dict[int, T]:
    """Collective: send each value to its rank, and get one from each of `senders`."""
    outgoing = {
        peer: np.frombuffer(bytearray(msgpack.encode(value)), np.uint8)  # torch wants it writable
        for peer, value in values.items()
    }
    incoming = send_unannounced(team.exchange, outgoing, sorted(senders))
    decoder = msgpack.Decoder(kind)
    return {peer: decoder.decode(data.data) for peer, data in incoming.items()}


def tree_broadcast(team: Team, value: T, kind: "TypeForm[T]", root: int = 0) -> T:
    """Collective: the value that `root` gives."""
    for parent, children in reversed(list(_levels(team, root))):
        got = send_values(team, dict.fromkeys(children, value), parent, kind)
        value = got[parent[0]] if parent else value
    return value


def tree_all_reduce(team: Team, value: T, kind: "TypeForm[T]", merge: Callable[[list[T]], T]) -> T:
    """Collective: all ranks' values, merged a few at a time."""
    for parent, children in _levels(team, root=0):
        got = send_values(team, dict.fromkeys(parent, value), children, kind)
        value = merge([value, *got.values()])
    return tree_broadcast(team, value, kind)


def _levels(team: Team, root: int) -> Iterator[tuple[list[int], list[int]]]:
    """From the leaves up: this rank's parent at each level, if it has one there, and children."""
    place, stride = (team.rank - root) % team.size, 1
    while stride < team.size:
        span = stride * _FAN_OUT
        parent, children = [], []
        if place % span == 0:
            children = list(range(place + stride, min(place + span, team.size), stride))
        elif place % stride == 0:
            parent = [place - place % span]
        yield [(p + root) % team.size for p in parent], [(c + root) % team.size for c in children]
        stride = span
