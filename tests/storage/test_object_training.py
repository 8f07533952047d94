"""Real ranks training against a real S3 server."""

import multiprocessing
import os
import signal
import time

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import anyshard
from anyshard import CheckpointError
from anyshard.storage import open_store
from support import clocks, s3
from support.models import build, train
from support.oracle import assert_same, gathered
from support.ranks import Ranks, run

pytestmark = pytest.mark.slow


def _train(environment, url):
    os.environ.update(environment)
    state = build("fsdp2")
    with anyshard.Checkpointer(url, keep=2) as checkpoints:
        assert checkpoints.restore(state).path is None
        for step in (1, 2, 3, 3):
            train(state, 1)
            checkpoints.save(step, state)
    return gathered(state["model"], state["optimizer"])


def _resume(environment, url):
    os.environ.update(environment)
    state = build("tp", seed=1)
    assert anyshard.Checkpointer(url).restore(state).path == f"{url}/checkpoint-3"
    return gathered(state["model"], state["optimizer"])


def test_a_run_is_replaced_pruned_and_resumed_under_another_layout(server):
    url = server.url()
    saved = run(2, _train, server.environment(), url)[0]
    assert_same(run(3, _resume, server.environment(), url)[0], saved)
    assert_same(dict(anyshard.open(f"{url}/checkpoint-3")), saved)
    keys = server.keys(url)
    assert {key.partition("/")[0] for key in keys} == {"checkpoint-2", "checkpoint-3"}
    assert sum("checkpoint-2/" in key for key in keys) == len(keys) / 2


def _reach(url, outcome):
    try:
        anyshard.open(url)
    except CheckpointError as error:
        outcome.send(str(error))


def _fork_workers(environment, url):
    os.environ.update(environment)
    state, sums = {"weights": torch.zeros(3_000_000)}, []
    data = torch.utils.data.DataLoader(range(6), 2, num_workers=1, multiprocessing_context="fork")
    with anyshard.Checkpointer(url, keep=1) as checkpoints:
        for epoch in range(3):
            checkpoints.save(epoch, state)  # the workers are forked while it is in flight
            sums.append(sum(int(batch.sum()) for batch in data))
            state["weights"] += 1
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=_reach, args=(url, theirs)).start()
    assert ours.poll(60)
    return sums, anyshard.open(url)["weights"][-1], ours.recv()


def test_forked_workers_are_harmless_and_are_told_if_they_use_the_store(server):
    ((sums, last, refusal),) = run(1, _fork_workers, server.environment(), server.url())
    assert (sums, last) == ([15, 15, 15], 2)
    assert "'spawn'" in refusal


def _save_through_faults(environment, url, victim, fault, timeout):
    """The victim reaches the store through a proxy of its own."""
    rank, target = dist.get_rank(), int(environment["AWS_ENDPOINT_URL"].rpartition(":")[2])
    state = {"own": np.full(5, rank), "n": 1}
    with s3.Proxy(target) as proxy:
        os.environ.update(proxy.environment() if rank == victim else environment)
        checkpoints = anyshard.Checkpointer(url, keep=1, timeout=timeout)
        checkpoints.save(1, state).result()
        proxy.inject(*fault)
        error = checkpoints.save(2, state | {"n": 2}).exception()
        proxy.heal()
        dist.barrier()
        after = anyshard.Checkpointer(url).restore(state).step
        checkpoints.save(3, state).result()
    return error and str(error), after


@pytest.mark.parametrize(
    ("victim", "fault", "cause"),
    [
        (1, (503, "PUT", 2), None),
        (1, (503, ""), "Injected503"),
        (0, (500, "PUT .*checkpoint-2/.*safetensors"), "Injected500"),
        (1, ("stall", "PUT"), "timed out"),
    ],
)
def test_one_ranks_store_fails_twice_always_or_stalls(server, victim, fault, cause):
    url, timeout = server.url(), 12  # a sound request must end within a fifth of it
    results = run(2, _save_through_faults, server.environment(), url, victim, fault, timeout)
    for error, after in results:
        assert error is None if cause is None else cause in error and f"rank {victim}" in error
        assert after == (1 if cause else 2)
        assert "no progress" not in (error or ""), "the store must give up before the ranks do"
    assert {key.partition("/")[0] for key in server.keys(url)} == {"checkpoint-3"}


def _hold(environment, url):
    os.environ.update(environment)
    store = open_store(url)
    with store.lock(3):
        store.put("held", b"")
        os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(CheckpointError, match="another job is writing"):
            store.child("checkpoint-1").delete("anyshard.json")


@pytest.mark.parametrize("fate", ["killed", "paused"])
def test_a_silent_holder_loses_the_lease_and_can_then_do_no_harm(server, fate):
    url = server.url()
    with Ranks(1, _hold, (server.environment(), url), backend=None) as ranks:
        holder = ranks.processes[0]
        while psutil.Process(holder.pid).status() != psutil.STATUS_STOPPED:
            assert holder.is_alive()
            time.sleep(0.02)
        assert "held" in server.keys(url)
        if fate == "killed":
            holder.kill()
        anyshard.save(f"{url}/checkpoint-1", {"n": 1}, timeout=20)
        if fate == "paused":
            os.kill(holder.pid, signal.SIGCONT)
            ranks.results()
    assert "checkpoint-1/anyshard.json" in server.keys(url)


def test_a_living_holder_keeps_the_lease_past_its_term(server, monkeypatch):
    clocks.leases_age_between_renewals(monkeypatch)
    url = server.url()
    with open_store(url).lock(3) as check:
        with pytest.raises(CheckpointError, match="another job is writing"):
            open_store(url).lock(1.3).__enter__()
        check()


@pytest.mark.parametrize("conditions", ["etag", "disabled"])
def test_the_lease_survives_a_lost_answer(server, proxy, monkeypatch, conditions):
    monkeypatch.setenv("AWS_CONDITIONAL_PUT", conditions)
    lost, url = proxy.inject("forget", "PUT .*lock", times=1), server.url()
    with open_store(url).lock(60) as check:
        check()
    assert (lost.hits, server.keys(url)) == (1, [])
