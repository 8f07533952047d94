"""Passing faults, and habits of servers that SeaweedFS does not have. Our stand-in plays them."""

import itertools
import json
import os
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import anyshard
from anyshard import CheckpointError
from anyshard.engine.save import plan
from anyshard.format import codecs
from anyshard.storage import TRIES, open_store
from anyshard.storage.object import lease
from anyshard.storage.object import store as object_store
from anyshard.tools.convert import convert
from support import clocks, standin
from support.oracle import assert_same, gathered
from support.ranks import run
from support.standin import StandIn, once

URL = "s3://runs/llama"
LOCK = "llama/.anyshard-lock"


@pytest.fixture
def s3(monkeypatch):
    monkeypatch.setattr(lease, "_warned", set())
    with StandIn() as server:
        yield server.confine(monkeypatch)


def _fail(status, code):
    return lambda request: request.fail(status, code)


def _reset(request):
    request.reset()


def _lose_answer(request):
    request.carry_out()
    request.reset()


def _cut(request):
    request.reply(200, "<", length=500)
    request.reset()


def _stall(request):
    request.rfile.read(1)  # until the client gives up
    request.reset()


@pytest.mark.parametrize(
    ("kind", "key", "fault"),
    [
        ("PART", "", _fail(400, "RequestTimeout")),
        ("PART", "", _reset),
        ("BEGIN", "", _cut),
        ("COMPLETE", "", _fail(200, "ServiceUnavailable")),
        ("COMPLETE", "", _fail(409, "OperationAborted")),
        ("COMPLETE", "", _lose_answer),
        ("PUT", "anyshard.json", _fail(400, "RequestTimeout")),
        ("PUT", "sums.json", _fail(409, "OperationAborted")),
        ("PUT", "lock", _reset),
        ("PUT", "lock", _lose_answer),
        pytest.param("PUT", "lock", _stall, marks=pytest.mark.slow),
        ("PUT", "lock", _fail(409, "ConditionalRequestConflict")),
        ("PUT", "lock", _fail(503, "SlowDown")),
        ("DELETE", "lock", _reset),
        ("DELETE", "lock", _lose_answer),
        ("LIST", "", _cut),
    ],
)
def test_one_fault_does_not_fail_a_save(s3, caplog, kind, key, fault):
    s3.hook = once(lambda request: request.kind == kind and key in request.key, fault)
    weights = np.arange(2_200_000, dtype=np.float32)
    anyshard.save(URL, {"weights": weights}, timeout=20 if fault is _stall else 120)
    assert (s3.hook.hits, s3.uploads, caplog.text) == (1, {}, "")
    assert LOCK not in s3.objects
    assert np.array_equal(anyshard.open(URL)["weights"], weights)


@pytest.mark.parametrize("memory", [None, 1 << 20])
def test_a_compressed_file_is_written_again_with_the_same_values(s3, memory):
    """The snapshot is compressed in place, which must not happen twice."""
    s3.hook = once(lambda request: request.kind == "PART", _fail(400, "RequestTimeout"))
    weights = np.random.default_rng(0).random(3_000_000, np.float32)
    with anyshard.Checkpointer(URL, compress="lossless", memory=memory) as checkpoints:
        for step in (1, 2):
            weights += 1
            path = checkpoints.save(step, {"weights": weights}).result()
            assert np.array_equal(anyshard.open(path)["weights"], weights)
    assert s3.hook.hits == 1


def test_an_interrupted_copy_from_a_fast_tier_is_made_again(s3, tmp_path):
    s3.hook = once(lambda request: request.kind == "PART", _fail(400, "RequestTimeout"))
    weights = np.arange(2_200_000, dtype=np.float32)
    with anyshard.Checkpointer(URL, fast=anyshard.FastTier(tmp_path)) as checkpoints:
        checkpoints.save(1, {"weights": weights})
    assert (s3.count("BEGIN"), s3.uploads) == (2, {})
    assert np.array_equal(anyshard.open(URL)["weights"], weights)


@pytest.mark.parametrize("to", ["anyshard", "hf", "torch"])
def test_one_fault_does_not_fail_a_conversion(s3, tmp_path, to):
    weights = torch.arange(2_200_000, dtype=torch.float32)
    anyshard.save(tmp_path / "source", {"model": {"weight": weights}})
    s3.hook = once(lambda request: request.kind == "PART", _fail(400, "RequestTimeout"))
    convert(str(tmp_path / "source"), f"{URL}/out", to)
    assert (s3.count("BEGIN"), s3.uploads) == (2, {})
    (found,) = anyshard.open(f"{URL}/out").values()
    assert np.array_equal(found, weights)


def test_a_half_compressed_snapshot_is_never_written(tmp_path, monkeypatch):
    """After a failure in the fast tier, the root is tried with the same snapshot."""
    real, blocks = codecs.encode, itertools.count()

    def encode(*args):
        if next(blocks) == 1:
            raise MemoryError
        return real(*args)

    monkeypatch.setattr(codecs, "encode", encode)
    fast = anyshard.FastTier(tmp_path / "fast")
    with anyshard.Checkpointer(tmp_path / "root", fast=fast, compress="lossless") as checkpoints:
        with pytest.raises(CheckpointError, match="compressing was interrupted, so nothing"):
            checkpoints.save(1, {"weights": np.ones(3_000_000, np.float32)}).result()
        assert checkpoints.steps() == []


def test_a_fault_that_stays_fails_the_save_and_leaves_nothing(s3):
    s3.hook = lambda request: request.kind == "PART" and request.fail(400, "RequestTimeout")
    with pytest.raises(CheckpointError, match="RequestTimeout"):
        anyshard.save(URL, {"weights": np.zeros(2_200_000, np.float32)})
    assert (s3.count("BEGIN"), s3.uploads, s3.objects) == (TRIES, {}, {})


def _save_sharded(environment):
    os.environ.update(environment)
    torch.manual_seed(0)
    model = fully_shard(nn.Sequential(*(nn.Linear(2200, 2200) for _ in range(3))))
    plan.MODEL_FILE_BYTES = 20_000_000  # a file for each layer, of two windows
    anyshard.save(URL, {"model": model})
    return gathered(model)


@pytest.mark.slow
def test_only_the_interrupted_model_file_is_gathered_again(s3):
    first = "model-00001-of"
    s3.hook = once(lambda r: r.kind == "BEGIN" and first in r.key, _cut)
    saved = run(2, _save_sharded, standin.environment("s3", s3.port))[0]
    assert (s3.count("BEGIN", first), s3.count("BEGIN")) == (2, 4)
    assert_same(dict(anyshard.open(URL)), saved)


def _refuse_quoted_etags(request):
    if request.kind == "PUT" and '"' in (request.headers["If-Match"] or ""):
        request.fail(412, "PreconditionFailed")


def _refuse_all_etags(request):
    if request.kind == "PUT" and request.headers["If-Match"]:
        request.fail(412, "PreconditionFailed")


def _refuse_conditions(request):
    if request.kind == "PUT" and (request.headers["If-Match"] or request.headers["If-None-Match"]):
        request.fail(501, "NotImplemented")


@pytest.mark.parametrize(
    ("habit", "warnings"),
    [(_refuse_quoted_etags, 0), (_refuse_all_etags, 1), (_refuse_conditions, 1)],
)
def test_the_lease_works_whichever_conditions_a_server_refuses(
    s3, monkeypatch, caplog, habit, warnings
):
    clocks.leases_age_by_sleeps(monkeypatch)
    s3.hook = habit
    s3.store(LOCK, b'{"name": "killed", "term": 0.1}')
    with open_store(URL).lock(60) as check:
        with pytest.raises(CheckpointError, match="another job is writing"):
            open_store(URL).lock(12).__enter__()  # longer than half of the holder's term
        check()
    anyshard.save(URL, {"n": 1})
    assert LOCK not in s3.objects
    assert caplog.text.count("does not accept conditional writes") == warnings


@pytest.mark.parametrize("left_behind", [False, True])
def test_a_lost_race_is_not_taken_for_a_server_without_conditions(s3, monkeypatch, left_behind):
    clocks.leases_age_by_sleeps(monkeypatch)
    if left_behind:
        s3.store(LOCK, b'{"name": "killed", "term": 0.1}')
    rival = b'{"name": "rival", "term": 20}'
    s3.hook = once(lambda request: request.kind == "PUT", lambda _: s3.store(LOCK, rival))
    with pytest.raises(CheckpointError, match="another job is writing"):
        open_store(URL).lock(1).__enter__()
    assert s3.objects[LOCK].data == rival


def test_a_release_that_failed_is_not_repeated_on_the_next_holder(s3):
    rival = b'{"name": "rival", "term": 20}'
    s3.hook = once(lambda r: r.kind == "DELETE", lambda r: (s3.store(LOCK, rival), r.reset()))
    with open_store(URL).lock(60):
        pass
    assert (s3.hook.hits, s3.objects[LOCK].data) == (1, rival)


@pytest.mark.slow
def test_the_lease_bears_one_write_a_second(monkeypatch):
    with StandIn("gs") as server:
        server.confine(monkeypatch)
        store = open_store("gs://runs/llama")
        for seconds in (0, 2.6):  # at once, and past half of the term
            with store.lock(15) as check:
                time.sleep(seconds)
                check()
        with open_store("gs://runs/hasty").lock(3):
            assert json.loads(server.objects["hasty/.anyshard-lock"].data)["term"] > 4
    assert any(line.status == 429 for line in server.log)
    assert any(line.kind == "DELETE" and line.status == 204 for line in server.log)


@pytest.fixture
def store(s3):
    """A store with "new" and "old", which have the same size."""
    for name in ("new", "old"):
        s3.store(f"llama/{name}", name.encode())
    return open_store(URL, timeout=15)


def _on_copy(fault):
    return lambda request: request.kind == "COPY" and fault(request)


FAILED_COPIES = [
    _fail(200, "ServiceUnavailable"),
    _fail(501, "NotImplemented"),
    pytest.param(_stall, marks=pytest.mark.slow),
]


@pytest.mark.parametrize("target", ["old", "absent"])
@pytest.mark.parametrize("fault", FAILED_COPIES)
def test_a_copy_that_fails_is_no_link(s3, store, fault, target):
    s3.hook = _on_copy(fault)
    with pytest.raises(OSError, match=r"not arrived|NotImplemented|timed out"):
        store.link("new", target)
    assert s3.count("GET") == s3.count("PUT") == 0


@pytest.mark.parametrize("fault", FAILED_COPIES)
def test_a_copy_that_fails_is_streamed_from_then_on(s3, store, fault):
    s3.hook = _on_copy(fault)
    store.copy("new", "old")
    asked = threading.Event()
    s3.hook = _on_copy(lambda _: asked.set())
    store.copy("new", "absent")
    assert s3.objects["llama/old"].data == s3.objects["llama/absent"].data == b"new"
    assert not asked.is_set()


@pytest.mark.parametrize("fault", [_fail(200, "ServiceUnavailable"), _reset, _lose_answer])
def test_one_fault_does_not_fail_a_link(s3, store, fault):
    s3.hook = once(lambda request: request.kind == "COPY", fault)
    store.link("new", "old")
    assert (s3.hook.hits, s3.objects["llama/old"].data) == (1, b"new")


def test_a_large_copy_reports_progress_and_can_be_ended(s3, store, monkeypatch):
    monkeypatch.setattr(object_store, "_COPY_BYTES", 2)
    monkeypatch.setattr(object_store, "_STEP_BYTES", 1)
    with pytest.raises(OSError, match="too large"):
        store.link("new", "absent")
    with pytest.raises(ZeroDivisionError):
        store.copy("new", "old", lambda: 1 / 0)
    assert s3.objects["llama/old"].data == b"old"
    reads = set()
    store.copy("new", "old", lambda: reads.add(s3.count("GET")))
    assert (reads, s3.objects["llama/old"].data) == ({0, 1, 2, 3}, b"new")
