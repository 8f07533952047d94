"""Once a load has raised, whatever it left running must not reach the live tensors."""

import os
import signal
import threading
import time
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import anyshard
from anyshard.engine.read import gate, relay
from anyshard.engine.read.blocks import Block
from anyshard.engine.shards import Device
from anyshard.format import codecs
from anyshard.ranks.team import Team
from anyshard.run.loading import LoadOptions, load_newest
from anyshard.run.sources import resolve
from anyshard.state.restore import plan
from anyshard.storage.local.files import FileReader
from support import threads

COUNT = 50_000
DEADLINE = 60
OPTIONS = LoadOptions(
    strict=True, cast=False, rename=None, transpose=None, share_reads=True, only=None
)


@contextmanager
def stalled(monkeypatch, owner, method, when, give_up):
    """Calls of a method stall within the block, and have run to their end after it."""
    real, wake, stuck = getattr(owner, method), threading.Event(), []

    def stall(*args):
        if when(*args) and not wake.is_set():
            stuck.append(threading.current_thread())
            give_up()
            wake.wait(DEADLINE)
        return real(*args)

    monkeypatch.setattr(owner, method, stall)
    try:
        yield wake
    finally:
        wake.set()
    end = time.monotonic() + DEADLINE
    while set(stuck) & set(threading.enumerate()):  # a `join` that met Ctrl-C never waits again
        assert time.monotonic() < end
        time.sleep(0.01)
    assert stuck


def hurry(team):
    """The timeout is short only once the stall is reached, however slow the machine is."""
    team.watchdog.timeout = threads.SHORT


def load(team, path, state):
    with team.together("load"):
        load_newest(team, resolve(team, path), state, OPTIONS)


def is_data(reader, offset, buffers):
    return sum(map(len, buffers)) >= 4 * COUNT


def write(folder, kind):
    ones = np.ones(COUNT, np.float32)
    if kind == "anyshard":
        anyshard.save(folder / kind, filled(1))
    elif kind == "safetensors":
        save_file({"w": ones}, folder / kind)
    else:
        torch.save({"w": torch.from_numpy(ones)}, folder / kind)
    return folder / kind


def filled(number, dtype=torch.float32):
    module = torch.nn.Module()
    module.register_buffer("w", torch.full((COUNT,), number, dtype=dtype))
    return {"model": module}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", ["anyshard", "safetensors", "torch"])
def test_a_read_that_timed_out(tmp_path, monkeypatch, kind, dtype):
    path, state, team = write(tmp_path, kind), filled(0, dtype), Team()
    with (
        stalled(monkeypatch, FileReader, "read_into", is_data, lambda: hurry(team)),
        pytest.raises(anyshard.CheckpointError, match="no progress"),
    ):
        load(team, path, state)
    assert not state["model"].w.any()


def test_a_read_that_was_interrupted(tmp_path, monkeypatch):
    path, state = write(tmp_path, "anyshard"), filled(0)

    def interrupt():
        os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with (
            stalled(monkeypatch, FileReader, "read_into", is_data, interrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            anyshard.load(path, state)
    finally:
        signal.signal(signal.SIGINT, before)
    assert not state["model"].w.any()


def test_a_block_that_was_being_decoded(tmp_path, monkeypatch):
    live, team = np.zeros(COUNT), Team()
    anyshard.save(tmp_path, {"w": np.ones(COUNT)}, compress="lossless")
    with (
        stalled(monkeypatch, codecs, "decode", lambda *_: True, lambda: hurry(team)),
        pytest.raises(anyshard.CheckpointError, match="no progress"),
    ):
        load(team, tmp_path, {"w": live})
    assert not live.any()


def test_a_block_from_another_rank(tmp_path, monkeypatch):
    """Both ranks have the block from the one that read it. One gives up, and so ends the other."""
    anyshard.save(tmp_path, {"w": np.ones(COUNT)})
    job, lives, relayed = threads.Job(2), [np.zeros(COUNT), np.zeros(COUNT)], []
    pack, both = relay._pack, threading.Barrier(2, action=lambda: hurry(job.teams[0]))
    monkeypatch.setattr(relay, "_pack", lambda *args: relayed.extend(args[0]) or pack(*args))

    def is_relayed(block, data):
        return len(data) == 8 * COUNT and block.extent in relayed

    def rank(team):
        with pytest.raises(anyshard.CheckpointError):
            load(team, tmp_path, {"w": lives[team.rank]})
        ended.wait(DEADLINE)

    with stalled(monkeypatch, Block, "accept", is_relayed, lambda: both.wait(DEADLINE)) as wake:
        ended = threading.Barrier(2, action=wake.set)
        job.results(rank)
    assert not np.any(lives)


def test_a_write_that_is_being_refused_does_not_count_as_stuck(monkeypatch):
    """Else the load would end without waiting for the copies that it has queued on a device."""
    closed, seen = gate.WriteGate(), []
    assert closed.close(timeout=1)
    monkeypatch.setattr(closed, "__exit__", lambda: seen.append(closed.is_stuck))
    with pytest.raises(anyshard.CheckpointError, match="has ended"):
        closed.__enter__()
    assert seen == [False]


def wait_briefly(team):
    hurry(team)
    gate.wait_for_earlier_loads(team)


def test_a_copy_that_a_device_has_begun_is_reported_and_never_overtaken(tmp_path, monkeypatch):
    anyshard.save(tmp_path / "first", {"w": np.full(8, 1, np.float32)})
    anyshard.save(tmp_path / "second", {"w": np.full(8, 2, np.float64)})
    state, team = {"w": np.zeros(8)}, Team()  # wider than the first, so that it is uploaded
    with stalled(monkeypatch, Device, "upload", lambda *_: True, lambda: hurry(team)):
        with pytest.raises(anyshard.CheckpointError, match="may yet change the state"):
            load(team, tmp_path / "first", state)
        with (
            mock.patch.object(plan, "wait_for_earlier_loads", wait_briefly),
            pytest.raises(anyshard.CheckpointError, match="that an earlier load began"),
        ):
            anyshard.load(tmp_path / "second", state)
    anyshard.load(tmp_path / "second", state)
    assert (state["w"] == 2).all()
