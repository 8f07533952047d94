"""The examples, as scripts: two ranks and then three give the losses of one unbroken rank."""

import contextlib
import io
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from support.ranks import run

EXAMPLES = Path(__file__).parents[2] / "examples"


def _script(name, port, *arguments):
    os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")  # as torchrun
    sys.argv = [name, *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    return output.getvalue()


def losses(name, world, root, steps):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    output = "".join(run(world, _script, name, store.port, root, "--steps", steps, backend=None))
    return [float(line.split()[-1]) for line in output.splitlines()]


@pytest.mark.parametrize("name", ["moe", "pipeline", "tensor_parallel"])
def test_an_example_resumes_on_more_ranks(name, tmp_path):
    resumed = losses(name, 2, tmp_path / "broken", 2) + losses(name, 3, tmp_path / "broken", 4)
    assert len(resumed) == 4
    # torch 2.11 cannot run a pipeline whose stages are all on one rank.
    world = 2 if name == "pipeline" and torch.__version__ < "2.13" else 1
    assert resumed == pytest.approx(losses(name, world, tmp_path / "unbroken", 4), rel=1e-4)
