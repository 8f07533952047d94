"""The transport between threads, on whose strictness the engine's tests rely."""

import numpy as np
import pytest

from support.inprocess import Hub, InProcessTransport


def connect(hub, name="t"):
    return [InProcessTransport(hub, name, rank, connected={0, 1, 2}) for rank in range(3)]


def test_messages_arrive_in_order_for_each_pair_and_transport():
    hub = Hub()
    ours, other = connect(hub), connect(hub, "other")
    into = np.zeros((3, 2), np.uint8)
    other[0].send(2, np.full(2, 9, np.uint8))
    transfers = [
        ours[2].receive(1, into[0]),
        ours[0].send(2, np.full(2, 1, np.uint8)),
        ours[0].send(2, np.full(2, 2, np.uint8)),
        ours[1].send(2, np.full(2, 3, np.uint8)),
        ours[2].receive(0, into[1]),
        ours[2].receive(0, into[2]),
    ]
    for wait in transfers:
        wait()
    assert into.tolist() == [[3, 3], [1, 1], [2, 2]]


def test_a_send_is_not_buffered():
    first, second, _ = connect(Hub())
    data, into = np.zeros(1, np.uint8), np.zeros(1, np.uint8)
    first.send(1, data)
    data[0] = 7
    second.receive(0, into)()
    assert into[0] == 7


def test_sizes_must_match():
    first, second, _ = connect(Hub())
    first.send(1, np.zeros(1, np.uint8))
    with pytest.raises(ValueError):
        second.receive(0, np.zeros(2, np.uint8))


def test_an_abort_fails_the_transfers_of_that_rank_only():
    first, second, third = connect(Hub())
    byte = np.zeros(1, np.uint8)
    failing = [first.send(1, byte), third.receive(0, byte)]
    apart = second.send(2, byte)
    first.abort()
    for wait in [*failing, second.send(0, byte)]:
        with pytest.raises(ConnectionError):
            wait()
    third.receive(1, byte)()
    apart()
