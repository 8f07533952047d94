"""`convert` takes the drop-in's checkpoints back to DCP. The oracle is DCP's save of that state."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as torch_dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from anyshard.integrations import dcp
from anyshard.tools.convert import convert
from support.ranks import run

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def _stage(rank):
    """What a pipeline stage might save."""
    return {
        "model": {f"layers.{rank}.weight": torch.full([2], rank + 1.0)},
        f"top.{rank}": torch.tensor(rank),
        "optimizer": {f"state.{rank}.step": torch.tensor(5.0), f"groups.{rank}.betas": (0.9, 0.95)},
        "loader": {"version": 1, f"dp_rank_{rank}": {"at": [rank, 7], "order": np.arange(3)}},
        "chunks": [{"at": i} for i in range(rank + 1)],
        "master": {"seen": range(3)},
    }


def _save(root):
    rank = dist.get_rank()
    torch_dcp.save(_stage(rank), checkpoint_id=root / "theirs")
    dcp.save(_stage(rank), checkpoint_id=root / "ours")
    differing = {"train": {"step": 4, "tokens": [9] * (rank + 1), "loss": torch.tensor(rank)}}
    dcp.save(differing, checkpoint_id=root / "one")
    dcp.save(differing, checkpoint_id=root / "each", use_collectives=False)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    run(2, _save, folder)
    return folder


def _flat(value, fqn=""):
    if isinstance(value, dict):
        return {k: v for key in value for k, v in _flat(value[key], f"{fqn}/{key}").items()}
    return {fqn: repr(value)}


def _read(folder):
    """All that DCP finds in a folder, and its FQNs."""
    dcp_to_torch_save(folder, folder / "all.pt")
    fqns = torch_dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    return _flat(torch.load(folder / "all.pt", weights_only=False)), sorted(fqns)


def test_keys_that_differ_by_rank_keep_their_fqns(root, tmp_path):
    expected = _read(root / "theirs")
    assert "loader.dp_rank_1.at" in expected[1]
    convert(str(root / "ours"), str(tmp_path / "copy"))
    for source in (root / "ours", tmp_path / "copy"):
        convert(str(source), str(tmp_path / f"{source.name}-dcp"), "dcp")
        assert _read(tmp_path / f"{source.name}-dcp") == expected
    convert(str(root / "ours"), str(tmp_path / "state.pt"), "torch")
    assert sorted(torch.load(tmp_path / "state.pt")["model"]) == [
        "layers.0.weight",
        "layers.1.weight",
    ]


def test_values_that_differ_are_the_lowest_ranks_unless_each_was_wanted(root, tmp_path, caplog):
    for name in ("one", "each"):
        convert(str(root / name), str(tmp_path / name), "dcp")
    one = {"step": 4, "tokens": [9], "loss": torch.tensor(0)}
    assert _read(tmp_path / "one")[0] == _flat({"train": one})
    assert "has the lowest rank's value: train/" in caplog.text
    tokens = {"rank_0": [9], "rank_1": [9, 9]}
    loss = {"rank_0": torch.tensor(0), "rank_1": torch.tensor(1)}
    each = {"step": 4, "tokens": tokens, "loss": loss}
    assert _read(tmp_path / "each")[0] == _flat({"train": each})
