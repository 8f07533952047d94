"""Modules with code of their own under each kind of parallelism, on real ranks."""

from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import anyshard
from anyshard.frameworks.torch.protocol import loading
from support import engines
from support.hooked import Fused, move, transform
from support.oracle import assert_same, whole
from support.ranks import run

X = torch.randn(4, 5, generator=torch.Generator().manual_seed(0))


def build(seed, layout=None):
    torch.manual_seed(seed)
    flipped = move("weight", "weight", torch.t)
    model = nn.Sequential(Fused(5), transform(nn.Linear(5, 5), flipped, flipped), nn.Linear(5, 3))
    transform(model, move("2.weight", "head"), move("head", "2.weight"))
    if layout == "fsdp2":
        for module in (*model, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    elif layout == "columns":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        model[0].both = nn.Parameter(distribute_tensor(model[0].both.detach(), mesh, [Shard(1)]))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def values_of(state):
    moments = state["optimizer"].state
    return [
        [whole(p), whole(moments[p]["exp_avg"]) if p in moments else None]
        for p in state["model"].parameters()
    ]


def _save(folder):
    state = build(0, "fsdp2")
    state["model"](X).square().sum().backward()
    state["optimizer"].step()
    anyshard.save(folder, state)
    return values_of(state), {k: whole(v) for k, v in state["model"].state_dict().items()}


def _load(folder):
    found = []
    for layout, loading.SMALL_BYTES in (("fsdp2", 0), ("fsdp2", 1 << 16), ("columns", 0)):
        state, seen = build(1, layout), []
        transform(state["model"], None, lambda saved, _, seen=seen: seen.append(saved["0.up"]))
        anyshard.load(folder, state)
        assert [type(tensor) for tensor in seen] == [DTensor]
        found.append(values_of(state))
    return found


@pytest.mark.slow
def test_split_and_transposed_tensors_reshard(tmp_path):
    want, state_dict = run(2, _save, tmp_path)[0]
    saved = anyshard.open(tmp_path)
    assert {n for n in saved if n.startswith("model/")} == {f"model/{k}" for k in state_dict}
    for found in run(3, _load, tmp_path):
        assert_same(found, [want] * 3)
    anyshard.load(tmp_path, plain := build(1))
    assert_same(values_of(plain), want)


def _unlike_hooks(folder):
    def build(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 3))

    def first_rank_looks(state, _):
        if dist.get_rank() == 0:
            assert_same(state["0.weight"], build(0)[0].weight.detach())
        dist.barrier()

    loading.SMALL_BYTES = 0
    anyshard.save(folder, {"model": build(0)})
    waiting, following = transform(build(1), None, first_rank_looks), build(1)
    following.register_load_state_dict_post_hook(lambda *_: dist.barrier())
    if dist.get_rank() == 0:
        transform(following, None, lambda *_: None)
    calls = []
    counting = transform(build(1), lambda *_: calls.append("save"), lambda *_: calls.append("load"))
    fully_shard(counting, mesh=init_device_mesh("cpu", (2,)))
    for model in (waiting, following, counting):
        anyshard.load(folder, {"model": model}, timeout=60)
        assert_same([*map(whole, model.parameters())], [*map(whole, build(0).parameters())])
    assert calls == ["load"]


@pytest.mark.slow
def test_hooks_may_differ_between_ranks_and_hold_collectives(tmp_path):
    run(2, _unlike_hooks, tmp_path)


def _damage_that_one_rank_finds(root):
    def build(seed):
        torch.manual_seed(seed)
        return nn.Linear(5, 5)

    def look(state, _):
        if dist.get_rank() == 0:
            with suppress(BaseException):
                state["weight"].sum()
        dist.barrier()

    loading.SMALL_BYTES = 0
    with anyshard.Checkpointer(root) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, {"model": build(step)})
    if dist.get_rank() == 0:
        values = build(2).weight.detach().numpy().tobytes()
        for file in root.glob("checkpoint-2/model-*.safetensors"):
            file.write_bytes(file.read_bytes().replace(values, values[::-1]))
    dist.barrier()
    model = transform(build(0), None, look)
    assert anyshard.load(root, {"model": model}, timeout=60).step == 1
    assert_same(model.state_dict(), build(1).state_dict())


@pytest.mark.slow
def test_all_ranks_fall_back_though_a_hook_swallows_the_error(tmp_path):
    run(2, _damage_that_one_rank_finds, tmp_path)


def layers(seed):
    torch.manual_seed(seed)
    return nn.ModuleDict({str(i): Fused(5) for i in range(3)})


def _stages(folder):
    loading.SMALL_BYTES = 0
    model, own = layers(1), [["0"], ["1", "2"]][dist.get_rank()]
    stage = nn.ModuleDict({key: model[key] for key in own})
    anyshard.load(folder, {"model": stage})
    assert_same([m.both for m in stage.values()], [layers(0)[key].both for key in own])
    stage.pop("2") if "2" in stage else None
    with pytest.raises(anyshard.StateMismatchError, match=r"lacks model/2.gate"):
        anyshard.load(folder, {"model": stage})


@pytest.mark.slow
def test_pipeline_stages_each_take_their_keys(tmp_path):
    anyshard.save(tmp_path, {"model": layers(0)})
    run(2, _stages, tmp_path)


def renaming(seed):
    torch.manual_seed(seed)
    first = transform(nn.Linear(5, 5), move("weight", "kernel"), move("kernel", "weight"))
    second = transform(nn.Linear(5, 3), None, move("bias", "bias", torch.abs))
    second.bias.data.abs_()
    return nn.Sequential(first, second)


def _flattened(folder, layout):
    old, new = (engines.wrap(renaming(seed), layout) for seed in (0, 1))
    anyshard.load(anyshard.save(folder / "a", old), new)
    anyshard.save(folder / "b", new)
    if layout != "deepspeed-2":
        with pytest.raises(anyshard.StateMismatchError, match=r"both .* has flattened it"):
            anyshard.save(folder / "c", engines.wrap(nn.Sequential(Fused(5)), layout))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "fsdp1-full",
        "fsdp1-full-orig",
        pytest.param("deepspeed-2", marks=pytest.mark.deepspeed),
        pytest.param("deepspeed-3", marks=pytest.mark.deepspeed),
    ],
)
def test_flattened_parameters_can_be_renamed(tmp_path, layout):
    run(2, _flattened, tmp_path, layout)
    anyshard.load(tmp_path / "b", {"model": (plain := renaming(2))})
    assert_same(plain.state_dict(), renaming(0).state_dict())
