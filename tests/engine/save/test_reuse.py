"""Frozen weights on remote storage, and where they cannot be linked."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import anyshard
from anyshard.engine.save import reuse
from anyshard.storage.local import LocalStore
from support.oracle import assert_same, gathered
from support.ranks import run
from support.standin import StandIn, once

URL = "s3://runs/llama"
FROZEN_BYTES = 4 * 800 * 800


@pytest.fixture
def s3(monkeypatch):
    with StandIn() as server:
        yield server.confine(monkeypatch)


def _model(frozen=1):
    torch.manual_seed(0)
    layers = [nn.Linear(800, 800, bias=False).requires_grad_(False) for _ in range(frozen)]
    return nn.Sequential(*layers, nn.Linear(3, 3))


def _frozen_key(s3, step):
    keys = [key for key in s3.objects if f"checkpoint-{step}/" in key]
    return max(keys, key=lambda key: len(s3.objects[key].data))


def _save(s3, checkpoints, step, model):
    """How many times the frozen bytes went up and down. The checkpoint is checked afterwards."""
    s3.log.clear()
    model[-1].weight.data += 1
    path = checkpoints.save(step, {"model": model}).result()
    up, down = sum(line.received for line in s3.log), sum(line.sent for line in s3.log)
    assert_same(dict(anyshard.open(path)), gathered(model))
    return round(up / FROZEN_BYTES, 1), round(down / FROZEN_BYTES, 1)


def test_a_job_uploads_frozen_weights_once_and_never_downloads_them(s3):
    model = _model()
    for steps in ((1, 2, 2, 3), (4, 5)):
        with anyshard.Checkpointer(URL, keep=1) as checkpoints:
            moved = [_save(s3, checkpoints, step, model) for step in steps]
        assert moved == [(1, 0)] + [(0, 0)] * (len(steps) - 1)


@pytest.mark.parametrize("when", ["between saves", "during the copy"])
def test_a_file_that_has_changed_is_not_taken_over(s3, caplog, when):
    model = _model()
    with anyshard.Checkpointer(URL, keep=1) as checkpoints:
        _save(s3, checkpoints, 1, model)
        key = _frozen_key(s3, 1)

        def damage(_=None):
            s3.store(key, s3.objects[key].data[:-3] + b"rot")

        if when == "between saves":
            damage()
        else:
            s3.hook = once(lambda request: request.source == key, damage)
        assert [_save(s3, checkpoints, step, model) for step in (2, 3)] == [(1, 0), (0, 0)]
    assert caplog.text.count("has changed") == 1


@pytest.mark.parametrize(
    "answer",
    [
        (501, "NotImplemented"),
        (200, "ServiceUnavailable"),
        pytest.param(None, marks=pytest.mark.slow),
    ],
)
def test_a_refused_or_slow_copy_is_not_asked_for_at_every_save(s3, monkeypatch, caplog, answer):
    monkeypatch.setattr(reuse, "_PAUSE", 2)
    model, asked = _model(), []

    def serve(request):
        if request.kind == "COPY":
            asked.append(step)
            if answer is None:
                request.rfile.read(1)  # until the client gives up
            request.fail(*answer or (500, "TooLate"))

    s3.hook = serve
    with anyshard.Checkpointer(URL, keep=1, timeout=20) as checkpoints:
        for step in (1, 2, 3, 4):
            assert _save(s3, checkpoints, step, model) == (1, 0)
        s3.hook = lambda request: None
        assert _save(s3, checkpoints, 5, model) == (0, 0)
    assert set(asked) == {2}
    assert caplog.text.count("cannot be linked") == 1


def test_a_network_mount_links_what_this_job_wrote_and_nobody_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalStore, "remote", True)
    monkeypatch.setattr(reuse, "copy_files", lambda *_: pytest.fail("the files were read back"))
    model, links = _model(), []
    with anyshard.Checkpointer(tmp_path, keep=2) as checkpoints:
        for step in range(1, 7):  # pruning changes the inode, but not the bytes
            path = checkpoints.save(step, {"model": model}).result()
            assert_same(dict(anyshard.open(path)), gathered(model))
            frozen = max(tmp_path.glob(f"checkpoint-{step}/model-*"), key=os.path.getsize)
            links.append(frozen.stat().st_nlink)
            if step == 4:
                with frozen.open("r+b") as file:
                    file.seek(50_000)
                    file.write(b"rot")
    assert links == [1, 2, 2, 2, 1, 2]


def _link_fails(root):
    """Rank 1 links its file but not the sidecar, and rank 0 links both."""
    real = LocalStore.link

    def link(store, source, path):
        if dist.get_rank() == 1 and path.endswith(".json"):
            raise OSError(31, "Too many links")
        real(store, source, path)

    model = fully_shard(_model(frozen=2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalStore, "link", link)
        with anyshard.Checkpointer(root, timeout=60) as checkpoints:
            for step in (1, 2, 3):
                checkpoints.save(step, {"model": model}).result()
    return gathered(model)


@pytest.mark.slow
def test_a_link_that_fails_on_one_rank_makes_all_write(tmp_path):
    saved = run(2, _link_fails, tmp_path)[0]
    assert {path.stat().st_nlink for path in tmp_path.rglob("*.*")} == {1}
    for step in (1, 2, 3):
        assert_same(dict(anyshard.open(tmp_path / f"checkpoint-{step}")), saved)
