"""Real DCP loads our checkpoints through `dcp.Reader`."""

import enum
import logging
import shutil
import traceback
import tracemalloc
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as torch_dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys

import anyshard
from anyshard.integrations import dcp
from anyshard.run import fqn_reader
from support import dcp_folders, shell
from support.dcp_folders import STATES, local, values
from support.models import build, train
from support.oracle import assert_same, gathered
from support.ranks import run

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

# DCP cannot load the others into their own dicts, from any reader.
FORMS = sorted(STATES.keys() - {"keys", "positional_optimizer", "unflattened", "mixture"})


def _load(state, path, **options):
    torch_dcp.load(state, storage_reader=dcp.Reader(path), **options)
    return state


def _round_trips(root):
    failures = {}
    for name in FORMS:
        saved = STATES[name](0)
        dcp.save(saved, checkpoint_id=root / name, use_collectives=name != "differing")
        try:
            assert_same(local(_load(STATES[name](1), root / name)), local(saved))
        except (AssertionError, CheckpointException):
            failures[name] = traceback.format_exc()
    return failures


@pytest.fixture(scope="module")
def from_drop_in(tmp_path_factory):
    root = tmp_path_factory.mktemp("drop-in")
    return root, run(3, _round_trips, root)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_the_drop_ins_folders_load_into_the_dict_that_wrote_them(from_drop_in, name):
    for failures in from_drop_in[1]:
        assert name not in failures, failures[name]


@pytest.mark.slow
def test_one_rank_loads_the_keys_of_several(from_drop_in):
    state = {"dataloader": {"dp_rank_2": b""}, "embed.weight": torch.zeros(13, 7)}
    _load(state, from_drop_in[0] / "titan")
    assert state["dataloader"] == {"dp_rank_2": bytes(5)}
    assert_same(state["embed.weight"], anyshard.open(from_drop_in[0] / "titan")["embed.weight"])


def _resume(state, path, flat, **more):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    pair = state["model"], state["optimizer"]
    model, optimizer = get_state_dict(*pair, options=options)
    loaded = _load({"model": model, "optimizer": optimizer, **more}, path)
    set_state_dict(*pair, model_state_dict=model, optim_state_dict=optimizer, options=options)
    return loaded


def _settings(optimizer):
    return [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]


def _resume_run(root, layout):
    """The oracle for the settings is `anyshard.load`, which other tests compare with torch."""
    control = shell.grouped(layout, seed=2)
    anyshard.load(root, control)
    results = []
    for flat in (False, True):
        state = shell.grouped(layout, seed=1)
        state["scheduler"].milestones.clear()  # DCP would add their keys again, as strings
        loaded = _resume(state, root, flat, scheduler=state["scheduler"], tokens=None)
        assert loaded["tokens"] == (3, {"a": None})
        assert state["scheduler"].last_epoch == 3
        assert state["scheduler"].get_last_lr() == control["scheduler"].get_last_lr()
        assert _settings(state["optimizer"]) == _settings(control["optimizer"])
        results.append(gathered(state["model"], state["optimizer"]))
    if dist.get_world_size() == 2:
        rank = dist.get_rank()
        loader = {"seen": 0, "queue": torch.zeros(rank + 2), "extra": {f"k{rank}": None}}
        assert_same(_load({"loader": loader}, root)["loader"], shell.own_state(rank))
    return results


@pytest.mark.parametrize(("world", "layout"), [(2, "ddp"), (3, "fsdp2")])
def test_a_checkpointers_run_loads_into_the_dicts_of_get_state_dict(trained, world, layout):
    root, expected = trained
    for loaded in run(world, _resume_run, root, layout)[-1]:
        assert_same(loaded, expected)


def test_training_continues_exactly(tmp_path):
    state = build()
    train(state, 1)
    anyshard.save(tmp_path, state)
    resumed = build(seed=1)
    scheduler = _resume(resumed, tmp_path, False, scheduler={"last_epoch": 0})["scheduler"]
    resumed["scheduler"].last_epoch = scheduler["last_epoch"]
    assert train(resumed, 4) == train(state, 4)


@pytest.mark.parametrize("flat", [False, True])
def test_nested_optimizer_state(tmp_path, flat):
    saved, state = dcp_folders.nested_optimizer(0), dcp_folders.nested_optimizer(1)
    anyshard.save(tmp_path, saved)
    _resume(state, tmp_path, flat)
    assert_same(state["optimizer"].state_dict(), saved["optimizer"].state_dict())


def test_on_other_ranks_all_get_one_ranks_value_with_a_warning(trained, caplog):
    with caplog.at_level(logging.WARNING, "anyshard"):
        assert _load({"loader": {"seen": 0}}, trained[0]) == {"loader": {"seen": 10}}
    assert "differed between the ranks that saved: loader.seen" in caplog.text


class Phase(enum.Enum):
    WARM, COLD = 1, 2


@dataclass
class Progress:
    phase: Phase
    best: torch.Tensor


def test_values_keep_their_types(tmp_path):
    saved = {
        "history": [{"loss": 0.5}, {"loss": 0.25}],
        "pair": (values(0, 2), np.arange(3)),
        "config": {"sizes": [1, 2], "inner": {"name": "a"}},
        "long": {str(number): number for number in range(300)} | {"w": values(0, 2)},
    }
    anyshard.save(tmp_path, saved | {"progress": Progress(Phase.COLD, values(0, 3))})
    state = {
        "history": [],
        "pair": None,
        "config": {"sizes": None, "inner": {"name": ""}},
        "long": dict.fromkeys(map(str, range(300))) | {"w": torch.zeros(2)},
    }
    assert_same(_load(state, tmp_path), saved)
    with pytest.raises(CheckpointException, match="progress holds a dataclass, an enum"):
        _load({"progress": Progress(Phase.WARM, torch.zeros(3))}, tmp_path)


def test_two_leaves_with_one_fqn_are_refused(tmp_path):
    anyshard.save(tmp_path, {"a": {"b.c": values(0, 2)}, "a.b": {"c": values(1, 2)}, "step": 3})
    with pytest.raises(CheckpointException, match=r"several things .* are named a\.b\.c"):
        _load({"a.b": {"c": torch.zeros(2)}}, tmp_path)
    assert _load({"step": 0}, tmp_path) == {"step": 3}


def test_paddles_matrices_are_refused():
    path = Path(__file__).parents[2] / "data/paddlenlp/unmerged/checkpoint"
    with pytest.raises(CheckpointException, match="Paddle saved"):
        _load({"model": {}}, path)


def test_a_planner_that_builds_the_state_from_the_metadata(trained):
    state = _load_state_dict_from_keys(storage_reader=dcp.Reader(trained[0]))
    assert_same(state["model"]["head.weight"], trained[1]["model/head.weight"])
    moment = state["optimizer"]["state"]["gate.weight"]["exp_avg"]
    assert_same(moment, trained[1]["optimizer/model/gate.weight/exp_avg"])
    assert [group["weight_decay"] for group in state["optimizer"]["param_groups"]] == [0.0, 0.01]


def test_casts_and_partial_loads_are_dcps(tmp_path):
    anyshard.save(tmp_path, {"a": values(0, 3, 4), "b": values(0, 4, 3)})
    state = {"a": torch.zeros(3, 4, dtype=torch.int16), "b": torch.zeros(3, 4).t(), "new": 7}
    with pytest.raises(CheckpointException, match="Missing key in checkpoint state_dict: new"):
        _load(state, tmp_path)
    _load(state, tmp_path, planner=torch_dcp.DefaultLoadPlanner(allow_partial_load=True))
    assert_same(state, {"a": values(0, 3, 4).to(torch.int16), "b": values(0, 4, 3), "new": 7})


def test_damage_never_reaches_the_state(tmp_path):
    anyshard.save(tmp_path, {"w": values(0, 100)})
    (data,) = tmp_path.glob("state/*.safetensors")
    shell.flip(data)
    state = {"w": torch.zeros(100)}
    with pytest.raises(CheckpointException, match="fail their checksum"):
        _load(state, tmp_path)
    assert not state["w"].any()
    with pytest.raises(CheckpointException, match="there is no checkpoint at"):
        _load(state, tmp_path / "absent")


def test_memory_is_a_few_windows(tmp_path, monkeypatch):
    monkeypatch.setattr(fqn_reader, "WINDOW_BYTES", 1 << 20)
    saved = {"w": values(0, 4096, 4096)}
    anyshard.save(tmp_path, saved)
    state = {"w": torch.zeros(4096, 4096)}
    tracemalloc.start()  # which counts NumPy's arrays
    try:
        _load(state, tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert torch.equal(state["w"], saved["w"])
    assert peak < saved["w"].nbytes // 2


def test_a_reader_follows_its_root(root):
    reader, state = dcp.Reader(root), {"model": {"gate.bias": torch.zeros(1)}}
    for step in sorted(root.glob("checkpoint-*"), reverse=True):
        torch_dcp.load(state, storage_reader=reader)
        assert_same(state["model"]["gate.bias"], anyshard.open(step)["model/gate.bias"])
        shutil.rmtree(step)
    assert not list(root.glob("checkpoint-*")) and state["model"]["gate.bias"].any()


def _load_another_step_on_each_rank(root):
    with pytest.raises(CheckpointException, match="the ranks found different checkpoints"):
        _load({"tokens": None}, sorted(root.glob("checkpoint-*"))[dist.get_rank()])


def test_ranks_that_find_different_checkpoints_all_fail(trained):
    run(2, _load_another_step_on_each_rank, trained[0])


def test_the_drop_in_takes_it_for_its_path(trained):
    state = {"tokens": None}
    dcp.load(state, storage_reader=dcp.Reader(trained[0]))
    assert state == {"tokens": (3, {"a": None})}


def test_from_an_object_store(server):
    url = server.url()
    anyshard.save(url, {"w": values(0, 5), "step": 3})
    assert_same(_load({"w": torch.zeros(5), "step": 0}, url), {"w": values(0, 5), "step": 3})


def _stage(names, seed):
    """Some layers of a pipeline, with a learning rate of each layer's own, after one step."""
    layers = torch.nn.ModuleDict()
    for name in names:
        torch.manual_seed(seed + ord(name))
        layers[name] = torch.nn.Linear(2, 2)
    groups = [{"params": layers[n].parameters(), "lr": ord(n) / 1000 + seed} for n in names]
    optimizer = torch.optim.AdamW(groups)
    sum(layer(torch.ones(2)).square().sum() for layer in layers.values()).backward()
    optimizer.step()
    optimizer.zero_grad()
    return {"model": layers, "optimizer": optimizer}


def _move_stages(path):
    rank = dist.get_rank()
    anyshard.save(path, _stage(("ab", "c")[rank], seed=0))
    state, expected = (_stage(("a", "bc")[rank], seed) for seed in (1, 0))
    _resume(state, path, flat=True)
    assert_same(gathered(**state), gathered(**expected))
    assert _settings(state["optimizer"]) == _settings(expected["optimizer"])


def test_a_flattened_optimizer_moves_to_other_pipeline_stages(tmp_path):
    run(2, _move_stages, tmp_path)


def _load_beside_an_optimizer_that_differs(path):
    saved, state = dcp_folders.nested_optimizer(0), dcp_folders.nested_optimizer(1)
    for own in saved["optimizer"].state.values():
        own["momentum"] += dist.get_rank()
    anyshard.save(path, saved)
    for flat in (False, True):
        with pytest.raises(CheckpointException, match="Load the live object with"):
            _resume(state, path, flat)
    weights = _load({"model": state["model"].state_dict()}, path)["model"]
    assert_same(weights, saved["model"].state_dict())
    anyshard.load(path, state)
    assert_same(state["optimizer"].state_dict(), saved["optimizer"].state_dict())


def test_an_optimizer_that_differed_between_ranks_is_refused(tmp_path):
    run(2, _load_beside_an_optimizer_that_differs, tmp_path)
