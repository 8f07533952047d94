"""The commands read assets that are far larger than any metadata may be."""

import random
import tracemalloc

import numpy as np
import pytest

import anyshard
from anyshard.engine.commit.folder import marker
from anyshard.format import schema
from anyshard.tools.verify import verify
from support.shell import cli, error, flip

SIZE = 48 << 20


@pytest.fixture
def saved(tmp_path, monkeypatch):
    content = random.Random(0).randbytes(SIZE)
    anyshard.save(tmp_path / "saved", {"w": np.ones(4)}, assets={"index.faiss": content})
    monkeypatch.setattr(schema, "MAX_METADATA_BYTES", 1 << 20)
    return tmp_path / "saved", content


def test_verify_checks_one_in_pieces(saved):
    folder, _ = saved
    tracemalloc.start()
    try:
        assert verify(folder).ok
        assert tracemalloc.get_traced_memory()[1] < SIZE // 2
    finally:
        tracemalloc.stop()
    flip(folder / "index.faiss")
    assert verify(folder).damaged == {"index.faiss": "it fails its checksum"}


def test_convert_copies_one_unless_it_has_changed(saved, tmp_path):
    folder, content = saved
    cli("convert", folder, tmp_path / "out")
    assert (tmp_path / "out/index.faiss").read_bytes() == content
    flip(folder / "index.faiss")
    assert "is damaged" in error("convert", folder, tmp_path / "again")
    (folder / marker("0" * 12)).write_text('["index.faiss"]')
    assert "was replaced by a later save" in error("convert", folder, tmp_path / "again")
