"""Layers and optimizers that describe themselves, and wrappers that step other tensors."""

import numpy as np
import pytest

import anyshard
from support.paddle_ranks import run

pytestmark = pytest.mark.paddle


@pytest.mark.parametrize(
    ("case", "world"),
    [
        ("layers_that_describe_themselves", 2),
        ("descriptions_that_cannot_be_used", 2),
        ("a_described_layer_under_stage_3", 2),
        ("a_plain_model_is_not_asked", 2),
        ("a_wrapper_that_steps_the_parameters", 1),
        ("wrappers_that_step_other_tensors", 1),
        ("a_wrapper_without_a_base_class", 1),
        ("masters_in_a_custom_state_dict", 1),
    ],
)
def test_case(case, world):
    run(world, f"paddle_custom.{case}")


def test_flat_and_empty_shards_move_between_one_process_and_three(tmp_path):
    def train(world, source, steps, name):
        run(world, "paddle_custom.train_uneven_shards", source, steps, str(tmp_path / name))
        return str(tmp_path / name)

    unbroken, path = anyshard.open(train(1, None, 4, "unbroken")), None
    for number, world in enumerate((1, 3, 3, 1)):
        path = train(world, path, 1, str(number))
    moved = anyshard.open(path)
    assert set(moved) == set(unbroken) and moved["model/0.flat"].shape == (4, 4, 6)
    for name in unbroken:
        if "@" not in name:
            assert np.array_equal(moved[name], unbroken[name]), name


def test_an_optimizer_that_describes_itself():
    (twin,) = run(1, "paddle_sharded.twin", True)
    run(2, "paddle_custom.an_optimizer_that_describes_itself", twin)
