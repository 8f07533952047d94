"""The examples, as scripts: two ranks and then three give the losses of one unbroken rank."""

import pytest
import torch

from support.scripts import run_example


def losses(name, world, root, steps):
    output = run_example(world, name, root, "--steps", steps)
    return [float(line.split()[-1]) for line in output.splitlines()]


@pytest.mark.parametrize("name", ["moe", "pipeline", "tensor_parallel"])
def test_an_example_resumes_on_more_ranks(name, tmp_path):
    resumed = losses(name, 2, tmp_path / "broken", 2) + losses(name, 3, tmp_path / "broken", 4)
    assert len(resumed) == 4
    # torch 2.11 cannot run a pipeline whose stages are all on one rank.
    world = 2 if name == "pipeline" and torch.__version__ < "2.13" else 1
    assert resumed == pytest.approx(losses(name, world, tmp_path / "unbroken", 4), rel=1e-4)
