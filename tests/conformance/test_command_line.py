"""Every command, on every storage."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from support import shell
from support.oracle import assert_same

from . import jobs, values


@pytest.fixture
def anyshard(storage):
    """Runs a command in a process of its own, and returns its JSON."""
    return lambda *args, status=0: storage.run(1, shell.report, *args, status=status, backend=None)[
        0
    ]


def test_ls_inspect_verify_and_diff(storage, anyshard):
    root = storage.location("run")
    storage.run(2, jobs.train, root, [1, 2])
    one, two = values.expected(1), values.expected(2)

    listed = anyshard("ls", root)["checkpoints"]
    rows = [(row["step"], row["status"], row["metrics"]["loss"]) for row in listed]
    assert rows == [(1, "committed", 0.1), (2, "committed", 0.2)]

    moments = anyshard("inspect", root, "--stats")["entries"]["moments"]
    assert tuple(moments["shape"]) == two["moments"].shape
    assert moments["stats"]["max"] == two["moments"].max()

    differences = anyshard("diff", f"{root}/checkpoint-1", root, status=1)["differences"]
    counts = {found["name"]: found["count"] for found in differences if found["name"] != "seed"}
    assert counts == {name: np.count_nonzero(one[name] != two[name]) for name in one}

    assert anyshard("verify", root)["ok"]
    checkpoint = storage.contents() / "run/checkpoint-2"
    path = values.manifest(checkpoint)["files"][1]["path"]
    shell.flip(checkpoint / path)
    storage.write(f"run/checkpoint-2/{path}", (checkpoint / path).read_bytes())
    assert [found["file"] for found in anyshard("verify", root, status=1)["damaged"]] == [path]


def test_prune(storage, anyshard):
    root = storage.location("run")
    storage.run(1, jobs.train, root, [1, 2, 3])

    anyshard("prune", root, "--keep=1", "--dry-run")
    values.assert_holds_only(storage.contents() / "run", [1, 2, 3])
    assert not anyshard("prune", root, "--keep=1")["failed"]
    values.assert_holds_only(storage.contents() / "run", [2, 3] if storage.is_write_back() else [3])


def test_convert(storage, anyshard):
    root, copy = storage.location("run"), storage.location("copy")
    storage.run(2, jobs.train, root, [1, 2])

    anyshard("convert", f"{root}/checkpoint-1", copy)
    replaced = values.named_files(storage.contents() / "copy")
    anyshard("convert", root, copy, "--overwrite")
    anyshard("convert", root, storage.location("hf"), "--to=hf")
    anyshard("convert", root, storage.location("state.pt"), "--to=torch")

    stored, expected = storage.contents(), values.expected(2)
    assert {path.name for path in stored.iterdir()} == {"run", "copy", "hf", "state.pt"}
    values.assert_whole(stored / "copy", 2)
    values.assert_replaced(stored / "copy", replaced, late=storage.is_write_back())
    weights = {name: expected[f"model/{name}"] for name in ("body.weight", "head.weight")}
    assert_same(load_file(stored / "hf/model.safetensors"), weights)
    assert_same(torch.load(stored / "state.pt", weights_only=True)["moments"], expected["moments"])
