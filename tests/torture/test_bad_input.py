"""A short, seeded cut of `make fuzz`, and the stated limits."""

import json
import os
import re

import numpy as np
import pytest
import xxhash

import anyshard
from anyshard import CheckpointError, CorruptCheckpointError
from anyshard.format import schema, values
from anyshard.format.manifest import seal
from torture import fuzz


@pytest.mark.slow
def test_mangled_checkpoints_raise_only_our_error():
    tally = fuzz.through_the_api(range(48), seed=0)
    assert tally.broken == []
    assert tally.counts["refused"] > 20
    assert tally.counts["accepted"] > 20


def test_mangled_values_and_headers_raise_only_our_error():
    tally = fuzz.parsers_alone(500, seed=0)
    assert tally.broken == []
    assert tally.counts["refused"] > 500


@pytest.mark.slow
def test_mangled_mappings_raise_only_our_error():
    tally = fuzz.mappings(100, seed=0)
    assert tally.broken == []
    assert tally.counts["refused"] > 200


@pytest.fixture
def manifest(tmp_path):
    for step in (1, 2):
        anyshard.save(tmp_path / f"checkpoint-{step}", {"x": np.full(4, step)})
    return tmp_path / "checkpoint-2" / "anyshard.json"


def test_a_newer_format_is_refused_and_neither_passed_over_nor_pruned(tmp_path, manifest):
    text = b'{"format":"anyshard","version":99,"checksum":"%s","all":"different"}\n'
    future = text % xxhash.xxh3_64_hexdigest(text % (b"0" * 16)).encode()
    manifest.write_bytes(future)
    state = {"x": np.zeros(4, int)}
    for call in (
        lambda: anyshard.open(manifest.parent),
        lambda: anyshard.load(manifest.parent, state),
        lambda: anyshard.Checkpointer(tmp_path).restore(state),
        lambda: anyshard.Checkpointer(tmp_path, keep=1).save(2, state).result(),
    ):
        with pytest.raises(CheckpointError, match=r"version 99.*Upgrade anyshard") as caught:
            call()
        assert not isinstance(caught.value, CorruptCheckpointError)
    assert manifest.read_bytes() == future
    assert not state["x"].any()


def test_oversized_metadata_is_refused_unread(tmp_path, manifest):
    size = schema.MAX_METADATA_BYTES + 1
    bare = tmp_path / "bare" / "model.safetensors"
    bare.parent.mkdir()
    bare.write_bytes(size.to_bytes(8, "little") + b"{")
    for path in (manifest, bare):
        os.truncate(path, 1 << 40)  # sparse, and far more than could be read
        with pytest.raises(
            CorruptCheckpointError, match=f"{re.escape(path.name)}.*exceed the limit"
        ):
            anyshard.open(path.parent)


@pytest.mark.parametrize(
    ("place", "value"),
    [
        (("files", 0, "sidecar", "size"), schema.MAX_METADATA_BYTES + 1),
        (("files", 0, "path"), "../checkpoint-1/anyshard.json"),
        (("tensors", "x", "shape"), [1] * 33),
        (("tensors", "x", "shape"), [1 << 24, 1 + (1 << 24)]),
        (("world_size",), 1 + (1 << 24)),
    ],
)
def test_a_sealed_manifest_beyond_a_limit_is_refused(manifest, place, value):
    node = tree = json.loads(manifest.read_bytes())
    del tree["format"], tree["version"], tree["checksum"]
    for key in place[:-1]:
        node = node[key]
    node[place[-1]] = value
    manifest.write_bytes(seal(json.dumps(tree).encode()))
    with pytest.raises(CorruptCheckpointError, match=r"anyshard\.json is damaged"):
        anyshard.open(manifest.parent)


def test_bottomless_nesting_in_a_manifest_is_refused(manifest):
    manifest.write_bytes(seal(b'{"unknown":' + b"[" * 10**6))
    with pytest.raises(CorruptCheckpointError, match=r"anyshard\.json is damaged"):
        anyshard.open(manifest.parent)


def _nested(depth):
    return json.loads("[" * depth + "]" * depth)


def test_values_nest_up_to_the_limit(tmp_path):
    state = {"deep": None}
    anyshard.save(tmp_path / "a", {"deep": _nested(values.MAX_DEPTH)})
    anyshard.load(tmp_path / "a", state)
    assert state["deep"] == _nested(values.MAX_DEPTH)
    with pytest.raises(CheckpointError, match="nested more than 64"):
        anyshard.save(tmp_path / "b", {"deep": _nested(values.MAX_DEPTH + 2)})
    for depth in (values.MAX_DEPTH + 2, 10**6):
        with pytest.raises(CorruptCheckpointError, match="deep is not a valid value"):
            values.decode(b"[" * depth + b"]" * depth, "deep")


@pytest.mark.parametrize("kind", ["link out", "loop", "pipe", "folder"])
def test_a_file_that_is_no_file_is_damage(tmp_path, manifest, kind):
    (file,) = manifest.parent.glob("state/*.safetensors")
    file.rename(tmp_path / "outside")
    {
        "link out": lambda: file.symlink_to(tmp_path / "outside"),
        "loop": lambda: file.symlink_to(file),
        "pipe": lambda: os.mkfifo(file),
        "folder": file.mkdir,
    }[kind]()
    with pytest.raises(CorruptCheckpointError, match=file.name):
        anyshard.load(manifest.parent, {"x": np.zeros(4, int)})
    assert anyshard.Checkpointer(tmp_path).restore({"x": np.zeros(4, int)}).step == 1
