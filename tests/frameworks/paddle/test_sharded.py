"""Paddle's kinds of sharding in real training, bit for bit against an unsharded twin.

Two ranks average their gradients exactly as one process does, so there training can be compared.
"""

from functools import cache

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import anyshard
from support import ranks
from support.paddle_ranks import run
from support.seeded import partners

pytestmark = pytest.mark.paddle

KINDS = ["stage2", "stage3", "split", "fusion"]
VARIANTS = ["stage1", "overlap", "split-overlap", "fusion-overlap"]
USUAL = {True: KINDS, False: ["stage2", "stage3", "split-overlap", "fusion-overlap"]}  # by `half`


def cases(usual, rare):
    return [*usual, *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in rare)]


def kinds(*usual):
    return cases(usual, [(layout,) for layout in KINDS if layout not in usual])


@cache
def twin(half, main_grad=False):
    return run(1, "paddle_sharded.twin", half, main_grad)[0]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The path of a layout's checkpoint after so many steps, checked against the twin."""

    @cache
    def folder_of(layout, half):
        folder = tmp_path_factory.mktemp(layout)
        run(2, "paddle_sharded.train_and_save", layout, half, str(folder), twin(half))
        return folder

    return lambda layout, half, steps=2: str(folder_of(layout, half) / f"{layout}-{steps}")


@pytest.mark.parametrize(
    ("layout", "half", "others"),
    cases(
        [(layout, half, 1) for half, layouts in USUAL.items() for layout in layouts],
        [(layout, half, 7) for layout in KINDS + VARIANTS for half in (False, True)],
    ),
)
def test_training_goes_on_as_the_twins_does(saved, layout, half, others):
    sources = partners(layout, USUAL[half] if others == 1 else KINDS + VARIANTS, others)
    paths = [*(saved(source, half) for source in reversed(sources)), saved(layout, half, steps=0)]
    names = run(2, "paddle_sharded.resume", layout, half, paths, twin(half))
    assert set().union(*names) == twin(half)[4].keys()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 12), nn.Linear(12, 8)
        self.experts = nn.ModuleList([nn.Linear(8, 8) for _ in range(2)])


def through_fsdp2(source, destination, expected):
    """An fp32 model, which takes the masters as its weights if there are any."""
    model = nn.Sequential(nn.Embedding(10, 8), *(Block() for _ in range(4)), nn.Linear(8, 5))
    for module in (*model[1:5], model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    anyshard.load(source, {"model": model, "optimizer": optimizer})
    for name, parameter in model.named_parameters():
        state = optimizer.state[parameter]
        assert state["step"] == 2
        for tensor, values in (
            (parameter, expected.get(f"{name}/master", expected[name])),
            (state["exp_avg"], expected[f"{name}/moment1"]),
            (state["exp_avg_sq"], expected[f"{name}/moment2"]),
        ):
            whole = tensor.full_tensor().detach().numpy()
            np.testing.assert_array_equal(whole if name == "0.weight" else whole.T, values, name)
    anyshard.save(destination, {"model": model, "optimizer": optimizer})


def _there_and_back(jobs):
    for job in jobs:
        through_fsdp2(*job)


@pytest.mark.parametrize("half", cases([True], [(False,)]))
def test_each_crosses_to_fsdp2_and_back(saved, tmp_path, half):
    expected = twin(half)[2]
    jobs = [(saved(layout, half), str(tmp_path / layout), expected) for layout in KINDS]
    ranks.run(3, _there_and_back, jobs)
    inexact = "beta"  # the powers come from the step count, and not by repeated products
    for layout, (_, crossed, _) in zip(KINDS, jobs, strict=True):
        again = str(tmp_path / f"{layout}-again")
        names = run(
            3, "paddle_sharded.pass_through", layout, half, crossed, again, expected, inexact
        )
        assert len(set().union(*names)) == 35 * (4 if half else 3)


@pytest.mark.parametrize("layout", kinds("stage2", "stage3"))
def test_bare_objects_and_fp32_gradients(layout):
    run(2, "paddle_sharded.bare_and_mixed_precision", layout, twin(True, main_grad=True))


@pytest.mark.parametrize("layout", kinds("stage3", "fusion"))
def test_a_load_of_the_weights_alone_resets_the_masters(layout):
    run(2, "paddle_sharded.weights_alone", layout, twin(True))


@pytest.mark.parametrize("layout", kinds("split"))
def test_a_checkpoint_of_the_masters_alone(layout):
    run(2, "paddle_sharded.masters_alone", layout, twin(True))


@pytest.mark.parametrize("layout", kinds("stage3", "split"))
@pytest.mark.parametrize("half", cases([True], [(False,)]))
def test_offloading_changes_no_bit(layout, half):
    run(2, "paddle_sharded.offloaded", layout, half, twin(half))


@pytest.mark.parametrize(
    ("layout", "half", "works"),
    [
        ("stage2", False, True),
        ("stage2", True, False),
        ("stage3", False, False),
        ("split-overlap", False, False),
    ],
)
def test_a_load_before_wrapping_works_or_is_refused(saved, layout, half, works):
    path = saved(layout, half)
    run(2, "paddle_sharded.loading_before_wrapping", layout, half, path, twin(half), works)


@pytest.mark.parametrize(("layout", "half"), [("stage3", False), ("stage3", True), ("split", True)])
def test_state_that_paddle_has_yet_to_apply(layout, half):
    run(2, "paddle_sharded.state_that_paddle_loaded", layout, half, twin(half))


@pytest.mark.parametrize("case", ["stage_3_while_gathered", "all_gather_in_the_forward_pass"])
def test_weights_between_all_gathers(case):
    run(2, f"paddle_sharded.{case}", twin(False))


def test_a_pipelines_weights_between_all_gathers():
    run(4, "paddle_sharded.all_gather_in_a_pipeline")


@pytest.mark.parametrize(
    "case",
    [
        "stage_3_with_frozen_and_tied_weights",
        "fused_parameters_with_other_counts",
        "fused_parameters_that_were_never_stepped",
        "a_bare_optimizer_that_is_wrapped_after_a_save",
        "paddles_own_offload",
        "freed_weights",
    ],
)
def test_case(case):
    run(2, f"paddle_sharded.{case}")
