"""ZeRO folders, read without DeepSpeed."""

import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import anyshard
from support.oracle import assert_same, gathered
from support.ranks import run

from ..sample_model import DATA, Net, expected, optimizer_for, rates, state_for

SAMPLES = ["deepspeed-zero2", "deepspeed-zero3"]


def without_steps(tensors):
    assert all(value == 4 for name, value in tensors.items() if name.endswith("/step"))
    return {name: value for name, value in tensors.items() if not name.endswith("/step")}


def as_loaded(tensors, dtype):
    """A model that is wide enough gets the masters."""
    wanted = {name: value for name, value in tensors.items() if not name.startswith("master/")}
    if dtype == torch.float32:
        wanted = {n: tensors.get(f"master/{n}", value).float() for n, value in wanted.items()}
    return wanted


def _load(sample, layout, dtype):
    state = state_for(sample, layout, dtype=dtype)
    assert anyshard.load(DATA / sample / "checkpoint", state).step == 4
    assert_same(without_steps(gathered(**state)), as_loaded(expected(sample), dtype))
    assert rates(state["optimizer"]) == [(0.01, 0.1), (0.005, 0.0)]


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_loads_into_a_plain_model(sample, dtype):
    _load(sample, "single", dtype)


@pytest.mark.parametrize(("sample", "layout"), [(SAMPLES[0], "tp"), (SAMPLES[1], "fsdp2")])
def test_loads_into_sharded_layouts(sample, layout):
    run(3, _load, sample, layout, torch.float32)


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("inner", ["", "global_step4"])
def test_open_has_our_names(sample, inner):
    arrays = anyshard.open(DATA / sample / "checkpoint" / inner)
    assert_same(without_steps(dict(arrays)), expected(sample))


def test_reading_imports_no_framework():
    code = (
        "import sys, anyshard\n"
        "assert all(dict(anyshard.open(path)) for path in sys.argv[1:])\n"
        "assert not {'torch', 'deepspeed', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run(
        [sys.executable, "-c", code, *DATA.glob("*/checkpoint")], check=True, timeout=120
    )


@pytest.mark.parametrize("sample", SAMPLES)
def test_any_missing_file_is_named(sample, tmp_path):
    shutil.copytree(DATA / sample / "checkpoint", tmp_path, dirs_exist_ok=True)
    for path in [*tmp_path.glob("*/*.pt"), tmp_path / "latest"]:
        data = path.read_bytes()
        path.unlink()
        with pytest.raises(anyshard.CorruptCheckpointError, match=f"but lacks .*{path.name}"):
            anyshard.open(tmp_path)
        path.write_bytes(data)


def test_latest_may_be_edited_but_cannot_lead_out(tmp_path):
    shutil.copytree(DATA / SAMPLES[0] / "checkpoint", tmp_path, dirs_exist_ok=True)
    (tmp_path / "latest").write_bytes(b"\xef\xbb\xbfglobal_step4\r\n")
    assert "model/head.weight" in anyshard.open(tmp_path)
    (tmp_path / "latest").write_text(f"../{tmp_path.name}/global_step4")
    with pytest.raises(anyshard.CorruptCheckpointError, match="outside its folder"):
        anyshard.open(tmp_path)


def test_the_model_file_gives_the_weights_without_the_optimizer_files(tmp_path):
    path = shutil.copy(
        DATA / SAMPLES[0] / "checkpoint/global_step4/mp_rank_00_model_states.pt", tmp_path
    )
    weights = {name: t for name, t in expected(SAMPLES[0]).items() if name.startswith("model/")}
    assert_same(dict(anyshard.open(path)), weights)


def test_deepspeeds_own_scheduler_is_not_put_into_another(tmp_path):
    torch.save({"lr_scheduler": {"last_batch_iteration": 7}}, tmp_path / "state.pt")
    scheduler = torch.optim.lr_scheduler.StepLR(state_for(SAMPLES[0])["optimizer"], 2)
    with pytest.raises(anyshard.StateMismatchError, match="DeepSpeed's own"):
        anyshard.load(tmp_path / "state.pt", {"scheduler": scheduler})


def test_model_parallel_folders_are_refused(tmp_path):
    shutil.copytree(DATA / SAMPLES[0] / "checkpoint/global_step4", tmp_path, dirs_exist_ok=True)
    shutil.copy(tmp_path / "mp_rank_00_model_states.pt", tmp_path / "mp_rank_01_model_states.pt")
    with pytest.raises(anyshard.CheckpointError, match="tensor, pipeline or expert"):
        anyshard.open(tmp_path)


def tied_net():
    torch.manual_seed(0)
    model = Net(7, 11, 3, 4)
    model.blocks[2].up.weight = model.blocks[1].up.weight
    model.blocks[0].down.requires_grad_(False)
    return model


def _train_with_deepspeed(path, config):
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model = tied_net()
    optimizer = optimizer_for(model, lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda t: 0.9**t, lambda t: 0.5**t])
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=scheduler,
        config={"train_micro_batch_size_per_gpu": 4, **config},
    )
    torch.manual_seed(dist.get_rank())
    for _ in range(4):
        inputs = torch.randn(4, 7, dtype=torch.bfloat16 if "bf16" in config else torch.float32)
        engine.backward(engine(inputs).float().square().mean())
        engine.step()
    engine.save_checkpoint(path, client_state={"epoch": 3})
    if config["zero_optimization"].pop("round_robin_gradients", False):
        # DeepSpeed's getters ignore the shuffle, so the same training without it is the oracle.
        return _train_with_deepspeed(f"{path}/unshuffled", config)
    if relink := getattr(engine.optimizer, "_relink_hp_params_optimizer_state", None):
        relink()  # DeepSpeed's getters otherwise see only the first group's moments
    tensors = {"model/scale": model.scale.float()}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        with deepspeed.zero.GatheredParameters([parameter]):
            tensors[f"model/{name}"] = parameter.detach().float().clone()
        if parameter.requires_grad:
            tensors[f"model/{name}"] = safe_get_full_fp32_param(parameter).detach().clone()
    for name, parameter in model.named_parameters():
        for field in ("exp_avg", "exp_avg_sq") if parameter.requires_grad else ():
            moment = safe_get_full_optimizer_state(parameter, field)
            tensors[f"optimizer/model/{name}/{field}"] = moment.detach().clone()
    return tensors, scheduler.get_last_lr()


BF16 = {"bf16": {"enabled": True}}
BUCKETS = {"reduce_bucket_size": 1000}


@pytest.mark.deepspeed
@pytest.mark.parametrize(
    ("world", "zero", "more"),
    [
        (3, {"stage": 1}, {}),
        (2, {"stage": 1}, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
        # The clipping norm is summed in the partitions' order, which would round differently.
        (2, {"stage": 2, "round_robin_gradients": True}, {"gradient_clipping": 0.0}),
        (3, {"stage": 3, "sub_group_size": 40}, {}),
        (2, {"stage": 3}, BF16),
    ],
)
def test_what_deepspeed_writes(world, zero, more, tmp_path):
    config = {"zero_optimization": BUCKETS | zero, **more}
    tensors, last = run(world, _train_with_deepspeed, str(tmp_path), config, deadline=280)[0]
    model = tied_net()
    optimizer = optimizer_for(model)
    optimizer.param_groups.reverse()  # state, settings and rates follow the names
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "epoch": 0}
    assert anyshard.load(tmp_path, state).step == 4
    assert_same(without_steps(gathered(model, optimizer)), tensors)
    assert scheduler.get_last_lr() == [lr for lr, _ in rates(optimizer)] == last[::-1]
    assert state["epoch"] == 3
