"""A job that fits in training also fits when it saves, resumes and is exported."""

import ctypes
import re
from pathlib import Path

import torch

import anyshard
from support.offloading import assert_alike, give_gradients, make, shrink_buckets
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


def build(to, size):
    """One large tensor, so that it has to be cut. Its state is 12 bytes an element."""
    model = torch.nn.ParameterList(make([(size // 1024, 1024)], torch.bfloat16))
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
