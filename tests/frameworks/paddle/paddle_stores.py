"""Cases for Paddle's key-value stores and the transport over them. Each runs on two ranks."""

import mmap
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import paddle.distributed as dist
from paddle import nn
from paddle_cases import raises

import anyshard
from anyshard.frameworks.paddle import private
from anyshard.frameworks.paddle.communicator import communicator_of
from anyshard.run.saver import Saver
from anyshard.run.trainers import PathSaver


def _no_delay(address):
    """TCP_NODELAY of each of this process's connections to the address."""
    port, tcp = int(address.rpartition(":")[2]), (socket.AF_INET, socket.SOCK_STREAM)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with (
            suppress(OSError),
            socket.fromfd(descriptor, *tcp) as copy,
        ):
            if copy.getpeername()[1] == port:
                yield copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def _connected(comm, name):
    def swap(mine):
        comm.put(f"{name}/{comm.rank}", mine)
        while not comm.has(theirs := f"{name}/{1 - comm.rank}"):
            time.sleep(0.001)
        return comm.get([theirs])[0]

    transport = comm.listen(name, "127.0.0.1")
    transport.connect(1 - comm.rank, swap, 60)
    return transport


def transfers():
    dist.init_parallel_env()
    rank, comm = dist.get_rank(), communicator_of(None)
    key = f"key-{rank}"
    assert not comm.has(key)
    comm.put(key, b"\0\xff\0")
    assert comm.has(key) and comm.get([key]) == [b"\0\xff\0"]
    comm.delete(key)
    assert not comm.has(key)

    assert set(_no_delay(os.environ["PADDLE_MASTER"])) == {1}, "Nagle's algorithm is on"

    transport = _connected(comm, "test")
    sent = [np.random.default_rng(r).integers(0, 256, (3 << 20) + 5, np.uint8) for r in (0, 1)]
    into = np.empty_like(sent[0])
    for _ in range(2):
        sending = transport.send(1 - rank, sent[rank])
        transport.receive(1 - rank, into)()
        sending()
        assert np.array_equal(into, sent[1 - rank])
    threading.Timer(0.1, transport.abort).start()
    with raises(anyshard.CheckpointError, "abandoned"):
        transport.receive(1 - rank, into)()


def the_stores_get_no_new_keys():
    keys, real = set(), private.tcp_store

    class Noting:
        def __init__(self, *arguments):
            self._store = real(*arguments)

        def __getattr__(self, name):
            return lambda key, *rest: keys.add(key) or getattr(self._store, name)(key, *rest)

    private.tcp_store = Noting
    dist.init_parallel_env()
    model, counts = nn.Linear(64, 2, bias_attr=False), []
    anyshard.declare(model, weight=anyshard.Split(1))
    with anyshard.Checkpointer("run", keep=1) as checkpoints:
        for number in range(16):
            checkpoints.save(number, {"model": model}).result()
            anyshard.save("one", {"model": model})
            anyshard.load("one", {"model": model}, share_reads=True)
            counts.append(len(keys))
    # Which keys a call touches depends a little on timing.
    assert counts[-1] - counts[3] < 12, counts


def no_store_is_made_beside_training(need):
    """Making one is not safe while another thread calls Paddle."""
    made, real, training = [], private.tcp_store, threading.Event()
    private.tcp_store = lambda *arguments: made.append(training.is_set()) or real(*arguments)
    commit = Saver._commit
    Saver._commit = lambda *arguments: training.wait(60) and commit(*arguments)
    dist.init_parallel_env()
    model = nn.Linear(64, 2, weight_attr=nn.initializer.Constant(1), bias_attr=False)
    if need == "weights":
        anyshard.declare(model, weight=anyshard.Split(1))
    root, replicas = (f"disk-{dist.get_rank()}", 2) if need == "replicas" else ("run", 1)
    with anyshard.Checkpointer(root, replicas=replicas) as checkpoints:
        checkpoints.save(1, {"model": model})
        training.set()
    # The job's store; and if they are needed, this rank's mailbox and the other's.
    assert made == [False] * (1 if need == "nothing" else 3)


def a_trainer_makes_its_stores_before_training():
    made, real = [], private.tcp_store
    private.tcp_store = lambda *arguments: made.append(arguments) or real(*arguments)
    dist.init_parallel_env()
    model, saver = nn.Linear(64, 2, bias_attr=False), PathSaver()
    anyshard.declare(model, weight=anyshard.Split(1))
    saver.prepare({"model": model})
    before = len(made)
    saver.save("run/checkpoint-1", 1, {"model": model})
    saver.close()
    assert before == len(made) == 3


def the_stores_reuse_their_memory():
    dist.init_parallel_env()
    rank, comm, resident = dist.get_rank(), communicator_of(None), []
    sent, into = np.empty(4 << 20, np.uint8), np.empty(4 << 20, np.uint8)
    for number in range(25):
        transport, key = _connected(comm, f"team-{number}"), f"{number}/{rank}"
        sent[:] = 2 * number + rank
        sending = transport.send(1 - rank, sent)
        transport.receive(1 - rank, into)()
        sending()
        comm.put(key, sent.tobytes())
        assert (into == 2 * number + 1 - rank).all() and comm.get([key]) == [sent.tobytes()]
        comm.delete(key)
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE)
    assert resident[-1] - resident[4] < 8 * sent.nbytes, resident  # 20 messages came meanwhile
