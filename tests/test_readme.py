"""The README's two commands, as written: two ranks save, and three ranks carry on."""

import json
import os
import re
import shlex
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import anyshard
from support.ports import reserved

REPOSITORY = Path(__file__).parents[1]
README = (REPOSITORY / "README.md").read_text()


def first_block(language):
    return re.search(rf"^```{language}\n(.*?)^```", README, re.M | re.S)[1]


def launch(command, folder):
    """What a torchrun command prints. Its options from the environment keep it on a free port."""
    with reserved(1) as (port,):
        env = os.environ | {
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
            "PET_MASTER_ADDR": "127.0.0.1",
            "PET_MASTER_PORT": str(port),
        }
        done = subprocess.run(
            shlex.split(command), cwd=folder, env=env, capture_output=True, text=True, timeout=240
        )
    assert done.returncode == 0, done.stderr
    return done.stdout


def unbroken_run(steps):
    """The same training in one process, with no sharding and no checkpoint."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, data = torch.nn.Linear(8, 8), torch.randn(12, 8)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(steps):
        (model(data) - data).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def test_the_readme_shows_the_whole_script():
    script = (REPOSITORY / "examples/quickstart.py").read_text()
    assert script.split('"""')[2].lstrip() == first_block("python")


@pytest.mark.slow
def test_two_ranks_save_and_three_resume(tmp_path):
    (tmp_path / "examples").symlink_to(REPOSITORY / "examples")
    commands = re.findall(r"^\$ (.*)\n(.*)", first_block("console"), re.M)
    assert len(commands) == 2
    for command, output in commands:
        assert output in launch(command, tmp_path)

    model, optimizer = unbroken_run(40)
    folder = tmp_path / "runs/quickstart/checkpoint-40"
    assert json.loads((folder / "anyshard.json").read_text())["world_size"] == 3
    weights = {}
    for file in folder.glob("model*.safetensors"):
        weights |= load_file(file)
    # Ranks sum the gradients in another order, so the values are close and not equal.
    torch.testing.assert_close(weights, dict(model.state_dict()))
    saved = anyshard.open(folder)
    for name, parameter in model.named_parameters():
        for field, expected in optimizer.state[parameter].items():
            found = torch.tensor(saved[f"optimizer/model/{name}/{field}"])
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-7)
