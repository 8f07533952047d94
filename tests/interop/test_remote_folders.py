"""Other tools' checkpoints in an object store."""

import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import anyshard
from support.oracle import assert_same, gathered
from support.ranks import run

from .sample_model import DATA, state_for

pytestmark = pytest.mark.slow


def _load(environment, url, sample):
    os.environ.update(environment)
    state = state_for(sample, "fsdp2")
    anyshard.load(url, state)
    return gathered(**state)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("form", ["deepspeed-zero3", "colossalai-safetensors", "dcp", "file"])
def test_ranks_load_from_s3(form, server, tmp_path):
    sample = form if "-" in form else "colossalai-bin"
    folder, state = DATA / sample / "checkpoint", state_for(sample)
    anyshard.load(folder, state)
    if form == "dcp":
        parts = get_state_dict(state["model"], state["optimizer"])
        dcp.save(dict(zip(state, parts, strict=True)), checkpoint_id=tmp_path)
    elif form == "file":
        filler = {"filler": torch.ones(1 << 16)}  # too large to be read in one request
        torch.save(filler | {k: v.state_dict() for k, v in state.items()}, tmp_path / "last.pt")
    folder = folder if form == sample else tmp_path
    url = server.url()
    for path in filter(os.path.isfile, folder.rglob("*")):
        key = f"/{url.rpartition('/')[2]}/{path.relative_to(folder)}"
        assert server.request("PUT", key, body=path.read_bytes())[0] == 200
    url += "/last.pt" * (form == "file")
    for loaded in run(2, _load, server.environment(), url, sample):
        assert_same(loaded, gathered(**state))
