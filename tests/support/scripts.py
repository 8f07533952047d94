"""Runs a script of examples/ as torchrun would, but on forked ranks, which start at once."""

import contextlib
import io
import os
import runpy
import sys

import torch.distributed as dist

from support import ranks
from support.needs import REPOSITORY


def _script(path, port, arguments):
    os.environ.update(
        MASTER_PORT=str(port),
        LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"],
        TORCHELASTIC_USE_AGENT_STORE="True",
        TORCHELASTIC_RESTART_COUNT="0",
    )
    sys.argv = [path, *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(path, run_name="__main__")
    return output.getvalue()


def run_example(world, name, *arguments):
    """What the ranks printed, one rank after the other."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    path = str(REPOSITORY / "examples" / f"{name}.py")
    return "".join(ranks.run(world, _script, path, store.port, arguments, backend=None))
