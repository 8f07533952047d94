"""A job that fits in training also fits when it saves, resumes and is exported."""

import ctypes
import re
from pathlib import Path

import pytest
import torch

import anyshard
from support.offloading import OPTIMIZERS, assert_alike, give_gradients, make, shrink_buckets, step
from support.ranks import run

MB = 1 << 20


def _resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def _growth(action):
    """How far the peak of resident memory rises above where it stands now."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    action()
    return _resident("VmHWM") - before


def build(to, size, device="cpu"):
    """One large tensor, so that it has to be cut. Its state is 12 bytes an element."""
    model = torch.nn.ParameterList(make([(size // 1024, 1024)], torch.bfloat16, device=device))
    give_gradients(model, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    return {"model": model, "optimizer": anyshard.offload(optimizer, to=to, master_weights=True)}


def _peaks(root):
    shrink_buckets(2 * MB)
    small = build(root / "scratch", 1024)  # so that code and libraries are paged in
    small["optimizer"].step()
    anyshard.load(anyshard.save(root / "small", small), small)
    state, fresh = build(root / "scratch", 12 * MB), build(root / "scratch", 12 * MB)

    def save():
        with anyshard.Checkpointer(root / "run") as checkpoints:
            checkpoints.save(1, state)
            state["optimizer"].step()

    def resume():
        anyshard.load(root / "run", fresh)
        fresh["optimizer"].step()

    peaks = {
        "first step": _growth(state["optimizer"].step),
        "save": _growth(save) - 24 * MB,  # the weights' snapshot
        "resume": _growth(resume),
        "state_dict": _growth(state["optimizer"].state_dict),
        "reload": _growth(lambda: anyshard.reload(fresh["optimizer"])),
    }
    assert_alike(fresh["optimizer"], state["optimizer"])
    return peaks


def test_the_state_is_never_resident(tmp_path):
    (peaks,) = run(1, _peaks, tmp_path, backend=None)
    assert peaks.pop("reload") > 130 * MB  # the measure does see the 144 MB when they come
    assert max(peaks.values()) < 64 * MB, peaks  # a load has 32 MB of buffers, and a tensor 48


def _gpu_growth(action):
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    action()
    torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.gpu
@pytest.mark.parametrize("folder", [False, True])
def test_the_state_is_never_on_the_gpu(folder, tmp_path):
    to, size = tmp_path / "scratch" if folder else "cpu", 128 * MB
    before = torch.cuda.memory_allocated()
    state, fresh = build(to, size, "cuda"), build(to, size, "cuda")
    assert _gpu_growth(state["optimizer"].step) < 256 * MB  # of 1536
    assert torch.cuda.memory_allocated() - before < 8 * size + MB  # two models and their gradients
    assert _gpu_growth(lambda: anyshard.save(tmp_path / "saved", state)) < 64 * MB
    assert _gpu_growth(lambda: anyshard.load(tmp_path / "saved", fresh)) < 64 * MB
    for optimizer in (state["optimizer"], fresh["optimizer"]):
        assert _gpu_growth(optimizer.step) < 256 * MB
    assert_alike(fresh["optimizer"], state["optimizer"])
    moment = next(iter(fresh["optimizer"].state.values()))["exp_avg"]
    assert moment.is_cpu and (folder or moment.is_pinned())
    assert _gpu_growth(lambda: anyshard.reload(fresh["optimizer"])) >= 12 * size


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in OPTIMIZERS), ("adamw", {"fused": True})], ids=str
)
def test_training_on_a_gpu_is_bit_identical(name, options, to):
    shapes = [(37, 29), (5,), (700,), (64, 64)]
    ours, plain = (OPTIMIZERS[name](make(shapes, device="cuda"), **options) for _ in range(2))
    step(anyshard.offload(ours, to=to), 0, 1, 2)
    step(anyshard.reload(ours), 3)
    step(plain, 0, 1, 2, 3)
    assert_alike(ours, plain)
