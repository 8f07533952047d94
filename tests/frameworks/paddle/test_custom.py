"""Layers and optimizers that describe themselves, and wrappers that step other tensors."""

import pytest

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


def test_an_optimizer_that_describes_itself():
    (twin,) = run(1, "paddle_sharded.twin", True)
    run(2, "paddle_custom.an_optimizer_that_describes_itself", twin)
