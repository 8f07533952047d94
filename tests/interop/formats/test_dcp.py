"""Folders that torch.distributed.checkpoint wrote from real FSDP2 ranks."""

import shutil
from fractions import Fraction

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import anyshard
from anyshard.run.newest import read_newest
from support.models import build, train
from support.oracle import assert_same, gathered
from support.ranks import run

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def _save(root):
    state = build("fsdp2")
    train(state, 3)
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    scheduler = state["scheduler"].state_dict()
    rest = {"scheduler": scheduler, "step": 3, "seen": {"ids": {4: torch.ones(2)}, "name": "a"}}
    dcp.save({"model": model, "optimizer": optimizer, **rest}, checkpoint_id=root / "plain")
    dcp.save({"app": {"model": model, "optim": optimizer}}, checkpoint_id=root / "app")
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    _, flat = get_state_dict(state["model"], state["optimizer"], options=options)
    dcp.save({**model, "optimizer": flat}, checkpoint_id=root / "flat")
    anyshard.save(root / "ours", {key: state[key] for key in ("model", "optimizer")})
    return gathered(state["model"], state["optimizer"]), train(state, 3)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("dcp")
    return root, *run(2, _save, root)[0]


def _resume(path, layout):
    state = build(layout, seed=1)
    del state["rng"]
    state |= {"step": 0, "seen": None}
    assert anyshard.load(path, state).step == state["step"] == 3
    assert_same(state["seen"], {"ids": {4: torch.ones(2)}, "name": "a"})
    return gathered(state["model"], state["optimizer"]), train(state, 3)


def test_training_continues_exactly(saved):
    root, tensors, losses = saved
    assert_same(run(2, _resume, root / "plain", "fsdp2")[0], (tensors, losses))


@pytest.mark.parametrize(("world", "layout"), [(1, "single"), (3, "tp")])
def test_loads_into_other_layouts(saved, world, layout):
    root, tensors, losses = saved
    loaded, continued = run(world, _resume, root / "plain", layout)[0]
    assert_same(loaded, tensors)
    assert continued == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize("form", ["app", "flat"])
def test_other_usual_shapes(saved, form):
    root, tensors, _ = saved
    state = {key: value for key, value in build(seed=1).items() if key in ("model", "optimizer")}
    anyshard.load(root / form, state)
    assert_same(gathered(**state), tensors)
    assert state["optimizer"].param_groups[0]["lr"] == pytest.approx(0.001)


class App:
    """One object for everything, as in DCP's tutorial."""

    def __init__(self, state):
        self.pair = state["model"], state["optimizer"]

    def state_dict(self):
        return dict(zip(("model", "optim"), get_state_dict(*self.pair), strict=True))

    def load_state_dict(self, state):
        set_state_dict(*self.pair, model_state_dict=state["model"], optim_state_dict=state["optim"])


def _load_app(path):
    app = App(build("fsdp2", seed=1))
    anyshard.load(path, {"app": app})
    return gathered(*app.pair)


def test_the_object_that_was_saved_loads_it_too(saved):
    assert_same(run(3, _load_app, saved[0] / "app")[0], saved[1])


def test_open_gives_what_our_own_checkpoint_does(saved):
    assert_same(dict(anyshard.open(saved[0] / "flat")), dict(anyshard.open(saved[0] / "ours")))


def test_as_stored_has_an_entry_for_each_fqn(saved):
    for form in ("plain", "app", "flat"):
        items = dcp.FileSystemReader(saved[0] / form).read_metadata().state_dict_metadata
        entries = read_newest(saved[0] / form, lambda source: source.as_stored().entries)
        assert entries.keys() == items.keys()


def test_a_pickled_object_spoils_only_its_own_key(tmp_path):
    dcp.save({"w": torch.ones(3), "extra": {"ratio": Fraction(1, 3)}}, checkpoint_id=tmp_path)
    state = {"w": torch.zeros(3)}
    anyshard.load(tmp_path, state)
    assert_same(state["w"], torch.ones(3))
    with pytest.raises(anyshard.CheckpointError, match=r"pickled fractions\.Fraction"):
        anyshard.load(tmp_path, {"extra": None})


@pytest.mark.parametrize("name", [".metadata", "__1_0.distcp"])
@pytest.mark.parametrize("harm", ["removed", "cut"])
def test_incomplete_folders(saved, name, harm, tmp_path):
    shutil.copytree(saved[0] / "plain", tmp_path, dirs_exist_ok=True)
    if harm == "removed":
        (tmp_path / name).unlink()
    else:
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    with pytest.raises(anyshard.CorruptCheckpointError, match=f"lacks {name}|{name} is damaged"):
        anyshard.open(tmp_path)
