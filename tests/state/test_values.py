"""Plain values, tensors of every kind, and objects, in one process."""

import argparse
import collections
import datetime
import logging
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import anyshard
from anyshard.format.dtypes import widens
from anyshard.frameworks.torch.tensors import NAMES
from support.oracle import assert_same

VALUES = {
    "none": None,
    "tuple": (1, (2.5, "x"), ()),
    "empty": {},
    "keys": {1: "int", "1": "str", (1, 2): "tuple", "a.b": 1, "a/b": 2, "@x%": 3, None: 4},
    "sets": [{1, 2}, frozenset("ab")],
    "floats": [float("inf"), -0.0, float("nan"), 5e-324, 1j],
    "big": 2**200,
    "bytes": [b"\x00\xff", bytearray(b"a")],
    "text": "é\n\ud800",
    "counter": collections.Counter({3: 1}),
    "ordered": collections.OrderedDict(b=1, a=2),
    "default": collections.defaultdict(list, a=[1]),
    "deque": collections.deque([1], 5),
    "misc": [Path("a/b"), range(3), datetime.date(2020, 1, 2), argparse.Namespace(lr=1)],
    "numpy": [np.float32(1.5), np.array(["a", "bc"]), np.arange(3, dtype=">i4")],
    "torch": [torch.bfloat16, torch.Size([2]), torch.device("cpu")],
    "mixed": {"t": torch.arange(3), 7: (np.ones((2, 0)), "x"), "s": torch.eye(3).to_sparse()},
    "a/b": 1,
    5: 2,
}


def test_values_keep_their_types_through_two_round_trips(tmp_path):
    state = VALUES
    for name in "ab":
        anyshard.save(tmp_path / name, state)
        state = dict.fromkeys(VALUES)
        anyshard.load(tmp_path / name, state)
        assert_same(state, VALUES)
    assert state["deque"].maxlen == 5
    assert state["default"].default_factory is list


def test_containers_are_loaded_in_place_but_never_merged(tmp_path):
    anyshard.save(tmp_path, {"progress": {"a": [1], "b": [2]}})
    shared = []
    progress = {"a": shared, "b": shared, "stale": 0}
    anyshard.load(tmp_path, {"progress": progress})
    assert progress == {"a": [1], "b": [2]}


@pytest.mark.parametrize("compress", [None, "lossless"])
def test_every_dtype_keeps_every_bit(compress, tmp_path):
    generator = torch.Generator().manual_seed(0)

    def noise(dtype):
        top = 2 if dtype is torch.bool else 256
        return torch.randint(top, (9, 11 * dtype.itemsize), generator=generator).byte().view(dtype)

    saved = {name: noise(dtype) for dtype, name in NAMES.items()}
    assert {"bfloat16", "float8_e4m3fn", "complex128"} <= saved.keys()
    anyshard.save(tmp_path, saved, compress=compress)
    for state in ({name: noise(t.dtype) for name, t in saved.items()}, dict.fromkeys(saved)):
        anyshard.load(tmp_path, state)
        assert_same(state, saved)
    assert len(load_file(next(tmp_path.glob("state/*.safetensors")))) == len(saved)


def test_strided_tensors_over_many_blocks(tmp_path):
    saved = {
        "t": torch.randn(700, 1100).T,
        "s": torch.randn(9, 9)[::2, 1::3],
        "e": torch.ones(1).expand(4),
    }
    anyshard.save(tmp_path, saved)
    state = {"t": torch.zeros(1100, 1400)[:, ::2], "s": torch.zeros(3, 5).T, "e": torch.zeros(4)}
    before = dict(state)
    anyshard.load(tmp_path, state)
    assert_same(before, saved)


def test_a_saved_tensor_can_still_be_resized(tmp_path):
    tensor = torch.zeros(2)
    anyshard.save(tmp_path, {"t": tensor})
    assert tensor.resize_(1000).numel() == 1000


def test_widening_is_free_and_narrowing_needs_cast(tmp_path):
    value = torch.randn(50)
    anyshard.save(tmp_path, {"t": value})
    wide, narrow = {"t": torch.zeros(50).double()}, {"t": torch.zeros(50).bfloat16()}
    anyshard.load(tmp_path, wide)
    with pytest.raises(anyshard.StateMismatchError, match=r"t would lose precision.*cast=True"):
        anyshard.load(tmp_path, narrow)
    anyshard.load(tmp_path, narrow, cast=True)
    assert_same([wide["t"], narrow["t"]], [value.double(), value.bfloat16()])


@pytest.mark.parametrize(
    ("source", "target", "free"),
    [
        ("bfloat16", "float32", True),
        ("bfloat16", "float16", False),
        ("float16", "bfloat16", False),
        ("float8_e4m3fn", "bfloat16", True),
        ("int64", "float64", False),
        ("int32", "float32", False),
        ("int8", "uint16", False),
        ("uint8", "int16", True),
        ("float32", "int64", False),
        ("complex64", "float64", False),
    ],
)
def test_what_counts_as_widening(source, target, free):
    assert widens(source, target) == free


class Lazy:
    def __init__(self, state=None):
        self.state = state or {}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_an_object_whose_state_starts_empty_or_different(tmp_path):
    saved = {"queue": [torch.randn(3), torch.randn(2)], "n": 2, "mean": np.ones(2)}
    anyshard.save(tmp_path, {"object": Lazy(saved)})
    zero = torch.zeros(3)
    for target in (Lazy(), Lazy({"queue": [zero, zero, zero], "old": 1})):
        anyshard.load(tmp_path, {"object": target})
        assert_same(target.state, saved)


def test_generators_continue(tmp_path):
    state = {
        "rng": anyshard.RNG(),
        "own": [torch.Generator(), np.random.default_rng(), random.Random()],
    }

    def draw():
        own = state["own"]
        ours = [torch.rand(1, generator=own[0]).item(), own[1].random(), own[2].random()]
        return [*ours, torch.rand(1).item(), np.random.randn(), random.gauss()]

    draw()
    anyshard.save(tmp_path, state)
    expected = draw()
    anyshard.load(tmp_path, state)
    assert draw() == expected


def test_what_cannot_be_stored_is_named_and_nothing_is_written(tmp_path):
    loop = []
    loop.append(loop)
    for value, text in ((object(), "x/y holds a builtins.object"), (loop, "contains itself")):
        with pytest.raises(anyshard.CheckpointError, match=text):
            anyshard.save(tmp_path / "c", {"x": {"y": value, "t": torch.ones(1)}})
    with pytest.raises(anyshard.CheckpointError, match="to_empty"):
        anyshard.save(tmp_path / "c", {"x": torch.ones(1, device="meta")})
    assert not list(tmp_path.iterdir())


def test_pieces_join_and_must_tile(tmp_path):
    whole = np.arange(12.0).reshape(3, 4)
    anyshard.save(tmp_path / "a", {"x": whole})
    run, box = np.zeros(9), np.zeros((2, 2))
    anyshard.load(tmp_path / "a", {"x": anyshard.Piece(run, shape=(3, 4), start=5)})
    anyshard.load(tmp_path / "a", {"x": anyshard.Piece(box, shape=(3, 4), offset=(1, 1))})
    assert run.tolist() == [5, 6, 7, 8, 9, 10, 11, 0, 0]
    assert box.tolist() == [[5, 6], [9, 10]]
    with pytest.raises(anyshard.StateMismatchError, match=r"pieces of x.*gap"):
        anyshard.save(tmp_path / "b", {"x": anyshard.Piece(box, shape=(3, 4), offset=(1, 1))})


def test_one_log_line_for_each_save_and_load(tmp_path, caplog):
    caplog.set_level(logging.INFO, "anyshard")
    with anyshard.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {"x": np.ones(500_000)})
        checkpoints.restore({"x": None})
    saved, loaded = caplog.messages
    assert all(text in saved for text in ("checkpoint-1", " MB", "blocked for", "durable after"))
    assert "4 MB" in loaded


def test_open_and_save_import_no_framework(tmp_path):
    anyshard.save(tmp_path / "a", {"x": torch.ones(2).bfloat16()})
    code = (
        "import anyshard, sys; x = anyshard.open('a')['x']; anyshard.save('b', {'x': x, "
        "'rng': anyshard.RNG()}); print(x.dtype, x.sum(), 'torch' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, timeout=60
    )
    assert done.stdout.split() == [b"bfloat16", b"2", b"False"], done.stderr
