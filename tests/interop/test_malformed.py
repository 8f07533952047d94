"""A file of the wrong structure is damaged. A mistake of ours is not."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import anyshard
from anyshard.interop.formats import deepspeed, tensorfiles
from anyshard.interop.pickles import unpickle
from anyshard.tools.convert import convert
from support.seeded import SEED

DATA = Path(__file__).parents[1] / "data"
ODD = [None, True, -1, 3, 0.5, 2**70, "x", b"b", [], [[]], ["x"], {}, {"": {}}, {1: 2}, (1, 2)]


def _mangled(value, chance):
    """With one item, at some depth, replaced or left out."""
    top = parent = {"": value}
    key = ""
    while chance.random() < 0.85:
        child = parent[key]
        if isinstance(child, unpickle.Instance):
            parent, key = vars(child), "state"
        elif isinstance(child, dict | list) and child:
            keys = list(child) if isinstance(child, dict) else range(len(child))
            parent, key = child, chance.choice(keys)
    if chance.random() < 0.3 and key not in ("", "state"):
        del parent[key]
    else:
        parent[key] = chance.choice(ODD)
    return top[""]


def _dcp_folder(path):
    model = torch.nn.Linear(2, 3)
    optimizer = torch.optim.Adam(model.named_parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "n": [model.bias]}
    dcp.save(state, checkpoint_id=path, no_dist=True)
    return path


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "sample",
    [
        "foreign/deepspeed-zero2",
        "foreign/deepspeed-zero3",
        "foreign/colossalai-bin",
        "paddlenlp/unmerged",
        None,
    ],
)
def test_mangled_pickles_are_refused_or_read(sample, tmp_path, monkeypatch):
    folder = _dcp_folder(tmp_path) if sample is None else DATA / sample / "checkpoint"
    chance, load, refused = random.Random(SEED), unpickle._Unpickler.load, 0

    def sometimes_mangled(self):
        return _mangled(load(self), chance) if chance.random() < 0.5 else load(self)

    monkeypatch.setattr(unpickle._Unpickler, "load", sometimes_mangled)
    for _ in range(60):
        try:
            anyshard.open(folder)
        except anyshard.CheckpointError as error:
            assert "open failed" not in str(error)
            refused += 1
    assert refused


def test_a_bug_in_a_reader_is_not_reported_as_damage(monkeypatch):
    monkeypatch.setattr(deepspeed, "unflatten", None)
    with pytest.raises(anyshard.CheckpointError, match="open failed: TypeError") as caught:
        anyshard.open(DATA / "foreign/deepspeed-zero2/checkpoint")
    assert not isinstance(caught.value, anyshard.CorruptCheckpointError)


def _rewritten(monkeypatch, change):
    """`change` alters what each pickle holds."""
    load = unpickle._Unpickler.load

    def changed(self):
        change(value := load(self))
        return value

    monkeypatch.setattr(unpickle._Unpickler, "load", changed)


def test_fields_that_a_zero_stage_does_not_need_are_not_checked(monkeypatch):
    def change(saved):
        if "module" in saved:
            saved.update(buffer_names=[0], shared_params={"a": None}, frozen_param_shapes=[1])

    folder = DATA / "foreign/deepspeed-zero2/checkpoint"
    names = list(anyshard.open(folder))
    _rewritten(monkeypatch, change)
    assert list(anyshard.open(folder)) == names


def test_paddlenlp_arguments_may_be_any_kind_of_number(monkeypatch):
    def change(saved):
        if isinstance(saved, unpickle.Instance):
            saved.state.update(pipeline_parallel_degree=None, data_parallel_degree=np.int64(1))
            saved.state.update(adam_epsilon="1e-8", unified_checkpoint_config={"enable_all": True})
        elif "last_lr" in saved:
            saved["last_lr"] = np.array(0.5)

    _rewritten(monkeypatch, change)
    opened = anyshard.open(DATA / "paddlenlp/bf16/checkpoint")
    assert "optimizer" in str(list(opened))


def test_a_group_may_label_its_parameter_with_a_string(tmp_path):
    model = torch.nn.Linear(2, 3)
    groups = [{"params": [0], "lr": 0.5, "param_names": "everything"}]
    state = {"model": model.state_dict(), "optimizer": {"state": {}, "param_groups": groups}}
    torch.save(state | {"kind": torch.Tensor}, tmp_path / "state.pt")
    loaded = {"optimizer": None, "kind": None}
    anyshard.load(tmp_path / "state.pt", loaded)
    assert len(anyshard.open(tmp_path / "state.pt")) == 2
    assert loaded == {"optimizer": state["optimizer"], "kind": "Tensor"}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_unflattened_dcp_keys_may_be_numbers(tmp_path):
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    dcp.save(
        {"a": torch.ones(2), 7: torch.ones(3)},
        checkpoint_id=tmp_path,
        planner=planner,
        no_dist=True,
    )
    assert len(list(anyshard.open(tmp_path))) == 2


def test_no_file_is_written_if_a_later_one_cannot_be(tmp_path, monkeypatch):
    weights = {"a.weight": torch.ones(64), "z.weight": torch.ones(64, dtype=torch.complex128)}
    torch.save(weights, tmp_path / "state.pt")
    monkeypatch.setattr(tensorfiles, "_write_file", None)
    with pytest.raises(anyshard.CheckpointError, match="safetensors cannot hold"):
        convert(str(tmp_path / "state.pt"), str(tmp_path / "out"), "hf", max_shard_size=256)


def test_empty_tensors_are_read(tmp_path):
    save_file({"a": torch.ones(0, 3), "b": torch.ones(())}, tmp_path / "x.safetensors")
    torch.save({"a": np.ones((0, 3)), "b": np.ones(())}, tmp_path / "x.pt")
    for path in tmp_path.iterdir():
        assert {array.shape for array in anyshard.open(path).values()} == {(0, 3), ()}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_path_of_latest_means_its_folder(tmp_path):
    (_dcp_folder(tmp_path) / "latest").write_text("gone")
    assert list(anyshard.open(tmp_path / "latest")) == list(anyshard.open(tmp_path))
