"""An object of an unknown class spoils its own key, and no other."""

import dataclasses
import enum
import functools
import io
import os
import re
import shutil
from argparse import Namespace
from collections import Counter, defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import anyshard
from support.oracle import assert_same, gathered
from support.shell import cli, error


@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    width: int = 3


class Stage(enum.Enum):
    FIT = 1


class Options(dict):
    pass


class Layers(list):
    pass


class Tags(set):
    pass


class Keyworded:
    def __new__(cls, *, width):
        return super().__new__(cls)

    def __getnewargs_ex__(self):
        return (), {"width": 3}


class Tagged(torch.Tensor):
    pass


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def _cyclic():
    parent = SimpleNamespace(children=[])
    parent.children.append(SimpleNamespace(parent=parent, siblings=parent.children))
    return parent


OBJECTS = {
    "namespace": SimpleNamespace(width=6, mean=torch.ones(2)),
    "data.class": Config(),
    "class": Config,
    "argparse": Namespace(lr=0.1, stage=Stage.FIT),
    "key": {Stage.FIT: torch.ones(2), (Config(), 1): 2},
    "nested": {"lr": 0.1, "all": [torch.ones(1), (Config(),)]},
    "containers": [{Config()}, deque([Config()]), Counter([Stage.FIT]), defaultdict(Config)],
    "subclasses": [Options(a=1, b=2), Options(a=1), Layers([1, 2]), Layers([1]), Tags({1, 2})],
    "keywords": Keyworded(width=3),
    "calls": [functools.partial(print, 1), re.compile("a+"), MakesFolder(), Config().__repr__],
    "cycle": _cyclic(),
    "objects": np.array([None, Config()]),
    "date": np.datetime64("2020-01-02"),
    "subclass": torch.ones(2).as_subclass(Tagged),
    "conjugate": torch.ones(2, dtype=torch.cfloat).conj(),
    "module": nn.Linear(2, 2),
}


def build(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))


@pytest.mark.parametrize(("zipped", "protocol"), [(True, 2), (True, 5), (False, 2)])
def test_only_its_own_key_is_refused(zipped, protocol, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old, state = build(0), {"model": build(1), "epoch": 0}
    saved = {**OBJECTS, Stage.FIT: 1, "state_dict": old.state_dict(), "epoch": 3}
    torch.save(saved, "a.pt", _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
    anyshard.load("a.pt", state)
    assert_same(gathered(state["model"]), gathered(old))
    assert state["epoch"] == 3
    for key in OBJECTS:
        state = {"model": build(1), key: None}
        with pytest.raises(anyshard.CheckpointError, match=f"^{key}.* run code") as caught:
            anyshard.load("a.pt", state, strict=False)
        assert not isinstance(caught.value, anyshard.CorruptCheckpointError)
        assert_same(gathered(state["model"]), gathered(build(1)))
    assert os.listdir() == ["a.pt"]


def test_the_tools_read_the_weights(tmp_path):
    old, path = build(0), str(tmp_path / "a.pt")
    torch.save({"model": old.state_dict(), "config": OBJECTS["nested"]}, path)
    assert_same(anyshard.open(path)["model/0.weight"], old[0].weight.detach())
    cli("inspect", path)
    cli("verify", path)
    cli("convert", path, str(tmp_path / "hf"), "--to", "hf")
    anyshard.load(tmp_path / "hf", {"model": (new := build(1))})
    assert_same(gathered(new), gathered(old))
    assert "would give them: config" in cli("convert", path, tmp_path / "ours").stderr
    cli("verify", tmp_path / "ours")
    assert anyshard.load(tmp_path / "ours", {"model": new}).unexpected == []


def test_beside_bare_weights(tmp_path):
    old, new = build(0), build(1)
    torch.save({**old.state_dict(), "config": Config(), Stage.FIT: 1}, tmp_path / "a.pt")
    anyshard.load(tmp_path / "a.pt", {"model": new})
    assert_same(gathered(new), gathered(old))


def test_beside_weights_whose_names_have_no_dots(tmp_path):
    old, new = nn.Linear(2, 2), nn.Linear(2, 2)
    torch.save({**old.state_dict(), "config": Config(), "v": torch.__version__}, tmp_path / "a.pt")
    anyshard.load(tmp_path / "a.pt", state := {"model": new, "v": ""})
    assert_same(gathered(new), gathered(old))
    assert state["v"] == str(torch.__version__)


def test_a_stream_is_read(tmp_path):
    """torchtitan's training state keeps its losses in one."""
    (stream := io.BytesIO(b"abc")).seek(1)
    torch.save({"train": {"losses": stream}}, tmp_path / "a.pt")
    anyshard.load(tmp_path / "a.pt", state := {"train": None})
    assert (state["train"]["losses"].read(), state["train"]["losses"].getvalue()) == (b"bc", b"abc")


@pytest.mark.parametrize("other", [Config(), "resnet", build(2)], ids=type)
def test_something_else_has_the_models_key(other, tmp_path):
    old = build(0)
    torch.save({"model": other, "state_dict": old.state_dict()}, tmp_path / "a.pt")
    for key in ("model", "net"):
        anyshard.load(tmp_path / "a.pt", {key: (new := build(1))})
        assert_same(gathered(new), gathered(old))


@pytest.mark.parametrize("form", ["bare", "keyed", "whole"])
def test_a_model_is_not_loaded_around_a_refused_weight(form, tmp_path):
    weights = build(0).state_dict()
    weights["0.weight"] = weights["0.weight"].as_subclass(Tagged)
    saved = {"bare": weights, "keyed": {"net": weights}, "whole": {"model": build(0)}}
    torch.save(saved[form], tmp_path / "a.pt")
    with pytest.raises(anyshard.CheckpointError, match="does not run code"):
        anyshard.load(tmp_path / "a.pt", {"model": build(1)}, strict=False)
    if form != "whole":
        for to in ("hf", "anyshard"):
            assert "Tagged" in error("convert", tmp_path / "a.pt", tmp_path / to, "--to", to)


def test_a_refused_setting_spoils_its_optimizer(tmp_path):
    old, new = build(0), build(1)
    optimizer = torch.optim.Adam([{"params": old.parameters(), "stage": Stage.FIT}])
    torch.save({"model": old.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "a.pt")
    with pytest.raises(anyshard.CheckpointError, match=r"pickled .*Stage"):
        state = {"model": new, "optimizer": torch.optim.Adam(new.parameters())}
        anyshard.load(tmp_path / "a.pt", state)
    anyshard.load(tmp_path / "a.pt", {"model": new})
    assert_same(gathered(new), gathered(old))


@pytest.mark.lightning
def test_hydras_config_in_lightnings_file(tmp_path):
    import lightning
    from omegaconf import OmegaConf

    class Task(lightning.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)
            self.net = build(config.seed)

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    old, new = (Task(OmegaConf.create({"seed": n, "a": {"b": ["${seed}"]}})) for n in (0, 1))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet)
    trainer.fit(old, torch.utils.data.DataLoader(torch.ones(2, 3)))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    state = {"model": new, "optimizer": new.configure_optimizers()}
    assert anyshard.load(tmp_path / "a.ckpt", state).step == 2
    assert_same(gathered(**state), gathered(old, trainer.optimizers[0]))
    with pytest.raises(anyshard.CheckpointError, match="pickled omegaconf"):
        anyshard.load(tmp_path / "a.ckpt", {"hyper_parameters": None})


def test_in_deepspeeds_client_state(tmp_path):
    sample = Path(__file__).parents[2] / "data/foreign/deepspeed-zero2/checkpoint"
    folder = shutil.copytree(sample, tmp_path / "copy")
    (file,) = folder.glob("*/mp_rank_00_model_states.pt")
    torch.save(torch.load(file, weights_only=False) | {"args": Config()}, file)
    assert_same(dict(anyshard.open(folder)), dict(anyshard.open(sample)))
