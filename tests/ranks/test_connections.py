"""The connections of real ranks: how long they live, and when they cannot be made."""

import gc
import os
import resource
import signal
import time
from contextlib import suppress
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import anyshard
from anyshard.ranks import network, routing
from anyshard.ranks.hosts import NewSet
from anyshard.run.teams import form_team, operation
from support import ports
from support.ranks import run


def _state(value=0):
    model = torch.nn.Linear(8, 4, bias=False)
    model.weight.data.fill_(value + dist.get_rank())
    anyshard.declare(model, weight=anyshard.Split(0))
    return {"model": model}


def _sockets():
    found = set()
    for number in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            if (link := os.readlink(f"/proc/self/fd/{number}")).startswith("socket:"):
                found.add(link)
    return found


def _join(port, rank, size):
    """Make a job whose store is on rank 0, as without a launcher."""
    store = dist.TCPStore("127.0.0.1", port, size, rank == 0, timedelta(seconds=600))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


def _save_and_load(path, value):
    anyshard.save(path, _state(value))
    anyshard.load(path, state := _state(), share_reads=True)
    assert state["model"].weight.unique().tolist() == [value + dist.get_rank()]


def _many_calls(root):
    gc.disable()
    before = _sockets()
    with operation(team := form_team(), "test"):  # which pairs a load connects is left to chance
        team.all_to_all(dict.fromkeys(range(team.size), 0), int)
    _save_and_load(root / "one", 1)
    ours = _sockets() - before
    for value in range(3):
        _save_and_load(root / "one", value)
        with anyshard.Checkpointer(root / "run") as checkpoints:
            checkpoints.restore(_state())
            checkpoints.save_if_due(value, _state(), every=1)
    assert _sockets() - before == ours
    dist.barrier()
    dist.destroy_process_group()
    end = time.monotonic() + 20
    while _sockets() & ours and time.monotonic() < end:  # a thread may be just ending
        time.sleep(0.01)
    return len(ours), _sockets() & ours


def test_one_set_of_connections_serves_all_calls_and_closes_with_the_process_group(tmp_path):
    # The store, a listening socket, and two peers.
    assert run(3, _many_calls, tmp_path) == [(4, set())] * 3


def _through_hosts(root, variables):
    os.environ.update(variables)
    routing.row_width = lambda hosts: 2
    _save_and_load(root, 5)
    with operation(team := form_team(), "test"):
        return team.all_to_all(dict.fromkeys(range(team.size), team.rank), int)


@pytest.mark.parametrize(
    "variables",
    [
        {"GLOO_SOCKET_IFNAME": ""},
        {"GLOO_SOCKET_IFNAME": "lo,lo", "TORCH_GLOO_LAZY_INIT": "1"},
    ],
)
def test_gloo_carries_messages_through_hosts(tmp_path, variables):
    assert run(3, _through_hosts, tmp_path, variables) == [{0: 0, 1: 1, 2: 2}] * 3


def _no_such_interface(root):
    if dist.get_rank() == 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    with anyshard.Checkpointer(root / "replicated") as checkpoints:  # it needs no connections
        checkpoints.restore(state := {"model": torch.nn.ParameterList([torch.ones(2)])})
        checkpoints.save_if_due(1, state, every=1).result()
    for begin in (lambda c: c.restore(_state()), lambda c: c.save_if_due(1, _state(), every=9)):
        cure = r"rank 1 cannot listen on interface absent0\. Set GLOO_SOCKET_IFNAME"
        with pytest.raises(anyshard.CheckpointError, match=cure):
            begin(anyshard.Checkpointer(root / "sharded"))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    _save_and_load(root / "cured", 1)


def test_a_job_that_will_need_connections_fails_at_its_start(tmp_path):
    run(2, _no_such_interface, tmp_path)


def _short_of_descriptors(root, spare):
    anyshard.save(root / "warm", {"x": 1})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if dist.get_rank() == 1:
        used = len(os.listdir("/proc/self/fd"))
        resource.setrlimit(resource.RLIMIT_NOFILE, (used + spare, limits[1]))
    with pytest.raises(anyshard.CheckpointError, match=r"rank 1.*ulimit -n"):
        anyshard.save(root / "one", _state())
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    _save_and_load(root / "one", 1)


@pytest.mark.parametrize("spare", [0, 6, 12])
def test_a_rank_that_is_short_of_descriptors_says_so(tmp_path, spare):
    run(3, _short_of_descriptors, tmp_path, spare)


def _store_freezes(root, port):
    _join(port, rank := int(os.environ["RANK"]), 2)
    anyshard.save(root, {"x": 1})
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    if rank == 1:
        os.kill(pids[0], signal.SIGSTOP)
        with pytest.raises(anyshard.CheckpointError, match="no answer from the key-value store"):
            anyshard.save(root, {"x": 2}, timeout=1)
        os.kill(pids[0], signal.SIGCONT)
    dist.barrier()
    anyshard.save(root, {"x": 3})


def test_a_frozen_store_is_an_error_and_serves_again_once_it_thaws(tmp_path):
    with ports.reserved(1) as (port,):
        run(2, _store_freezes, tmp_path, port, backend=None)
    anyshard.load(tmp_path, state := {"x": 0})
    assert state == {"x": 3}


def _store_exits(port):
    _join(port, rank := int(os.environ["RANK"]), 2)
    with operation(team := form_team(timeout=100_000, lasting=True), "test"):
        pass
    dist.barrier()
    if rank == 0:
        os._exit(0)
    with pytest.raises(anyshard.CheckpointError, match="lost touch"):
        team.barrier()
    return "raised"


def test_a_store_that_has_exited_is_not_waited_for():
    with ports.reserved(1) as (port,):
        # Within less than the store's own timeout, for which it would try to connect again.
        assert run(2, _store_exits, port, backend=None, may_die=True)[1] == "raised"


def test_a_rank_on_the_stores_host_listens_where_it_reaches_another(monkeypatch):
    monkeypatch.setattr("anyshard.ranks.hosts.address_towards", lambda host: f"towards {host}")
    spread, alone = NewSet("", [], "10.0.0.2"), NewSet("", [], None)
    assert [spread.address(own) for own in ("127.0.1.1", "::1")] == ["towards 10.0.0.2"] * 2
    assert (spread.address("10.0.0.3"), alone.address("127.0.0.1")) == ("10.0.0.3", "127.0.0.1")
    assert network.is_loopback(network.address_towards("localhost"))
