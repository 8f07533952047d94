"""The Paddle front end's features, and a plain model that crosses to PyTorch and back."""

import re

import numpy as np
import pytest
import torch
from paddle_ranks import ROOT, run

import anyshard

pytestmark = pytest.mark.engines


@pytest.mark.parametrize(
    ("case", "world"),
    [
        ("every_optimizer", 1),
        ("groups_follow_names", 1),
        ("state_that_set_state_dict_put_aside", 1),
        ("scaler_tensors_and_generators", 1),
        ("masters", 1),
        ("refusals", 1),
        ("the_accelerator_path", 1),
        ("private_api", 1),
        ("ranks_that_differ", 2),
        ("transfers", 2),
    ],
)
def test_case(case, world):
    run(world, f"paddle_cases.{case}")


def test_the_docs_run():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/paddle.md").read_text(), re.DOTALL)
    assert blocks
    run(1, "paddle_cases.documentation", blocks)


def torch_state(seed, optimizer=torch.optim.AdamW):
    torch.manual_seed(seed)
    nn = torch.nn
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 3))
    optimizer = optimizer(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state, steps):
    losses = []
    for _ in range(steps):
        loss = (state["model"](torch.arange(4)) - torch.arange(12.0).reshape(4, 3)).square().mean()
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
        losses.append(loss.item())
    return losses


def test_a_run_crosses_to_paddle_and_back(tmp_path):
    there, back, first, last = str(tmp_path / "a"), str(tmp_path / "b"), *map(torch_state, (0, 1))
    losses = train(first, 3)
    anyshard.save(there, first)
    losses += run(1, "paddle_cases.train_crossing", there, back, 3)[0]
    anyshard.load(back, last)
    assert all(state["step"] == 6 for state in last["optimizer"].state.values())
    np.testing.assert_allclose(losses + train(last, 3), train(torch_state(0), 9), rtol=1e-5)


def test_other_optimizers_do_not_cross(tmp_path):
    state = torch_state(0, torch.optim.Adagrad)
    anyshard.save(tmp_path / "a", state)
    with pytest.raises(AssertionError, match="only the state of Adam and AdamW crosses"):
        run(1, "paddle_cases.train_crossing", str(tmp_path / "a"), "unused", 1)
