"""Messages in the key-value store: long ones, their deletion, and sessions."""

import random

import pytest

from anyshard.ranks import keyvalue
from anyshard.ranks.keyvalue import KeyValueClient
from support.inprocess import InProcessCommunicator
from support.threads import Fault, Job

PART = 8


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(keyvalue, "_PART_BYTES", PART)


def client(job, rank, session="s"):
    keys = KeyValueClient(job.watched(InProcessCommunicator(job.hub, rank, job.size), rank, "kv"))
    keys.session = session
    return keys


@pytest.mark.parametrize("size", [0, 1, PART - 1, PART, PART + 1, 2 * PART, 5 * PART + 3])
def test_a_message_arrives_whole_and_its_sender_can_erase_it(size):
    job, data = Job(2), random.Random(size).randbytes(size)
    clients = client(job, 0), client(job, 1)
    clients[0].post("m", data)
    assert max(map(len, job.hub.values.values())) <= PART + 2
    assert clients[1].read(["m"]) == [data]
    clients[0].erase("m")
    assert not job.hub.values


@pytest.mark.parametrize("at", range(3))
def test_a_message_does_not_exist_until_all_its_parts_do(at):
    job = Job(2, faults=[Fault(0, "fail", at)])
    with pytest.raises(OSError):
        client(job, 0).post("m", bytes(3 * PART))
    assert not client(job, 1).has("m")


def test_short_messages_are_read_in_one_call():
    job = Job(2)
    for name in "abc":
        client(job, 0).post(name, name.encode())
    assert client(job, 1).read(["c", "a", "b"]) == [b"c", b"a", b"b"]
    assert [name for rank, name, _ in job.calls if rank == 1] == ["kv.get"]


def test_sessions_share_nothing():
    job = Job(2)
    old, new = client(job, 0, "old"), client(job, 0, "new")
    old.post("m", b"x")
    assert (old.count("n", 2), old.count("n", 3), old.count("n")) == (2, 5, 5)
    assert not new.has("m") and new.count("n") == 0
