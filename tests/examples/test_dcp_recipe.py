"""The recipe resumes on other ranks, also from and over what it saved with real DCP."""

import runpy
from pathlib import Path

import pytest
import torch.distributed.checkpoint as real

from support import ranks

RECIPE = Path(__file__).parents[2] / "examples" / "dcp_recipe.py"


def _train(runs):
    train = runpy.run_path(str(RECIPE))["train"]
    ours, losses = train.__globals__["dcp"], []
    for uses_real, *arguments in runs:
        train.__globals__["dcp"] = real if uses_real else ours
        losses.append(train(*arguments))
    return losses


@pytest.mark.filterwarnings("ignore")
def test_the_recipe_resumes_on_other_ranks(tmp_path):
    ours, real_, moved, unbroken = (tmp_path / name for name in "abcd")
    runs = [(False, ours, 3, False), (True, real_, 3, False), (True, moved, 3, False)]
    whole = ranks.run(2, _train, [*runs, (True, unbroken, 9, False)])[0][-1]
    runs = [(False, ours, 6, True), (True, real_, 6, True), (False, moved, 6, True)]
    resumed, control, from_dcp, again = ranks.run(3, _train, [*runs, (False, moved, 9, True)])[0]
    assert resumed == control == from_dcp
    assert resumed + again == pytest.approx(whole[3:], rel=1e-4)
    assert (ours / "model.safetensors.index.json").exists()
    assert not [*moved.glob("*.distcp"), *moved.glob(".metadata")]
