"""Released checkpoints of transformers models load, convert, and follow docs/format.md."""

import json
from pathlib import Path

import pytest

import anyshard
from anyshard.tools.convert import convert
from support.architecture_sweep import model_files
from support.oracle import assert_same, gathered

from .model_specimens import build
from .reader import read

pytestmark = pytest.mark.parametrize(
    "specimen", ["v1/stacked", "v1/renamed", "v2/experts", "v2/rearranged", "v3/experts"]
)
HERE = Path(__file__).parent


def test_it_loads_under_the_names_of_memory(specimen):
    folder = HERE / specimen
    assert f"v{json.loads((folder / 'anyshard.json').read_text())['version']}" == folder.parent.name
    model, expected = build(folder.name, filled=False), gathered(build(folder.name))
    anyshard.load(folder, {"model": model})
    assert_same(gathered(model), expected)
    assert_same(read(folder), expected)


@pytest.mark.parametrize("to", ["anyshard", "hf"])
def test_it_converts_to_the_tensors_of_save_pretrained(specimen, to, tmp_path):
    convert(str(HERE / specimen), str(tmp_path / "converted"), to)
    build(Path(specimen).name).save_pretrained(tmp_path / "stock")
    assert_same(model_files(tmp_path / "converted"), model_files(tmp_path / "stock"))
