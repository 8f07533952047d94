"""Long bytes, strings and lists cost about their size, and are stored as they always were."""

import base64
import io
import json
import random
import tracemalloc

import numpy as np
import pytest
import torch

import anyshard
from anyshard.format import jsontext, values
from support.shell import cli, files, report

SIZE = 24 << 20
AWKWARD = ['{"":0}', "NaN", '"bytes":', "\\", '"', "\n", "é", "\U0001f600", "\ud800 ", "abc"]


def random_value(chance, depth=0):
    """A value, and its JSON as docs/format.md gives it."""
    kind = chance.choice(["str", "bytes", "bytearray", *["list", "dict"] * 2 * (depth < 3)])
    length = chance.choice([0, 3, 200, jsontext.LONG, 1500])
    if kind == "str":
        text = "".join(chance.choices(chance.choice([AWKWARD, ["a"]]), k=length))
        return text, text
    if kind in ("bytes", "bytearray"):
        data = chance.randbytes(length)
        return data if kind == "bytes" else bytearray(data), {kind: base64.b64encode(data).decode()}
    items = [random_value(chance, depth + 1) for _ in range(chance.randrange(4))]
    if kind == "list":
        return [value for value, _ in items], [tree for _, tree in items]
    keyed = {str(i) * chance.choice([1, 600]): item for i, item in enumerate(items)}
    pairs = [[key, tree] for key, (_, tree) in keyed.items()]
    return {key: value for key, (value, _) in keyed.items()}, {"dict": pairs}


def test_the_bytes_are_those_of_plain_json(monkeypatch):
    monkeypatch.setattr(jsontext, "_PIECE", 12 * 7)
    monkeypatch.setattr(jsontext, "_LARGE", 0)
    for seed in range(200):
        value, tree = random_value(random.Random(seed))
        encoded = json.dumps(tree, separators=(",", ":")).encode()
        assert values.encode(value, "x") == encoded
        assert repr(values.decode(encoded, "x")) == repr(value)


@pytest.mark.parametrize("filling", [b"a", b'\\"'])
def test_a_long_string_that_never_ends_is_damage(filling):
    with pytest.raises(anyshard.CorruptCheckpointError, match="not a valid value"):
        values.decode(b'"' + filling * (2 << 20), "x")


def peak_of(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


LARGE = {
    "bytes": lambda data: data,
    "bytearray": bytearray,
    "stream": io.BytesIO,
    "nested": lambda data: {"a": [np.ones(2), (data,)]},
    "many": lambda data: [data[at : at + 8192] for at in range(0, len(data), 8192)],
    "text": lambda data: data[: len(data) // 2].hex(),
}


@pytest.mark.parametrize("kind", LARGE)
def test_a_large_value_is_in_memory_once_as_it_is_stored(tmp_path, kind):
    anyshard.save(tmp_path / "first", {"x": 1})  # which imports
    state = {"x": LARGE[kind](random.Random(0).randbytes(SIZE))}
    stored, slack = SIZE * 4 // 3, 10 << 20
    with anyshard.Checkpointer(tmp_path / "run") as run:
        assert peak_of(lambda: [run.save(n, state).result() for n in (1, 2)]) < stored + slack
    loaded = {"x": None}
    assert peak_of(lambda: anyshard.load(tmp_path / "run", loaded)) < SIZE + stored + slack
    if kind == "stream":
        assert loaded["x"].getvalue() == state["x"].getvalue()
    elif kind == "nested":
        assert loaded["x"]["a"][1] == state["x"]["a"][1]
    else:
        assert type(loaded["x"]) is type(state["x"]) and loaded == state


def test_inspect_shortens_long_bytes(tmp_path):
    anyshard.save(tmp_path, {"x": b"begin" + bytes(1 << 20) + b"end"})
    text = cli("inspect", tmp_path).stdout
    assert "b'begin" in text and "end'" in text


@pytest.mark.parametrize("writer", ["save", "convert"])
def test_one_tensor_does_not_multiply_the_cost_of_a_long_list(tmp_path, writer):
    sizes = []
    for name, extra in (("without", []), ("with", [torch.ones(1)])):
        state = {"x": [*range(5000), *extra], "step": 1}
        if writer == "save":
            anyshard.save(tmp_path / name, state)
        else:
            torch.save(state, tmp_path / "state.pt")
            cli("convert", tmp_path / "state.pt", tmp_path / name)
        sizes.append(sum(len(data or b"") for data in files(tmp_path / name).values()))
    assert sizes[1] < 1.2 * sizes[0]
    assert len(report("inspect", tmp_path / "with")["entries"]) == 3
    for path in {tmp_path / "with", *tmp_path.glob("*.pt")}:
        for live in (None, [*[0] * 5000, torch.zeros(1)]):
            anyshard.load(path, loaded := {"x": live})
            assert loaded["x"] == state["x"]


class Counter:
    def __init__(self, count):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_objects_in_another_tools_long_list_get_their_state(tmp_path):
    saved = [Counter(count).state_dict() for count in range(300)]
    torch.save({"x": [*saved, torch.ones(1)], "step": 1}, tmp_path / "state.pt")
    live = [Counter(None) for _ in saved]
    anyshard.load(tmp_path / "state.pt", {"x": [*live, torch.zeros(1)]})
    assert [counter.count for counter in live] == list(range(300))


def test_long_values_may_change_as_soon_as_a_save_returns(tmp_path):
    data = random.Random(0).randbytes((3 << 20) + 1)
    state = {"array": bytearray(data), "stream": io.BytesIO(data), "step": 1}
    with anyshard.Checkpointer(tmp_path) as run:
        run.save(1, state)
        state["array"][-9:] = bytes(9)
        state["stream"].getbuffer()[-9:] = bytes(9)
    anyshard.load(tmp_path, loaded := dict.fromkeys(state))
    assert loaded["array"] == data and loaded["stream"].getvalue() == data
