"""A file of the wrong structure is damaged. A mistake of ours is not."""

import random
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import anyshard
from anyshard.interop.formats import deepspeed
from anyshard.interop.pickles import unpickle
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
