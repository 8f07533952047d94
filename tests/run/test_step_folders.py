"""Which of torchtitan's `step-<n>` folders are resumed from, and which are deleted."""

import json
import os
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as real_dcp

import anyshard
from anyshard.integrations import dcp
from anyshard.run import step_folders
from anyshard.storage.local.store import LocalStore
from anyshard.tools.convert import convert

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
MARKER = ".anyshard-unfinished-0123456789ab"


def save(root, *steps, tool=dcp):
    for step in steps:
        tool.save({"weight": torch.full([4], step)}, checkpoint_id=root / f"step-{step}")


def prune(root, saved, keep=2, damaged=(), exempt=()):
    options = {"saved": saved, "keep": keep, "damaged": damaged, "is_exempt": exempt.__contains__}
    step_folders.prune(str(root), **options)
    return sorted(os.listdir(root))


def test_each_kind_of_folder_is_told_apart(tmp_path):
    save(tmp_path, 1, 2, 3, 4)
    save(tmp_path, 5, 6, tool=real_dcp)
    (tmp_path / "step-2/anyshard.json").unlink()
    next(tmp_path.glob("step-3/state/*.safetensors")).unlink()
    (tmp_path / "step-4/anyshard.json").rename(tmp_path / "step-4" / MARKER)
    (tmp_path / "step-6/.metadata").unlink()
    dcp.save({"model": {"weight": torch.ones(2)}}, checkpoint_id=tmp_path / "step-7")
    dcp.save({"weight": torch.ones(2)}, checkpoint_id=tmp_path / "checkpoint-8")
    (tmp_path / "step-9.log").touch()
    anyshard.save(tmp_path / "step-10", {"model": torch.nn.Linear(2, 2), "step": 10})
    assert {f.step: f.kind for f in step_folders.agree_on_folders(str(tmp_path))} == {
        1: "checkpoint",
        2: "damaged",
        3: "damaged",
        4: "unfinished",
        5: "checkpoint",
        6: "unknown",
        7: "export",
        8: "unknown",
        10: "checkpoint",
    }


def test_only_a_step_folder_gets_the_notice(tmp_path):
    for name in ("step-1", "final"):
        dcp.save({"weight": torch.ones(2)}, checkpoint_id=tmp_path / name)
    assert [path.parent.name for path in tmp_path.glob("*/.metadata")] == ["step-1"]
    with pytest.raises(real_dcp.CheckpointException, match="anyshard wrote this checkpoint"):
        real_dcp.load({"weight": torch.ones(2)}, checkpoint_id=tmp_path / "step-1")


def test_save_adds_the_notice_only_for_torchtitans_state(tmp_path):
    anyshard.save(tmp_path / "step-1", {"weight": torch.ones(2)})
    anyshard.save(tmp_path / "step-2", {"weight": torch.ones(2), "train_state": {"step": 2}})
    assert [path.parent.name for path in tmp_path.glob("*/.metadata")] == ["step-2"]


def test_convert_adds_the_notice_to_a_step_folder_and_copies_it_nowhere(tmp_path):
    source = tmp_path / "step-1"
    real_dcp.save({"model": {"weight": torch.ones(2)}}, checkpoint_id=source)
    convert(str(source), str(tmp_path / "new/step-1"))
    for name, to in [("step-2", "anyshard"), ("copy", "anyshard"), ("model", "hf")]:
        convert(str(tmp_path / "new/step-1"), str(tmp_path / "new" / name), to)
    noticed = sorted(path.parent.name for path in tmp_path.glob("new/*/.metadata"))
    assert noticed == ["step-1", "step-2"]
    assert anyshard.open(tmp_path / "new/model")["model/weight"].tolist() == [1, 1]


def test_an_export_gets_a_config_that_fits_its_weights(tmp_path, caplog):
    config = {"model_type": "llama", "dtype": "bfloat16", "quantization_config": {"bits": 8}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "model.safetensors", "model.safetensors.index.json"):
        (tmp_path / name).write_text("{}")
    files = step_folders.export_assets(str(tmp_path), "float32")
    assert sorted(files) == ["config.json", "tokenizer.json"]
    assert json.loads(files["config.json"]) == {"model_type": "llama", "dtype": "float32"}

    (tmp_path / "config.json").write_text("{")
    assert step_folders.export_assets(str(tmp_path), "float32") == {}
    assert "the export lacks the config and tokenizer" in caplog.text


def test_the_last_steps_of_both_tools_stay_and_so_do_later_and_exempt_ones(tmp_path):
    save(tmp_path, 1, 2, 4, tool=real_dcp)
    save(tmp_path, 3, 5, 9)
    assert len(prune(tmp_path, saved=5, keep=0)) == 6
    assert prune(tmp_path, saved=5, exempt=[2]) == ["step-2", "step-4", "step-5", "step-9"]


def test_a_damaged_step_takes_no_place_among_the_kept(tmp_path):
    save(tmp_path, 1, 2, 3, 4, 5)
    next(tmp_path.glob("step-3/state/*.safetensors")).unlink()
    assert prune(tmp_path, saved=5, damaged=[4]) == ["step-2", "step-3", "step-4", "step-5"]
    assert prune(tmp_path, saved=5) == ["step-4", "step-5"]


def test_links_and_unknown_folders_stay(tmp_path):
    root, seed = tmp_path / "run", tmp_path / "step-0"
    save(tmp_path, 0, tool=real_dcp)
    save(root, 2, tool=real_dcp)
    save(root, 3, 4, 5)
    (root / "step-0").symlink_to(seed)
    (root / "step-1").mkdir()
    (root / "step-1/weights.pt").touch()
    (root / "step-2/.metadata").unlink()
    (root / "step-3/seed").symlink_to(seed)
    assert prune(root, saved=5) == ["step-0", "step-1", "step-4", "step-5"]
    assert sorted(os.listdir(seed)) == [".metadata", "__0_0.distcp"]


def test_a_checkpoint_of_dcp_outlives_a_killed_save_over_it(tmp_path):
    save(tmp_path, 2, tool=real_dcp)
    save(tmp_path, 1, 3)
    (tmp_path / "step-1/anyshard.json").unlink()
    for step in (1, 2):
        (tmp_path / f"step-{step}" / MARKER).write_text("[]")
    assert prune(tmp_path, saved=3, keep=5) == ["step-2", "step-3"]


def test_a_write_back_mount_is_pruned_a_save_late(tmp_path):
    save(tmp_path, 1, 2, 3, 4)
    with mock.patch.object(LocalStore, "write_back", True):
        assert prune(tmp_path, saved=4) == ["step-2", "step-3", "step-4"]
