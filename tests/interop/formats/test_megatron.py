"""What is wrong with, or old about, a `torch_dist` folder. Real DCP writes the files here.

tests/integrations/test_megatron.py reads the folders of real Megatron.
"""

import json
import os
import pickle
import signal
from argparse import Namespace

import pytest
import torch
import torch.distributed.checkpoint as dcp

import anyshard
from support import shell

WEIGHT = torch.arange(6.0).reshape(2, 3)
MOMENT = "optimizer.state.exp_avg.head.weight"

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def add_to_index(folder, **attributes):
    index = pickle.loads((folder / ".metadata").read_bytes())
    vars(index).update(attributes)
    (folder / ".metadata").write_bytes(pickle.dumps(index))


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "iter_0000007"
    items = {"head.weight": WEIGHT, MOMENT: -WEIGHT, "rng/shard_0_1": [{"seed": 3}]}
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    dcp.save(items, checkpoint_id=folder, planner=planner, no_dist=True)
    add_to_index(folder, all_local_plans=[planner.plan])
    common = {"iteration": 7, "args": Namespace(lr=0.5, exit_signal=signal.SIGTERM)}
    torch.save(common, folder / "common.pt")
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    return folder


def test_tensors_objects_and_the_common_state_load(folder):
    state = {
        "model": {"head.weight": torch.zeros(2, 3)},
        "objects": {"rng/shard_0_1": None},
        "common": {"args": Namespace(exit_signal=signal.SIGINT)},
    }
    assert anyshard.load(folder, state).step == 7
    assert torch.equal(state["model"]["head.weight"], WEIGHT)
    assert state["objects"] == {"rng/shard_0_1": {"seed": 3}}
    assert state["common"]["args"] == Namespace(lr=0.5, exit_signal=signal.SIGTERM)
    assert anyshard.open(folder)[f"optimizer/{MOMENT}"].tolist() == (-WEIGHT).tolist()


def test_no_code_in_the_common_state_runs(folder, tmp_path):
    torch.save({"iteration": 8, "args": Namespace(x=Trap(tmp_path / "ran"))}, folder / "common.pt")
    assert anyshard.load(folder, {"model": {"head.weight": torch.zeros(2, 3)}}).step == 8
    with pytest.raises(anyshard.CheckpointError, match=r"common/args cannot be loaded: .*mkdir"):
        anyshard.load(folder, {"common": None})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["metadata.json", "common.pt", ".metadata", "__0_0.distcp"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(anyshard.CorruptCheckpointError, match=f"incomplete .* lacks {name}"):
        anyshard.open(folder)


def test_another_backend_is_named(folder):
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "zarr"}))
    assert "Megatron's zarr backend" in shell.error("inspect", folder)


def test_a_tensor_in_the_former_flattened_form_is_not_shown(folder):
    add_to_index(folder, mcore_data={MOMENT: {"nd_reformulated_orig_global_shape": (3, 2)}})
    assert list(anyshard.open(folder)) == ["model/head.weight"]
    with pytest.raises(anyshard.CheckpointError, match=f"{MOMENT} cannot be loaded: .* flattened"):
        anyshard.load(folder, {"optimizer": {MOMENT: torch.zeros(2, 3)}})


def test_files_of_those_names_do_not_make_dcp_megatron(tmp_path):
    dcp.save({"model": {"head.weight": WEIGHT}}, checkpoint_id=tmp_path, no_dist=True)
    torch.save({}, tmp_path / "common.pt")
    (tmp_path / "metadata.json").write_text("[]")
    assert shell.report("inspect", tmp_path)["format"] == "DCP"
