"""A save that succeeds loads: random nested states either come back exactly, or are refused."""

import argparse
import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import io
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import anyshard
from anyshard.format import schema
from anyshard.format.limits import checked_manifest
from anyshard.format.manifest import MANIFEST, ManifestEntry, decode_manifest
from anyshard.tools.verify import verify
from support.oracle import assert_same
from support.seeded import SEED

Color = enum.Enum("Color", "RED GREEN")
Level = enum.IntEnum("Level", "LOW HIGH")
Word = enum.StrEnum("Word", {"SLASH": "a/b"})
Pair = collections.namedtuple("Pair", "left right")
Open = dataclasses.make_dataclass("Open", ["left", "right"])
Frozen = dataclasses.make_dataclass("Frozen", ["left", "right"], frozen=True, slots=True)
Text, Table, Row = type("Text", (str,), {}), type("Table", (dict,), {}), type("Row", (list,), {})

KEYS = [
    *("a", "b", "", "a/b", "@0", "%2F", "@extra", "@group", "__metadata__", "é\n", "fields"),
    *(0, -1, 2.5, None, b"x", (1, "a"), frozenset((1, 2)), Text("t"), np.str_("n"), np.int8(7)),
    *(Color.RED, Level.HIGH, Word.SLASH, Pair(1, 2), Frozen(1, 2), torch.Size([1]), torch.int8),
]
LEAVES = [
    *(float("nan"), float("-inf"), -0.0, 2**70, 1j, "\ud800", bytearray(b"a"), range(1, 9, 2)),
    *(Path("a/b"), decimal.Decimal("1.50"), datetime.timedelta(-1), datetime.time(1, 2)),
    *(np.str_(""), np.bytes_(b""), np.array([""]), np.empty((0, 2), "U3"), np.datetime64("NaT")),
    *(np.float64(1), np.bool_(True), np.zeros(2, ">f4"), np.zeros((0, 3)), np.ones((1,) * 32)),
    *(torch.tensor(3), torch.ones(2, 3).T, torch.ones(2).bfloat16(), torch.ones(2).cdouble()),
    *(torch.eye(2).to_sparse(), torch.device("cpu"), io.BytesIO(b"ab"), {Color.GREEN, 3}, *KEYS),
]


def nested(depth, leaf):
    return leaf if depth == 0 else [nested(depth - 1, leaf)]


# Each is at or beyond what a reader takes.
EDGES = [
    lambda: np.zeros((1,) * 33),
    lambda: torch.zeros((1,) * 32, dtype=torch.complex128),
    lambda: np.zeros((0, 1 << 25, 1 << 25), np.uint8),
    lambda: 10**5000,
    lambda: {torch.ones(1): 1},
    lambda: {(0, torch.ones(1))},
    lambda: {"\ud800": np.ones(1)},
    lambda: np.array([None]),
    lambda: np.zeros(1, [("a", "i4")]),
    lambda: torch.sparse_coo_tensor([[5]], [1.0], (2,), check_invariants=False),
    lambda: nested(58, float("nan")),
    lambda: nested(58, Frozen(1, (2,))),
    lambda: nested(61, np.ones(1)),
    lambda: nested(61, torch.eye(2).to_sparse()),
    lambda: nested(70, 1),
]


def value(rng, depth):
    if rng.random() < 0.01:
        return rng.choice(EDGES)()
    if depth == 0 or rng.random() < 0.3:
        return copy.deepcopy(rng.choice(LEAVES))
    items = [value(rng, depth - 1) for _ in range(rng.randrange(4))]
    two = [*items, None, None][:2]
    pairs = dict(zip(rng.sample(KEYS, len(items)), items, strict=True))
    return rng.choice(
        [
            *(items, tuple(items), collections.deque(items, 9), Row(items), [*range(300), *items]),
            *(pairs, collections.OrderedDict(pairs), collections.defaultdict(list, pairs)),
            *(Table(pairs), dict.fromkeys(range(5, 305), 1) | pairs),
            *(Pair(*two), Open(*two), Frozen(*two), SimpleNamespace(a=two[0], b=two[1])),
            argparse.Namespace(a=two[0]),
        ]
    )


class Holder:
    kinds: Color | Level | Word | Pair | Open | Frozen | Text | Table | Row  # for an empty state

    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def canonical(item):
    """With the type of every key and container, in a form that `assert_same` compares."""
    if isinstance(item, dict):
        inner = [(type(key), canonical(key), canonical(child)) for key, child in item.items()]
    elif dataclasses.is_dataclass(item):
        inner = [canonical(item.left), canonical(item.right)]
    elif isinstance(item, list | tuple | collections.deque):
        inner = [canonical(child) for child in item]
    elif isinstance(item, SimpleNamespace | argparse.Namespace | Holder):
        inner = canonical(vars(item))
    else:
        inner = item.getvalue() if isinstance(item, io.BytesIO) else item
    return type(item), inner


def blank(item):
    """Zero the tensors and change the integers, in place, so that a load has to restore them."""
    if isinstance(item, torch.Tensor | np.ndarray) and not getattr(item, "is_sparse", False):
        item[...] = (
            1 - (item == 1) * 1 if isinstance(item, torch.Tensor) else np.zeros((), item.dtype)
        )
    elif isinstance(item, dict | list):
        for key in item if isinstance(item, dict) else range(len(item)):
            item[key] = -5 if type(item[key]) is int else blank(item[key])
    elif isinstance(item, tuple | collections.deque):
        for child in item:
            blank(child)
    elif hasattr(item, "__dict__") and not isinstance(item, enum.Enum):
        blank(vars(item))
    return item


def comes_back(seed, path):
    """False if the save was refused."""

    def state():
        rng = random.Random(seed)
        return {"a": value(rng, 3), rng.choice(KEYS[1:]): value(rng, 2), "o": Holder(value(rng, 3))}

    try:
        anyshard.save(path, state())
    except anyshard.CheckpointError as error:
        assert not isinstance(error, anyshard.CorruptCheckpointError)
        assert "Error" not in str(error), "a refusal says what to do, and quotes no exception"
        assert not path.exists() or not list(path.iterdir())
        return False
    assert verify(path).ok
    for live in (blank(state()), dict.fromkeys(state()) | {"o": Holder()}):
        report = anyshard.load(path, live)
        assert not report.skipped
        assert_same(canonical(live), canonical(state()), f"the state of seed {seed}")
    return True


@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=pytest.mark.exhaustive)])
def test_a_save_that_succeeds_loads(count, tmp_path):
    seeds = range(SEED * count, (SEED + 1) * count)
    saved = sum(comes_back(seed, tmp_path / str(seed)) for seed in seeds)
    print(f"{saved} of {count} came back, and the rest were refused at the save")
    assert saved > 0.7 * count


@pytest.mark.parametrize(
    ("edge", "words"),
    [
        (0, "x has 33 dimensions"),
        (1, "x has 32 dimensions, and a checkpoint can hold 31"),
        (2, r"x has the shape .* 2\^48"),
        (3, "x holds an integer of more than"),
        (5, "x has a tensor as a key or in a set"),
        (6, "is not valid Unicode"),
        (9, "x is a sparse tensor with invalid indices"),
    ],
)
def test_a_refused_save_prunes_nothing(edge, words, tmp_path):
    with anyshard.Checkpointer(tmp_path, keep=1) as checkpoints:
        checkpoints.save(1, {"at": 1})
        with pytest.raises(anyshard.CheckpointError, match=words):
            checkpoints.save(2, {"at": 2, "x": EDGES[edge]()})
        assert checkpoints.steps() == [1]


def test_too_much_metadata_is_not_committed(tmp_path, monkeypatch):
    monkeypatch.setattr(schema, "MAX_METADATA_BYTES", 8192)
    anyshard.save(tmp_path, {"at": 1})
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(anyshard.CheckpointError, match="describing the 60 entries takes"):
        anyshard.save(tmp_path, {f"{i:0200}": np.ones(1) for i in range(60)})
    assert sorted(tmp_path.rglob("*")) == before
    anyshard.load(tmp_path, live := {"at": 0})
    assert live == {"at": 1}


@pytest.mark.parametrize("layout", ["csr", "csc", "bsr", "bsc"])
def test_compressed_sparse_tensors(layout, tmp_path):
    dense = torch.eye(4) * torch.arange(4)
    saved = getattr(dense, f"to_sparse_{layout}")(*[(2, 2)] * layout.startswith("b"))
    anyshard.save(tmp_path, {"t": saved, "in": [saved]})
    anyshard.load(tmp_path, live := {"t": None, "in": None})
    for got in (live["t"], live["in"][0]):
        assert got.layout == saved.layout
        assert_same(got.to_dense(), dense)


def test_one_tensor_in_a_long_list_adds_one_entry(tmp_path):
    def size(name, items):
        anyshard.save(tmp_path / name, {"x": items})
        return sum(file.stat().st_size for file in (tmp_path / name).rglob("*.*"))

    assert size("b", [np.ones(1), *range(5000)]) < 1.1 * size("a", [*range(5000)])
    live = [np.zeros(1), *[0] * 5000]
    anyshard.load(tmp_path / "b", {"x": live})
    assert_same(live, [np.ones(1), *range(5000)])
    for items, words in (
        (live[:-1], "state lacks x/5000"),
        ([*live, 0], "checkpoint lacks x/5001"),
    ):
        with pytest.raises(anyshard.StateMismatchError, match=words):
            anyshard.load(tmp_path / "b", {"x": items})


def test_a_manifest_that_a_load_would_refuse_is_not_committed(tmp_path):
    anyshard.save(tmp_path, {"x": np.ones(1)})
    manifest = decode_manifest((tmp_path / MANIFEST).read_bytes(), MANIFEST)
    assert checked_manifest(manifest) == (tmp_path / MANIFEST).read_bytes()
    loose_tie = {"y": ManifestEntry("float64", (1,), alias="absent")}
    for change in ({"step": -1}, {"copies": {"../a": 0}}, {"tensors": loose_tie}):
        with pytest.raises(anyshard.CheckpointError, match="no load would accept"):
            checked_manifest(replace(manifest, **change))
