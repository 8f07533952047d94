"""The model files hold what `save_pretrained` writes, however the model is sharded or saved."""

import json
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from transformers import core_model_loading as ops
from transformers.distributed import DistributedConfig

import anyshard
from anyshard.engine.save import plan, schedule
from anyshard.engine.save.census import build_census, group_locally
from anyshard.format.manifest import seal
from anyshard.frameworks.torch.communicator import GlooTransport
from anyshard.interop.writing import job
from anyshard.state.flatten import flatten
from anyshard.state.options import SaveOptions
from anyshard.state.tree import build_tree
from anyshard.tools.convert import convert
from anyshard.tools.verify import verify
from support.architecture_sweep import model_files, tensors_of
from support.architectures import build
from support.oracle import assert_same, gathered
from support.ranks import run
from support.rearranged import rearranged
from support.shell import cli, report

WIDE = 520  # its matrices then have several blocks


def manifest(folder):
    return json.loads((folder / "anyshard.json").read_text())


def assert_saved_like(folder, model):
    model.save_pretrained(stock := folder.with_name("stock"))
    assert_same(model_files(folder), model_files(stock))
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == model_files(stock).keys()
    assert (folder / "config.json").exists()
    assert_same(dict(anyshard.open(folder)), gathered(model))


def _sharded(model, dim):
    def placement(parameter):
        return Shard(dim if parameter.shape[dim:][:1] == (WIDE,) else 0)

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return fully_shard(model, mesh=mesh, shard_placement_fn=placement)


def _save_rearranged(path):
    schedule.WINDOW_BYTES, plan.MODEL_FILE_BYTES = 100_000, 2_000_000
    anyshard.save(path, {"model": _sharded(rearranged(WIDE), dim=0)})


def _load_rearranged(path):
    model = _sharded(rearranged(WIDE, first=5), dim=1)
    anyshard.load(path, {"model": model})
    assert_same(gathered(model), gathered(rearranged(WIDE)))


def test_every_kind_of_conversion_reshards_and_converts(tmp_path, monkeypatch):
    run(3, _save_rearranged, tmp_path / "ours")
    assert_saved_like(tmp_path / "ours", rearranged(WIDE))
    assert verify(tmp_path / "ours").ok
    run(2, _load_rearranged, tmp_path / "ours")
    monkeypatch.setattr(job, "WINDOW", 100_000)
    for to in ("anyshard", "hf"):
        convert(str(tmp_path / "ours"), str(tmp_path / to), to, dtype="float64")
        expected = {key: t.double() for key, t in model_files(tmp_path / "stock").items()}
        assert_same(model_files(tmp_path / to), expected)


def test_row_permutations_take_few_shards(tmp_path):
    anyshard.save(tmp_path, {"model": rearranged(64)})
    counts = {name: len(e.get("mapped", ())) for name, e in manifest(tmp_path)["tensors"].items()}
    assert [counts[f"model/{name}.weight"] for name in ("gate", "patches", "rotary")] == [1, 1, 4]


@pytest.mark.parametrize(
    ("name", "version"), [("llama", 1), ("gpt_neox", 1), ("gemma3", 1), ("mixtral", 2)]
)
def test_version_two_is_written_only_where_it_is_needed(name, version, tmp_path):
    anyshard.save(tmp_path, {"model": build(name)})
    assert manifest(tmp_path)["version"] == version


def _relay(root, settings):
    kind, config = type(build("mixtral")), DistributedConfig(**settings)
    options = {"distributed_config": config, "ignore_mismatched_sizes": True}
    model = kind.from_pretrained(root / "other", **options)
    anyshard.load(root / "plain", {"model": model})
    anyshard.save(root / "ours", {"model": model})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "settings"),
    [
        (2, {"tp_size": 2}),
        (2, {"tp_size": 2, "ep_size": 2}),
        (2, {"pp_size": 2}),
        (4, {"fsdp_size": 4, "ep_size": 2}),
    ],
)
def test_under_transformers_own_parallelisms(world, settings, tmp_path):
    build("mixtral", seed=1).save_pretrained(tmp_path / "other")
    anyshard.save(tmp_path / "plain", {"model": build("mixtral")})
    run(world, _relay, tmp_path, settings)
    assert_saved_like(tmp_path / "ours", build("mixtral"))


def _stages_of_experts(path):
    """Two stages of two ranks, which divide the experts."""
    pair, _ = dist.new_subgroups(2)
    model, stage = build("qwen3_moe"), dist.get_rank() // 2
    model.model.layers = nn.ModuleList([model.model.layers[stage]])
    anyshard.declare(model.model, layers=anyshard.Numbered([stage]))
    if stage:
        model.model.embed_tokens = None
    else:
        model.model.norm = model.lm_head = None
    experts = model.model.layers[0].mlp.experts
    for name, parameter in experts.named_parameters():
        parameter.data = parameter.data.chunk(2)[pair.rank()].clone()
        anyshard.declare(experts, **{name: anyshard.Split(0, group=pair)})
    GlooTransport.send = None  # no weight has to travel
    anyshard.save(path, {"model": model})


@pytest.mark.slow
def test_each_rank_writes_its_own_experts(tmp_path):
    run(4, _stages_of_experts, tmp_path / "ours")
    assert_saved_like(tmp_path / "ours", build("qwen3_moe"))


def test_replicas_divide_the_snapshot_and_move_it_in_windows(monkeypatch):
    monkeypatch.setattr(schedule, "WINDOW_BYTES", 256)
    model = rearranged(16)
    items = flatten(build_tree({"model": model}, "model"), SaveOptions()).items
    outline, groups = group_locally([(spec, local.layout) for spec, local in items])
    census, shares = build_census([outline] * 3, groups), []
    for rank in range(3):
        planned = plan.make_plan(census, (), rank)
        shares.append(sum(shard.box.size for _, shard in planned.provided_shards()))
    steps = schedule.steps_backwards(planned.files, 3)
    assert max(window.size for step in steps for window in step.writes) <= 256
    assert sum(shares) == model.num_parameters()
    assert max(shares) < 1.2 * min(shares)


def test_frozen_files_are_reused_beside_compressed_state(tmp_path):
    model = rearranged(WIDE).requires_grad_(False)
    trained = model.query.weight.requires_grad_()  # it shares a tensor with a frozen weight
    state = {"model": model, "optimizer": torch.optim.Adam([trained], lr=1.0)}
    trained.grad = torch.ones_like(trained)
    with anyshard.Checkpointer(tmp_path, compress="lossless") as checkpoints:
        for step in (1, 2, 3):
            state["optimizer"].step()
            if step == 3:
                model.experts.weight[7, 4, 1] = -1
            checkpoints.save(step, state)
            checkpoints.wait()
            folder = tmp_path / f"checkpoint-{step}"
            linked = [path for path in folder.glob("model-*") if path.stat().st_nlink > 1]
            assert len(linked) == (step == 2)
            model.save_pretrained(tmp_path / "stock")
            assert_same(model_files(folder), model_files(tmp_path / "stock"))
            assert_same(dict(anyshard.open(folder)), gathered(**state))


def test_a_part_of_a_joined_tensor_is_saved_without_it(tmp_path):
    model = rearranged().requires_grad_(False)
    model.query.requires_grad_(), model.transposed.requires_grad_()
    anyshard.save(tmp_path, {"model": model}, only="trainable")
    assert model_files(tmp_path).keys() == {"kernel.weight"}
    assert not (tmp_path / "config.json").exists()
    expected = {f"model/{k}": p for k, p in model.named_parameters() if p.requires_grad}
    assert_same(dict(anyshard.open(tmp_path)), expected)


class Doubling(ops.Transpose):
    def convert(self, *args, **kwargs):
        return {key: 2 * value for key, value in super().convert(*args, **kwargs).items()}

    reverse_op = property(lambda self: self)


class Cropping(Doubling):
    def convert(self, *args, **kwargs):
        return {key: t[1:] for key, t in ops.Transpose.convert(self, *args, **kwargs).items()}


@pytest.mark.parametrize(
    ("operation", "cause"),
    [
        (Doubling(), "computes values"),
        (Cropping(), "drops or repeats elements of transposed.weight"),
        (None, "qk.weight joins tensors of different dtypes"),
    ],
)
def test_a_form_that_would_not_be_exact_is_refused_and_the_checkpoint_whole(
    operation, cause, tmp_path, caplog
):
    model = rearranged()
    if operation is None:
        model.key.double()
    else:
        model._weight_conversions = [ops.WeightConverter("kernel", "transposed", [operation])]
    anyshard.save(tmp_path, {"model": model})
    assert cause in caplog.text
    assert not (tmp_path / "config.json").exists()
    assert_same(dict(anyshard.open(tmp_path)), gathered(model))


def test_a_model_keeps_the_form_of_the_folder_that_it_came_from(tmp_path):
    model = build("mixtral")
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    model = type(model).from_pretrained(tmp_path / "stacked")
    anyshard.save(tmp_path / "ours", {"model": model})
    assert_saved_like(tmp_path / "ours", model)
    assert "model.layers.0.mlp.experts.down_proj" in model_files(tmp_path / "ours")


def test_keys_to_ignore_on_save_are_in_the_checkpoint_but_not_in_the_model_files(tmp_path):
    model = rearranged()
    anyshard.save(tmp_path / "before", {"model": model})
    model._keys_to_ignore_on_save = ["plain.weight"]
    anyshard.save(tmp_path / "ours", {"model": model})
    assert_saved_like(tmp_path / "ours", model)
    assert "renamed.weight" not in model_files(tmp_path / "ours")


def test_a_model_with_a_head_of_its_own_still_gets_the_saved_names(tmp_path):
    model = build("mixtral")
    model.value_head = nn.Linear(2, 1)
    anyshard.save(tmp_path / "ours", {"model": model})
    model.save_pretrained(tmp_path / "stock")
    assert_same(model_files(tmp_path / "ours"), model_files(tmp_path / "stock"))


def test_the_conversions_apply_to_what_the_models_saving_code_gives(tmp_path):
    def rename(old, new):
        def hook(module, state, *_):
            state[new] = state.pop(old)

        return hook

    model, names = rearranged(), ["transposed.weight", "inner.transposed.weight"]
    model.register_state_dict_post_hook(rename(*names))
    model.register_load_state_dict_pre_hook(rename(*names[::-1]))
    anyshard.save(tmp_path / "ours", {"model": model})
    model.save_pretrained(tmp_path / "stock")
    assert_same(model_files(tmp_path / "ours"), model_files(tmp_path / "stock"))


def test_an_average_converts_into_the_form_of_its_model(tmp_path):
    anyshard.save(tmp_path / "ours", {"model": rearranged(), "ema": rearranged(first=7)})
    convert(str(tmp_path / "ours"), str(tmp_path / "ema"), "hf", weights="ema")
    rearranged(first=7).save_pretrained(tmp_path / "stock")
    assert_same(model_files(tmp_path / "ema"), model_files(tmp_path / "stock"))


@pytest.mark.parametrize("name", ["mixtral", "gpt_neox"])
def test_a_hugging_face_folder_keeps_its_tensors_as_a_checkpoint(name, tmp_path):
    (model := build(name)).save_pretrained(tmp_path / "theirs")
    convert(str(tmp_path / "theirs"), str(tmp_path / "ours"))
    assert_saved_like(tmp_path / "ours", model)
    anyshard.load(tmp_path / "ours", {"model": (other := build(name, seed=1))})
    assert_same(tensors_of(other), tensors_of(model))


def test_convert_keeps_the_names_that_transformers_chose(tmp_path):
    class Mine(type(build("gpt_neox"))):  # so it is saved under its names in memory
        pass

    (model := Mine(build("gpt_neox").config)).save_pretrained(tmp_path / "stock")
    anyshard.save(tmp_path / "ours", {"model": model})
    convert(str(tmp_path / "ours"), str(tmp_path / "again"))
    convert(str(tmp_path / "again"), str(tmp_path / "hf"), "hf")
    assert_same(model_files(tmp_path / "hf"), model_files(tmp_path / "stock"))


def _save_to_tiers(environment, url, fast):
    os.environ.update(environment)
    model, tier = fully_shard(build("mixtral")), anyshard.FastTier(fast[dist.get_rank()])
    with anyshard.Checkpointer(url, fast=tier, replicas=2, keep=1) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, {"model": model})


def _restore_from_tiers(environment, root, fast=None):
    os.environ.update(environment)
    model = fully_shard(build("mixtral", seed=1))
    tier = fast and anyshard.FastTier(fast[dist.get_rank()])
    restored = anyshard.Checkpointer(root, fast=tier).restore({"model": model})
    assert (restored.step, restored.path.startswith("s3:")) == (2, not fast)
    assert_same(gathered(model), gathered(build("mixtral")))


def test_experts_on_replicated_fast_tiers_and_in_a_bucket(server, tmp_path):
    url, fast = server.url(), [tmp_path / name for name in "abc"]
    run(3, _save_to_tiers, server.environment(), url, fast)
    run(2, _restore_from_tiers, server.environment(), url, fast[1:])  # a node is lost
    run(2, _restore_from_tiers, server.environment(), url)
    assert verify(url).ok
    assert_same(dict(anyshard.open(url)), gathered(build("mixtral")))


def test_diff_compares_in_the_names_of_memory(tmp_path):
    model = rearranged()
    anyshard.save(tmp_path / "a", {"model": model})
    model.up.weight.data[1, 2, 3] += 1
    anyshard.save(tmp_path / "b", {"model": model}, weights=None)
    text = cli("diff", tmp_path / "a", tmp_path / "b", status=1).stdout
    assert "up.weight" in text
    assert "gate.weight" not in text
    assert report("inspect", "--stats", tmp_path / "a")["entries"].keys() == gathered(model).keys()


def test_damage_in_a_joined_tensor_is_found(tmp_path):
    anyshard.save(tmp_path, {"model": rearranged()})
    (path,) = tmp_path.glob("model-*")
    data = bytearray(path.read_bytes())
    data[-1] ^= 1  # of `wq.weight`
    path.write_bytes(data)
    assert list(verify(tmp_path).damaged) == [path.name]
    with pytest.raises(anyshard.CorruptCheckpointError):
        anyshard.load(tmp_path, {"model": rearranged()})


@pytest.mark.parametrize(
    ("field", "value"),
    [
        (0, 9),
        (1, "wq.weight"),
        (2, [8, 9]),
        (3, [1, 0]),
        (4, [8, 8]),
        (5, 1),
        (6, [1, 1]),
        (6, [1]),
    ],
)
def test_an_impossible_mapped_shard_is_damage(field, value, tmp_path):
    anyshard.save(tmp_path, {"model": rearranged()})
    tree = {
        k: v for k, v in manifest(tmp_path).items() if k not in ("format", "version", "checksum")
    }
    tree["tensors"]["model/transposed.weight"]["mapped"][0][field] = value
    (tmp_path / "anyshard.json").write_bytes(seal(json.dumps(tree).encode(), version=2))
    assert not verify(tmp_path).ok
    with pytest.raises(anyshard.CorruptCheckpointError):
        anyshard.load(tmp_path, {"model": rearranged()})


@pytest.mark.parametrize(
    ("name", "number", "changes"),
    [
        ("key", 0, {5: 0}),  # where the queries are
        ("key", 0, {5: 8}),
        ("experts", 1, {1: "e.0.w1.weight"}),
        ("up", 0, {5: 0}),
        ("padded", 0, {2: [1 << 40, 8], 5: 1 << 42}),
    ],
)
def test_shards_that_collide_in_a_model_file_or_exceed_it_are_damage(
    name, number, changes, tmp_path
):
    anyshard.save(tmp_path, {"model": rearranged()})
    tree = dict(list(manifest(tmp_path).items())[3:])
    for field, value in changes.items():
        tree["tensors"][f"model/{name}.weight"]["mapped"][number][field] = value
    (tmp_path / "anyshard.json").write_bytes(seal(json.dumps(tree).encode(), version=2))
    with pytest.raises(anyshard.CorruptCheckpointError, match=r"anyshard\.json is damaged"):
        anyshard.open(tmp_path)
