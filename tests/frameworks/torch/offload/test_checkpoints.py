"""Saves and loads of offloaded state in one process."""

import copy
import threading

import pytest
import torch

import anyshard
from anyshard.offloading.backends import OffloadBackend
from support.models import Net
from support.offloading import assert_alike, step
from support.oracle import assert_same, gathered


def build(seed=0, dtype=torch.float32, to=None, masters=False):
    torch.manual_seed(seed)
    model = Net().to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    if to is not None:
        anyshard.offload(optimizer, to=to, master_weights=masters)
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize("how", ["load", "load_state_dict"])
@pytest.mark.parametrize("stepped", [False, True])
def test_the_first_step_keeps_weights_that_were_loaded_alone(how, stepped, to, tmp_path):
    source = build(1, torch.bfloat16)["model"]
    anyshard.save(tmp_path / "weights", {"model": source})
    state = build(2, torch.bfloat16, to, masters=True)
    if stepped:
        step(state["optimizer"], 1)
    if how == "load":
        anyshard.load(tmp_path / "weights", {"model": state["model"]})
    else:
        state["model"].load_state_dict(source.state_dict())
    anyshard.save(tmp_path / "next", state)
    master = anyshard.open(tmp_path / "next")["master/model/embed.weight"]
    assert_same(torch.tensor(master).bfloat16(), source.embed.weight)
    state["optimizer"].param_groups[0]["lr"] = 0.0
    step(state["optimizer"], 2)
    assert_same(state["model"].state_dict(), source.state_dict())


def test_masters_take_all_bits_of_a_wide_checkpoint(to, tmp_path):
    wide = build()
    step(wide["optimizer"], 1)
    anyshard.save(tmp_path / "wide", wide)
    narrow = build(1, torch.bfloat16, to, masters=True)
    narrow["model"].scale = narrow["model"].scale.float()
    anyshard.load(tmp_path / "wide", narrow)
    step(wide["optimizer"], 2, rounded=torch.bfloat16)
    step(narrow["optimizer"], 2)
    masters = narrow["optimizer"].state_dict()["master_weights"]
    assert_same(list(masters.values()), [p.data for p in wide["model"].parameters()])


def test_narrow_moments_are_widened_for_masters(to, tmp_path):
    before = build(0, torch.bfloat16)
    step(before["optimizer"], 1)
    anyshard.save(tmp_path / "narrow", before)
    after = build(1, torch.bfloat16, to, masters=True)
    anyshard.load(tmp_path / "narrow", after)
    anyshard.offload(before["optimizer"], master_weights=True)
    assert_alike(after["optimizer"], before["optimizer"])


@pytest.mark.parametrize("change", ["step", "reload", "load_state_dict", "load"])
def test_nothing_tears_a_save_in_flight(change, to, tmp_path, monkeypatch):
    state = build(0, torch.bfloat16, to, masters=True)
    optimizer = state["optimizer"]
    step(optimizer, 1)
    anyshard.save(tmp_path / "earlier", state)
    earlier = copy.deepcopy(optimizer.state_dict())
    step(optimizer, 2)
    expected = gathered(state["model"], optimizer)
    changes = {
        "step": lambda: step(optimizer, 4),
        "reload": lambda: anyshard.reload(optimizer),
        "load_state_dict": lambda: optimizer.load_state_dict(earlier),
        "load": lambda: anyshard.load(tmp_path / "earlier", state),
    }
    resume = threading.Event()
    for kind in (OffloadBackend, *OffloadBackend.__subclasses__()):

        def slow(self, view, into, download=kind.download):
            if threading.current_thread() not in (threading.main_thread(), changer):
                assert resume.wait(60)
            download(self, view, into)

        monkeypatch.setattr(kind, "download", slow)
    changer = threading.Thread(target=changes[change])
    with anyshard.Checkpointer(tmp_path / "run") as checkpoints:
        checkpoints.save(1, state)
        changer.start()
        changer.join(0.1)
        waited = changer.is_alive()
        resume.set()
        changer.join()
    assert waited
    saved = anyshard.open(tmp_path / "run" / "checkpoint-1")
    assert_same({name: saved[name] for name in expected}, expected)


def test_a_failed_load_leaves_the_state_alone(to, tmp_path):
    other = build(1)
    step(other["optimizer"], 1)
    anyshard.save(tmp_path / "other", other)
    ours, plain = build(to=to), build()
    for state in (ours, plain):
        step(state["optimizer"], 2)
    with pytest.raises(anyshard.StateMismatchError):
        anyshard.load(tmp_path / "other", {**ours, "absent": torch.ones(1)})
    assert_alike(ours["optimizer"], plain["optimizer"])


def test_a_group_added_after_offload_restores_its_masters(to, tmp_path):
    def grown(seed):
        state = build(seed, torch.bfloat16, to, masters=True)
        state["head"] = torch.nn.Linear(30, 40, dtype=torch.bfloat16)
        state["optimizer"].add_param_group({"params": state["head"].parameters()})
        return state

    first, second = grown(0), grown(1)
    step(first["optimizer"], 1, 2)
    anyshard.load(anyshard.save(tmp_path / "saved", first), second)
    assert_alike(second["optimizer"], first["optimizer"])


@pytest.mark.parametrize("options", [{"compress": "lossless"}, {"omit": "weights"}], ids=str)
def test_exact_small_checkpoints_of_offloaded_state(options, to, tmp_path):
    first, second = (build(seed, torch.bfloat16, to, masters=True) for seed in (0, 1))
    step(first["optimizer"], 1, 2)
    anyshard.load(anyshard.save(tmp_path / "saved", first, **options), second)
    assert_alike(second["optimizer"], first["optimizer"])
