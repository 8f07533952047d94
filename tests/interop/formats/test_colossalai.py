"""Folders that ColossalAI wrote, and optimizer state that goes by position."""

import json
import pickle
import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

import anyshard
from support.oracle import assert_same, gathered
from support.ranks import run

from ..sample_model import DATA, expected, optimizer_for, rates, state_for

SAMPLES = ["colossalai-bin", "colossalai-safetensors"]
PARENT = DATA / "colossalai-bin" / "checkpoint"


def _load(sample, layout, frozen_too):
    state = state_for(sample, layout, frozen_too)
    anyshard.load(DATA / sample / "checkpoint", state)
    assert_same(gathered(**state), expected(sample))
    assert rates(state["optimizer"]) == [(0.01, 0.1), (0.005, 0.0)]


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("frozen_too", [False, True])
def test_loads_whether_or_not_frozen_weights_are_in_groups(sample, frozen_too):
    _load(sample, "single", frozen_too)


@pytest.mark.parametrize(("sample", "layout"), [(SAMPLES[0], "fsdp2"), (SAMPLES[1], "tp")])
def test_loads_into_sharded_layouts(sample, layout):
    run(3, _load, sample, layout, False)


def test_either_folder_loads_alone_and_under_any_key():
    state = state_for(SAMPLES[0])
    ours = {"policy": state["model"], "adam": state["optimizer"]}
    anyshard.load(PARENT / "model", {"policy": state["model"]})
    report = anyshard.load(PARENT / "optimizer", ours, strict=False)
    assert all(name.startswith("policy/") for name in report.missing)
    assert_same(gathered(**state), expected(SAMPLES[0]))


def test_an_index_may_have_a_prefix_and_one_of_several_must_be_named(tmp_path):
    shutil.copytree(PARENT, tmp_path, dirs_exist_ok=True)
    index = tmp_path / "optimizer/pytorch_optim.bin.index.json"
    index = index.rename(index.with_suffix(".actor.json"))
    anyshard.load(tmp_path, state := state_for(SAMPLES[0]))
    assert_same(gathered(**state), expected(SAMPLES[0]))
    shutil.copy(index, index.with_name("pytorch_optim.bin.index.critic.json"))
    with pytest.raises(anyshard.CheckpointError, match=r"several optimizers.*actor.*critic"):
        anyshard.load(tmp_path, state)
    assert "optimizer/state/@4/exp_avg" in anyshard.open(index)


def test_positions_follow_a_rename():
    state = state_for(SAMPLES[0])
    outer = torch.nn.ModuleDict({"backbone": state["model"]})
    anyshard.load(PARENT, state | {"model": outer}, rename={"^model/": "model/backbone."})
    assert_same(gathered(**state), expected(SAMPLES[0]))


def _stage(sample):
    """Interleaved: rank 0 has the first and the last part, and rank 1 the middle one."""
    model = state_for(sample)["model"]
    if dist.get_rank() == 0:
        model.blocks[1] = torch.nn.Identity()
    else:
        model.blocks[0], model.head = torch.nn.Identity(), None
    state = {"model": model, "optimizer": optimizer_for(model)}
    try:
        anyshard.load(DATA / sample / "checkpoint", state)
    except anyshard.StateMismatchError as error:
        return str(error)
    return gathered(**state)


def test_pipeline_stages_take_their_positions_from_the_order_of_the_weights():
    first, second = run(2, _stage, "colossalai-bin")
    assert_same(first | second, expected("colossalai-bin"))


def test_pipeline_stages_are_refused_if_the_files_give_no_order():
    assert all("only by position" in found for found in run(2, _stage, "colossalai-safetensors"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda groups: groups.pop(), "2 groups where the live one has 1"),
        (lambda groups: groups[1]["params"].pop(), "5 parameters where the live one has 4"),
        (lambda groups: groups[0]["params"].reverse(), r"shape \(20, 12\).*head.weight"),
    ],
)
def test_other_groups_are_refused_and_nothing_is_touched(change, message):
    state = state_for(SAMPLES[0])
    change(state["optimizer"].param_groups)
    before = gathered(**state)
    with pytest.raises(anyshard.StateMismatchError, match=message):
        anyshard.load(PARENT, state)
    assert_same(gathered(**state), before)


def test_another_algorithm_is_refused():
    state = state_for(SAMPLES[0])
    groups = [{"params": group["params"]} for group in state["optimizer"].param_groups]
    with pytest.raises(anyshard.StateMismatchError, match="SGD here and Adam"):
        anyshard.load(PARENT, state | {"optimizer": torch.optim.SGD(groups)})


def test_open_shows_positions_where_there_are_no_names():
    arrays, wanted = anyshard.open(PARENT), expected(SAMPLES[0])
    assert_same(arrays["model/head.weight"], wanted["model/head.weight"])
    assert_same(arrays["optimizer/state/@4/exp_avg"], wanted["optimizer/model/head.weight/exp_avg"])


def test_optimizer_in_the_flat_form_of_asynchronous_saves(tmp_path):
    """Rewritten from the sample, since those saves need a native extension."""
    shutil.copytree(PARENT, tmp_path, dirs_exist_ok=True)
    folder = tmp_path / "optimizer"
    index = json.loads((folder / "pytorch_optim.bin.index.json").read_text())
    names = {name: name.replace(".bin", ".safetensors") for name in index["weight_map"].values()}
    for old, new in names.items():
        states = torch.load(folder / old)
        flat = {f"state.{i}.{k}": v for i, fields in states.items() for k, v in fields.items()}
        steps = [key for key in flat if key.endswith("step")]
        for key in steps:
            flat[key] = torch.tensor(list(pickle.dumps(int(flat[key]))), dtype=torch.uint8)
        save_file(flat, folder / new, {"non_tensor_keys": json.dumps(steps)})
        (folder / old).unlink()
    index["weight_map"] = {key: names[name] for key, name in index["weight_map"].items()}
    (folder / "pytorch_optim.bin.index.json").write_text(json.dumps(index))
    state = state_for(SAMPLES[0])
    anyshard.load(tmp_path, state)
    assert_same(gathered(**state), expected(SAMPLES[0]))


@pytest.mark.parametrize(
    "name", [path.relative_to(PARENT).as_posix() for path in sorted(PARENT.glob("*/*"))]
)
def test_any_missing_file_is_named(name, tmp_path):
    shutil.copytree(PARENT, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).unlink()
    with pytest.raises(anyshard.CorruptCheckpointError, match=r"it has .* but lacks") as error:
        anyshard.open(tmp_path)
    assert name.partition("/")[2] in str(error.value).partition("but lacks")[2]
