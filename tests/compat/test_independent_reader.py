"""docs/format.md is enough to write a reader: reader.py agrees with anyshard and sees damage."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from xxhash import xxh3_64_hexdigest

import anyshard

from .reader import read

SHARDED = Path(__file__).parent / "v1" / "sharded"


def bits(arrays):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(SHARDED, tmp_path / "sharded")


def test_it_equals_anyshard_bit_for_bit():
    assert bits(read(SHARDED)) == bits(dict(anyshard.open(SHARDED)))


@pytest.mark.parametrize("name", ["model/0.embed.weight", "model/0.head.weight"])
def test_the_embedding_and_its_alias_hold_the_known_numbers(name):
    expected = ((np.arange(21 * 16) * 37 % 509 + 64) / 1024).reshape(21, 16).astype(np.float32)
    np.testing.assert_array_equal(read(SHARDED)[name], expected, strict=True)


@pytest.mark.parametrize(
    ("pattern", "position"),
    [
        pytest.param("anyshard.json", -20, id="manifest"),
        pytest.param("model-00001-*.safetensors", 20, id="model header"),
        pytest.param("model-00001-*.safetensors", -1, id="model block"),
        pytest.param("state/model-00001-*.sums.json", 5, id="model sidecar"),
        pytest.param("state/rank-00001-*.safetensors", 4095, id="state header padding"),
        pytest.param("state/rank-00001-*.safetensors", 4200, id="state block"),
        pytest.param("state/rank-00000-*.safetensors", -1, id="plain value"),
        pytest.param("state/rank-00001-*.sums.json", 5, id="state sidecar"),
        pytest.param("model.safetensors.index.json", 5, id="extra"),
    ],
)
def test_a_flipped_byte_is_refused(copy, pattern, position):
    read(copy)
    (path,) = copy.glob(pattern)
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match=f"damaged: .*{path.name}"):
        read(copy)


def test_an_unknown_version_is_refused_despite_a_right_checksum(copy):
    path = copy / "anyshard.json"
    start = b'{"format":"anyshard","version":9,"checksum":"'
    rest = path.read_bytes()[len(start) + 16 :]
    path.write_bytes(start + xxh3_64_hexdigest(start + b"0" * 16 + rest).encode() + rest)
    with pytest.raises(ValueError, match="version 1"):
        read(copy)
