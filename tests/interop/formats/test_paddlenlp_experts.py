"""Experts that each rank of PaddleNLP saved under its own numbers."""

import numpy as np
import pytest

import anyshard
from support import paddle_ranks
from support.oracle import assert_same
from support.shell import cli, error

BLOCKS, DEALT = [[0, 1], [2, 3], [4, 5]], [[0, 3], [1, 4], [5, 2]]


def job(name, path, numbers, **options):
    function = f"flex_jobs.{name}"
    return paddle_ranks.run(
        len(numbers), function, str(path), numbers, environment="paddlenlp", **options
    )


def joined(results):
    return {name: value for result in results for name, value in result.items()}


@pytest.mark.paddlenlp
@pytest.mark.parametrize(
    "config", [pytest.param("", marks=pytest.mark.exhaustive), "ignore_merge_optimizer"]
)
def test_the_live_model_numbers_them(config, tmp_path):
    saved = joined(job("save_experts", tmp_path, BLOCKS, unified_checkpoint_config=config))
    assert not np.array_equal(*(saved[f"blocks.0.experts.{n}.weight"][1] for n in (0, 2)))
    for numbers in (BLOCKS, [[0, 1, 2], [3, 4, 5]], [list(range(6))]):
        assert_same(joined(job("load_experts", tmp_path, numbers)), saved)

    assert "Numbered" in job("load_experts", tmp_path, BLOCKS, declared=False)[0]
    assert "Numbered" in job("load_experts", tmp_path, [[0, 2, 4], [1, 3, 5]])[0]
    cli("inspect", tmp_path)
    assert "global numbers" in error("convert", tmp_path, tmp_path.parent / "converted")
    assert_same(anyshard.open(tmp_path)["model/blocks.0.gate.bias"], saved["blocks.0.gate.bias"][0])

    (tmp_path / "training_args.bin").unlink()
    assert_same(joined(job("load_experts", tmp_path, [list(range(6))])), saved)


@pytest.mark.paddlenlp
def test_as_many_ranks_get_their_own_in_any_order(tmp_path):
    saved = joined(job("save_experts", tmp_path, DEALT))
    assert_same(joined(job("load_experts", tmp_path, DEALT)), saved)
    (tmp_path / "model-00002-of-00003.safetensors").unlink()  # which the index does not name
    with pytest.raises(anyshard.CorruptCheckpointError, match="lacks model-00002"):
        anyshard.open(tmp_path)


def test_the_folder_above_is_not_called_damaged():
    line = error("inspect", paddle_ranks.SAMPLES / "bf16")
    assert line.endswith("holds PaddleNLP's. Give the path of one: checkpoint")
