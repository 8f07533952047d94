"""Where the drop-in refuses what DCP takes, or does more than DCP does."""

import gc
import inspect
import json
import os
import subprocess
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as real
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.testing._internal.two_tensor import TwoTensor

import anyshard
from anyshard.engine.save import stage
from anyshard.integrations import dcp
from anyshard.integrations.dcp import groups
from anyshard.state.flatten import state_dicts
from anyshard.storage.local.store import LocalStore
from support import ranks
from support.dcp_scenarios import numbers, plain

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.mark.parametrize(
    "name", ["save", "async_save", "load", "save_state_dict", "load_state_dict"]
)
def test_it_takes_all_of_dcps_arguments(name):
    ours = inspect.signature(getattr(dcp, name)).parameters
    for key, parameter in inspect.signature(getattr(real, name)).parameters.items():
        assert ours[key].default == parameter.default


def test_other_names_are_dcps():
    assert dcp.FileSystemWriter is real.FileSystemWriter
    assert dcp.state_dict_saver.AsyncSaveResponse is real.state_dict_saver.AsyncSaveResponse
    assert not hasattr(dcp, "nothing")
    shared = {name for name in vars(dcp).keys() & vars(real).keys() if name[0] != "_"}
    assert shared <= {*dcp.__all__}  # no module of ours hides one of DCP's


class MyPlanner(real.DefaultSavePlanner, real.DefaultLoadPlanner):
    pass


class MyStorage(real.FileSystemWriter):
    pass


@pytest.mark.parametrize(
    ("call", "name", "argument"),
    [
        (dcp.save, "MyPlanner", lambda path: {"planner": MyPlanner()}),
        (dcp.load, "MyPlanner", lambda path: {"planner": MyPlanner()}),
        (dcp.async_save, "MyStorage", lambda path: {"storage_writer": MyStorage(path)}),
        (dcp.load, "HuggingFace", lambda p: {"storage_reader": real.HuggingFaceStorageReader(p)}),
        (
            dcp.save,
            "ZStandard",
            lambda p: {"storage_writer": real.FileSystemWriter(p, _extensions=[ZStandard()])},
        ),
    ],
)
def test_what_would_not_be_run_is_refused_by_name(tmp_path, call, name, argument):
    with pytest.raises(dcp.CheckpointException, match=name):
        call({"w": numbers(2)}, checkpoint_id=tmp_path, **argument(tmp_path))
    assert not os.listdir(tmp_path)


class Opaque:
    pass


def test_nothing_is_pickled_or_unpickled(tmp_path):
    state = {"w": numbers(2), "in": {"thing": Opaque()}}
    with pytest.raises(anyshard.CheckpointError, match=r"in/thing holds a .*Opaque"):
        dcp.save(state, checkpoint_id=tmp_path)
    real.save(state, checkpoint_id=tmp_path)
    with pytest.raises(anyshard.CheckpointError, match=r"in\.thing cannot be loaded.*Opaque"):
        dcp.load(state, checkpoint_id=tmp_path)
    dcp.load(rest := {"w": torch.zeros(2)}, checkpoint_id=tmp_path)
    assert rest["w"].tolist() == [1, 2]


def test_damage_is_an_error_of_both_kinds(tmp_path):
    dcp.save({"model": {"w": numbers(64)}}, checkpoint_id=tmp_path)
    (file,) = tmp_path.glob("model-*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"\xff")
    with pytest.raises(anyshard.CorruptCheckpointError, match="checksum") as caught:
        dcp.load({"model.w": torch.zeros(64)}, checkpoint_id=tmp_path)
    assert isinstance(caught.value, real.CheckpointException)


def test_a_value_under_an_int_key_and_a_nested_optimizer_come_back(tmp_path):
    def state(steps):
        model = nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(steps):
            model(numbers(2)).sum().backward()
            optimizer.step()
        return {"by": {1: steps}, "in": {"optimizer": optimizer}}, optimizer

    (saved, before), (target, after) = state(2), state(0)
    dcp.save(saved, checkpoint_id=tmp_path)
    dcp.load(target, checkpoint_id=tmp_path)
    assert target["by"] == {1: 2} and plain(after.state_dict()) == plain(before.state_dict())


def test_sparse_tensors_come_back(tmp_path):
    dcp.save({"model": {"s": numbers(2, 2).to_sparse()}}, checkpoint_id=tmp_path)
    dcp.load(target := {"model.s": torch.zeros(2, 2).to_sparse()}, checkpoint_id=tmp_path)
    assert target["model.s"].to_dense().equal(numbers(2, 2))


def test_a_subclass_of_inner_tensors_is_filled_in_place(tmp_path):
    dcp.save({"model": {"w": TwoTensor(numbers(2), numbers(2) * 2)}}, checkpoint_id=tmp_path)
    target = TwoTensor(torch.zeros(2), torch.zeros(2))
    dcp.load({"model.w": target}, checkpoint_id=tmp_path)
    assert (target.a.tolist(), target.b.tolist()) == ([1, 2], [2, 4])
    with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
        dcp.load({"model.w": TwoTensor(numbers(3), numbers(3))}, checkpoint_id=tmp_path)


@pytest.mark.slow
def test_transformers_opens_the_folder(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True))
    dcp.async_save({"model": model}, checkpoint_id=tmp_path, assets=model.config).result()
    assert plain(LlamaForCausalLM.from_pretrained(tmp_path).state_dict()) == plain(
        model.state_dict()
    )


def _through_a_bucket(environment, url):
    os.environ.update(environment)
    dcp.async_save({"model": {"w": _rows(1)}, "step": 3}, checkpoint_id=url).result()
    dcp.load(target := {"model.w": torch.zeros(4, 2), "step": 0}, checkpoint_id=url)
    return plain(target)


def test_an_object_store(server):
    loaded = ranks.run(2, _through_a_bucket, server.environment(), server.url())
    assert loaded == [plain({"model.w": numbers(4, 2), "step": 3})] * 2


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize("is_inside", [False, True])
def test_the_folder_is_a_model(tmp_path, is_inside):
    weight = numbers(3, 2)
    weights = {"embed.weight": weight, "head.weight": weight, "norm": numbers(2)}
    state = {"net": weights | {"_extra_state": 1}, "step": 1}
    options = {"weights": "net", "assets": {"config.json": b"{}"}}
    saved = {"app": Holder(state)} if is_inside else state
    dcp.async_save(saved, checkpoint_id=tmp_path, **options).result()
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert plain({key: load_file(tmp_path / f)[key] for key, f in index.items()}) == plain(weights)
    assert (tmp_path / "config.json").read_bytes() == b"{}"


def test_our_other_calls_share_its_checkpoints(tmp_path):
    def state(seed):
        torch.manual_seed(seed)
        data = Holder({"epoch": seed, "by": {"a.b": [seed]}, "groups": [{"lr": seed}]})
        return {"model": nn.Linear(2, 2), "data": data, "step": seed}

    def contents(state):
        return plain([state["model"].state_dict(), state["data"].state, state["step"]])

    dcp.save(state(1), checkpoint_id=tmp_path / "a")
    anyshard.load(tmp_path / "a", first := state(2))
    anyshard.save(tmp_path / "b", state(1))
    dcp.load(second := state(2), checkpoint_id=tmp_path / "b")
    assert contents(first) == contents(second) == contents(state(1))


def _trained(seed, steps):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=seed / 10, betas=(seed / 10, 0.9))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, seed)
    for _ in range(steps):
        model(numbers(2)).sum().backward()
        optimizer.step()
        scheduler.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def _dicts(objects, flat):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    model, optimizer = get_state_dict(objects["model"], objects["optimizer"], options=options)
    return {"model": model, "optimizer": optimizer, "scheduler": objects["scheduler"].state_dict()}


@pytest.mark.parametrize("flat", [False, True])
def test_an_optimizer_that_was_saved_live_loads_into_its_dict(tmp_path, flat):
    anyshard.save(tmp_path, saved := _trained(1, steps=2))
    dcp.load(target := _dicts(_trained(2, steps=1), flat), checkpoint_id=tmp_path)
    assert plain(target) == plain(_dicts(saved, flat))


def test_an_optimizer_without_state_is_warned_of_there_too(tmp_path, caplog):
    anyshard.save(tmp_path, _trained(1, steps=2))
    dcp.load({"optimizer": _trained(2, steps=0)["optimizer"]}, checkpoint_id=tmp_path)
    assert "nothing is loaded into: optimizer.state" in caplog.text


def test_later_saves_describe_and_plan_nothing(tmp_path, monkeypatch):
    model = nn.Linear(2, 2)
    dcp.async_save({"model": model.state_dict(), "step": 0}, checkpoint_id=tmp_path)
    monkeypatch.delattr(stage, "make_plan")
    monkeypatch.delattr(state_dicts, "_add")
    model.weight.data.fill_(7)
    dcp.async_save({"model": model.state_dict(), "step": 1}, checkpoint_id=tmp_path)
    dcp.load(target := {"model.weight": torch.zeros(2, 2), "step": 0}, checkpoint_id=tmp_path)
    assert target["step"] == 1 and target["model.weight"].eq(7).all()


def test_tied_weights_are_copied_once(tmp_path):
    weight = numbers(1 << 16)
    dcp.async_save({"model": {"a": weight, "b": weight.detach()}}, checkpoint_id=tmp_path).result()
    saver = groups.saver_for(None, no_dist=True)._savers[True]
    assert saver.stager.staged.snapshot.nbytes == weight.nbytes
    dcp.load(target := {"model.b": torch.zeros(1 << 16)}, checkpoint_id=tmp_path)
    assert target["model.b"].equal(weight)


def test_no_tensor_is_kept_alive(tmp_path):
    tensor = numbers(4)
    dcp.async_save({"model": {"w": tensor}}, checkpoint_id=tmp_path).result()
    storage = weakref.ref(tensor.untyped_storage())
    del tensor
    gc.collect()
    assert storage() is None


def _replace_and_die(path, changes):
    """Dies before it has put or deleted a file for the `changes`-th time."""

    def counted(method):
        def call(*arguments):
            nonlocal changes
            if (changes := changes - 1) < 0:
                os._exit(1)
            return method(*arguments)

        return call

    LocalStore.put, LocalStore.delete = counted(LocalStore.put), counted(LocalStore.delete)
    dcp.save({"model": {"w": numbers(2) * 2}}, checkpoint_id=path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["last", "step-5", "checkpoint-5"])
def test_a_dcp_folder_is_replaced_atomically(tmp_path, name):
    seen, died = [], True
    while died:
        path = tmp_path / str(len(seen)) / name
        real.save({"model": {"w": numbers(2)}}, checkpoint_id=path)
        (died,) = ranks.run(1, _replace_and_die, path, len(seen), may_die=True, backend=None)
        dcp.load(target := {"model.w": torch.zeros(2)}, checkpoint_id=path)
        seen.append(target["model.w"].tolist())
        dcp.save({"step": 1}, checkpoint_id=path)
        assert not list(path.glob("*.distcp"))
    assert seen == sorted(seen) and {*map(tuple, seen)} == {(1, 2), (2, 4)}


def _rows(x):
    return distribute_tensor(numbers(4, 2) * x, init_device_mesh("cpu", (2,)), [Shard(0)])


def _with_a_new_process_group(path):
    rank, savers = dist.get_rank(), []
    for turn in range(2):
        process = AsyncCheckpointerType.PROCESS
        state = {"model": {"w": _rows(turn + 1)}}
        dcp.async_save(state, checkpoint_id=path / str(turn), async_checkpointer_type=process)
        savers.append(groups.saver_for(None, no_dist=False))
        dist.destroy_process_group()  # with the save in flight
        store = f"file://{path}/store{turn}"
        dist.init_process_group("gloo", init_method=store, rank=1 - rank, world_size=2)
        dcp.load(target := {"model.w": _rows(0)}, checkpoint_id=path / str(turn))
        assert plain(target["model.w"]) == plain(_rows(turn + 1))
    assert savers[0] is not savers[1]
    partial = DTensor.from_local(numbers(2), init_device_mesh("cpu", (2,)), [Partial()])
    with pytest.raises(dcp.CheckpointException, match=r"grad cannot be saved.*Partial"):
        dcp.save({"grad": partial}, checkpoint_id=path / "partial")


def test_a_new_process_group_gets_a_new_saver(tmp_path):
    ranks.run(2, _with_a_new_process_group, tmp_path)


@pytest.mark.slow
def test_the_interpreter_waits_for_the_last_save(tmp_path):
    program = (
        "import sys, torch; from anyshard.integrations import dcp;"
        "dcp.async_save({'w': torch.ones(1 << 22)}, checkpoint_id=sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, timeout=120)
    dcp.load(target := {"w": torch.zeros(1 << 22)}, checkpoint_id=tmp_path)
    assert target["w"].all()
