"""Per-rank files as verl writes them, and what is refused. They are made without verl."""

import json
import os
import shutil

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import anyshard
from anyshard import CheckpointError, CorruptCheckpointError, StateMismatchError
from support import ranks, shell
from support.oracle import assert_same, gathered

WHOLE = torch.arange(35.0).reshape(5, 7)
PLACEMENTS = {
    "columns": [Replicate(), Shard(1)],
    "grid": [Shard(0), Shard(1)],
    "nested": [Shard(0), Shard(0)],
}


def network():
    """Its layers are alike, so no size tells whose state is whose. FSDP1 lists the last first."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(5, 5)) for _ in range(2)]
    return nn.ModuleDict({"blocks": nn.ModuleList(blocks), "head": nn.Linear(5, 5)})


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, x):
        return self.layers.head(self.layers.blocks[1](self.layers.blocks[0](x))).square().sum()


def stepped(model):
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(1, 5)).backward()
    optimizer.step()
    return optimizer


def write(folder, **parts):
    os.makedirs(folder, exist_ok=True)
    for kind, value in parts.items():
        torch.save(value, f"{folder}/{kind}_world_size_4_rank_{dist.get_rank()}.pt")


def write_all(root):
    model = fully_shard(Chain(), mesh=init_device_mesh("cpu", (4,)))
    optimizer = stepped(model)
    write(f"{root}/global_step_7/actor", model=model.state_dict(), optim=optimizer.state_dict())
    expected = gathered(model, optimizer)

    policy = ModuleWrapPolicy([nn.Sequential])
    flat = FullyShardedDataParallel(Chain(), auto_wrap_policy=policy, device_id=torch.device("cpu"))
    optimizer = stepped(flat)
    with FullyShardedDataParallel.state_dict_type(flat, StateDictType.SHARDED_STATE_DICT):
        write(f"{root}/flat", model=flat.state_dict(), optim=optimizer.state_dict())

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    tensors = {f"{k}.weight": distribute_tensor(WHOLE, mesh, p) for k, p in PLACEMENTS.items()}
    write(f"{root}/meshes", model=tensors)
    partial = DTensor.from_local(WHOLE, mesh, [Replicate(), Partial()])
    write(f"{root}/partial", model={"a.weight": partial})
    write(f"{root}/submesh", model={"a.weight": DTensor.from_local(WHOLE, mesh["b"], [Shard(0)])})
    return expected


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("verl")
    return root, ranks.run(4, write_all, root)[0]


@pytest.fixture
def actor(written, tmp_path):
    return shutil.copytree(written[0] / "global_step_7/actor", tmp_path / "global_step_7/actor")


def fresh():
    model = Chain()
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


@pytest.mark.parametrize(
    "file", ["", "model_world_size_4_rank_1.pt", "optim_world_size_4_rank_3.pt"]
)
def test_any_ranks_file_stands_for_all(written, actor, file):
    state, expected = fresh(), written[1]
    assert anyshard.load(actor / file, state).step == 7
    assert_same(gathered(*state.values()), expected)
    tensors, name = anyshard.open(actor / file), "model/layers.head.weight"
    assert_same(tensors[name], expected[name])
    assert_same(tensors["optimizer/state/@4/exp_avg"], expected[f"optimizer/{name}/exp_avg"])


def test_flat_moments_reach_their_parameters(written):
    state, plain = fresh(), Chain()
    anyshard.load(written[0] / "flat", state)
    # All ranks had the same batch, so their mean gradient is one process's, exactly.
    assert_same(gathered(*state.values()), gathered(plain, stepped(plain)))
    assert anyshard.open(written[0] / "flat")["optimizer/state/@0/exp_avg"].shape == (32,)


def test_flat_moments_without_the_model_are_refused(written, tmp_path):
    for file in (written[0] / "flat").glob("optim*"):
        shutil.copy(file, tmp_path)
    assert not anyshard.open(tmp_path / "optim_world_size_4_rank_0.pt")
    with pytest.raises(CheckpointError, match="only the model's files"):
        anyshard.load(tmp_path, {"optimizer": {}})


def test_an_optimizer_that_does_not_fit_is_refused(actor):
    model = Chain()
    parameters = list(model.parameters())
    for others, reason in [
        (parameters[:4], "sizes in its group 0"),
        (parameters[4:] + parameters[:4], "several orders"),
        ([{"params": parameters[:2]}, {"params": parameters[2:]}], "1 groups"),
    ]:
        with pytest.raises(StateMismatchError, match=f"only by position.*{reason}"):
            anyshard.load(actor, {"model": model, "optimizer": torch.optim.Adam(others)})


def test_a_rename_moves_the_optimizer_too(written, actor):
    state = fresh()
    anyshard.load(actor, {"net": state["model"], "opt": state["optimizer"]}, rename=_renamed)
    assert_same(gathered(*state.values()), written[1])


def _renamed(name):
    return name.replace("model/", "net/").replace("optimizer/", "opt/")


def test_meshes_of_two_dimensions(written):
    assert_same(
        dict(anyshard.open(written[0] / "meshes")), {f"model/{k}.weight": WHOLE for k in PLACEMENTS}
    )


@pytest.mark.parametrize(("name", "reason"), [("partial", "Partial"), ("submesh", "some ranks")])
def test_shards_of_unknown_meaning_are_refused(written, name, reason):
    with pytest.raises(CheckpointError, match=rf"a\.weight .*{reason}"):
        anyshard.open(written[0] / name)


@pytest.mark.parametrize("kind", ["model", "optim"])
@pytest.mark.parametrize("rank", [0, 3])
def test_a_missing_file_is_named(actor, kind, rank):
    (actor / f"{kind}_world_size_4_rank_{rank}.pt").unlink()
    for path in (actor, actor / "model_world_size_4_rank_1.pt"):
        assert f"lacks {kind}_world_size_4_rank_{rank}.pt" in shell.error("inspect", path)


def test_a_copy_of_another_ranks_file_is_noticed(actor):
    shutil.copy(actor / "model_world_size_4_rank_0.pt", actor / "model_world_size_4_rank_1.pt")
    with pytest.raises(CheckpointError, match="copy of another"):
        anyshard.open(actor)


def test_a_cut_file_is_damage(actor):
    os.truncate(actor / "optim_world_size_4_rank_2.pt", 1000)
    with pytest.raises(CorruptCheckpointError, match="rank_2"):
        anyshard.open(actor)


def test_two_world_sizes_are_refused(actor):
    torch.save({}, actor / "model_world_size_1_rank_0.pt")
    assert "several world sizes (1, 4)" in shell.error("inspect", actor)


def test_a_steps_folder_points_to_the_actor(actor):
    assert shell.error("inspect", actor.parent).endswith(f"Give the path of one: {actor}")


def write_lora(folder, meta, **options):
    settings = {"r": 2, "lora_alpha": 5, "init_lora_weights": False}
    model = get_peft_model(Chain(), LoraConfig(**settings | options))
    folder.mkdir()
    torch.save(model.state_dict(), folder / "model_world_size_1_rank_0.pt")
    (folder / "config.json").write_text("{}")
    if meta is not None:
        (folder / "lora_train_meta.json").write_text(json.dumps(meta))
    return model


LAYERS = ["layers.blocks.1.0", "head"]
META = {"r": 2, "lora_alpha": 5, "task_type": None}


@pytest.mark.parametrize("to", ["hf", "anyshard"])
def test_lora_becomes_an_adapter_without_its_base(tmp_path, to):
    model, out = write_lora(tmp_path / "actor", META, target_modules=LAYERS), tmp_path / "out"
    shell.cli("convert", tmp_path / "actor", out, "--to", to)
    assert len(load_file(out / "adapter_model.safetensors")) == 4
    assert not (out / "config.json").exists()
    assert_same(PeftModel.from_pretrained(Chain(), out)(torch.ones(5)), model(torch.ones(5)))
    if to == "anyshard":
        expected = {f"model/{key}": value for key, value in model.state_dict().items()}
        assert_same(dict(anyshard.open(out)), expected)


@pytest.mark.parametrize(
    ("meta", "options"),
    [
        (None, {}),
        (META | {"lora_alpha": 0}, {}),
        (META, {"use_dora": True}),
        (META, {"rank_pattern": {"head": 3}}),
    ],
)
def test_lora_that_verl_did_not_describe_gets_no_config(tmp_path, meta, options):
    model = write_lora(tmp_path / "actor", meta, target_modules=LAYERS, **options)
    result = shell.cli("convert", tmp_path / "actor", tmp_path / "out", "--to", "hf")
    assert "from_pretrained would ignore them all" in result.output
    assert not list((tmp_path / "out").glob("*config.json"))
    assert_same(load_file(tmp_path / "out/model.safetensors"), dict(model.state_dict()))


def test_no_code_is_run(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"a.weight": Call()}, tmp_path / "model_world_size_1_rank_0.pt")
    with pytest.raises(CheckpointError, match="does not run code"):
        anyshard.open(tmp_path)
    assert not (tmp_path / "ran").exists()
