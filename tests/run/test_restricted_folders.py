"""Reading where a user may not list everything, and where other software has left its files."""

import errno
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save, save_file

import anyshard
from anyshard.tools.verify import verify
from support.standin import StandIn

WEIGHT = torch.arange(6.0).reshape(2, 3)


@pytest.fixture
def unlistable(monkeypatch):
    """A set of folders that act as if their mode were 0711. Root would ignore the real mode."""
    folders, scandir = set(), os.scandir

    def restricted(path="."):
        if path in map(str, folders):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", restricted)
    return folders


def check_reads(path, name="model/weight"):
    state = {"model": torch.nn.Linear(3, 2, bias=False)}
    anyshard.load(path, state)
    assert torch.equal(state["model"].weight, WEIGHT)
    assert np.array_equal(anyshard.open(path)[name], WEIGHT)
    assert verify(path).ok


def save_run(root):
    model = torch.nn.Linear(3, 2, bias=False)
    model.weight.data.copy_(WEIGHT)
    with anyshard.Checkpointer(root) as checkpoints:
        checkpoints.save(1, {"model": model})


@pytest.mark.parametrize("path", ["run", "run/checkpoint-1", "run/checkpoint-1/anyshard.json"])
def test_our_checkpoints_under_a_parent_that_cannot_be_listed(tmp_path, unlistable, path):
    save_run(tmp_path / "run")
    unlistable.add(tmp_path)
    check_reads(tmp_path / path)


@pytest.mark.parametrize(
    "name", ["weights.pt", "a.safetensors", "model.safetensors", "model.safetensors.index.json"]
)
def test_one_file_in_a_folder_that_cannot_be_listed(tmp_path, unlistable, name):
    torch.save({"weight": WEIGHT}, tmp_path / "weights.pt")
    save_file({"weight": WEIGHT}, tmp_path / "a.safetensors")
    save_file({"weight": WEIGHT}, tmp_path / "model.safetensors")
    index = '{"weight_map": {"weight": "a.safetensors"}}'
    (tmp_path / "model.safetensors.index.json").write_text(index)
    unlistable.add(tmp_path)
    check_reads(tmp_path / name)


def test_what_is_absent_there_is_called_absent(tmp_path, unlistable):
    unlistable.add(tmp_path)
    with pytest.raises(anyshard.CheckpointError, match="it is empty or does not exist"):
        anyshard.open(tmp_path / "run")


def test_a_bucket_that_lists_only_the_runs_prefix(monkeypatch):
    def policy(request):
        """As S3 does, it says "denied" of an absent object that one may not list."""
        listable = request.key.startswith(("alice/", "empty/"))
        if not listable and (request.kind == "LIST" or request.key != "shared/w.safetensors"):
            request.fail(403, "AccessDenied")

    with StandIn() as server:
        server.confine(monkeypatch).hook = policy
        server.store("shared/w.safetensors", save({"weight": WEIGHT}))
        save_run("s3://runs/alice")
        check_reads("s3://runs/alice")
        check_reads("s3://runs/shared/w.safetensors")
        with pytest.raises(anyshard.CheckpointError, match="it is empty or does not exist"):
            anyshard.open("s3://runs/empty")
        with pytest.raises(anyshard.CheckpointError, match="check the credentials"):
            anyshard.open("s3://runs/bob")


def litter(top):
    for folder, _, files in list(os.walk(top)):
        for name in [*(f"._{file}" for file in files), ".DS_Store"]:
            with open(os.path.join(folder, name), "wb") as file:
                file.write(b"\0\5\26\7")


def test_files_from_macos_are_no_damage(tmp_path):
    save_run(tmp_path)
    litter(tmp_path)
    check_reads(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "model.fp16.safetensors"])
def test_litter_does_not_hide_another_tools_format(tmp_path, unlistable, name):
    save_file({"weight": WEIGHT}, tmp_path / name)
    (tmp_path / "._pytorch_optim.bin.index.json").write_bytes(b"\0\5\26\7")
    litter(tmp_path)
    (tmp_path / "lost+found").mkdir()
    unlistable.add(tmp_path / "lost+found")
    check_reads(tmp_path)
