"""DeepSpeed's engines, against state that DeepSpeed gathered."""

import re
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import anyshard
from support import engines
from support.declared_runs import check_declared
from support.engine_runs import Pools, build, loss_of, train, two_rates, weights_of
from support.engines import gathered
from support.optimizers import Boxing
from support.oracle import assert_same
from support.ranks import run as run_once
from support.scripts import run_example
from support.unusual import Blockwise, Subclassed, every_pair

pytestmark = pytest.mark.deepspeed

STAGES = [f"deepspeed-{stage}" for stage in range(4)]
NARROW = [f"{layout}-bf16" for layout in STAGES]


@pytest.fixture(scope="module")
def run():
    pools = Pools()
    yield pools.run
    pools.close()


def _zero(**settings):
    return {"config": {"zero_optimization": settings}}


def _freeze(model):
    model.blocks[0].up.requires_grad_(False)


def _counters(engine):
    return engine.global_steps, engine.global_samples, engine.skipped_steps, engine.micro_steps


def _resume(layout, options, root):
    def fresh(seed):
        return build(layout, seed, change=_freeze, groups=two_rates, options=options)

    state = fresh(0)
    with anyshard.Checkpointer(root) as checkpoints:
        checkpoints.save(0, state)
        first = train(state, range(4))
        checkpoints.save(4, state)
        counters, unbroken = _counters(state["model"]), train(state, range(4, 8))
    resumed = fresh(1)
    for _ in range(2):  # into an engine that never stepped, then into one that has
        anyshard.load(root, resumed)
        assert _counters(resumed["model"]) == counters
        assert train(resumed, range(4, 8)) == unbroken
    assert_same(gathered(resumed), gathered(state))
    anyshard.load(root / "checkpoint-0", resumed)
    assert train(resumed, range(4)) == first


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        *((layout, None) for layout in STAGES + NARROW),
        ("deepspeed-1-bf16", {"config": {"data_types": {"grad_accum_dtype": "fp32"}}}),
        ("deepspeed-2", {"config": {"gradient_accumulation_steps": 2}}),
        ("deepspeed-3-bf16", _zero(sub_group_size=40)),
        ("deepspeed-3", _zero(stage3_param_persistence_threshold=10**6)),
    ],
)
def test_the_same_layout_resumes_bit_for_bit(layout, options, run, tmp_path):
    run(2, _resume, layout, options, tmp_path)


def _save(layout, path, options=None):
    state = build(layout, change=_freeze, groups=two_rates, options=options)
    train(state, range(3))
    anyshard.save(path, state)
    return gathered(state), train(state, range(3, 5))


def _load(layout, path, options=None, cast=False):
    state = build(layout, seed=1, change=_freeze, groups=two_rates, options=options)
    report = anyshard.load(path, state, cast=cast)
    assert (report.missing, report.unexpected) == ([], [])
    return gathered(state), train(state, range(3, 5))


@pytest.mark.parametrize("layout", STAGES)
def test_a_run_moves_to_fsdp2_and_back_on_other_numbers_of_ranks(layout, run, tmp_path):
    for i, (source, target) in enumerate([(layout, "fsdp2"), ("fsdp2", layout)]):
        saved, losses = run(2, _save, source, tmp_path / str(i))[0]
        assert_same(dict(anyshard.open(tmp_path / str(i))), saved)
        for loaded, resumed in run(3, _load, target, tmp_path / str(i)):
            assert_same(loaded, saved)
            assert resumed == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize(("source", "target"), list(pairwise([*NARROW, NARROW[0]])))
def test_masters_move_between_stages_and_into_an_fp32_model(source, target, run, tmp_path):
    saved, _ = run(3, _save, source, tmp_path)[0]
    assert_same(run(2, _load, target, tmp_path)[0][0], saved)

    wide, _ = run(2, _load, "fsdp2", tmp_path)[0]
    assert not torch.equal(saved["master/model/gate.weight"], saved["model/gate.weight"].float())
    for name, value in wide.items():
        master = f"master/{name.replace('head', 'embed')}"
        assert_same(value, saved.get(master, saved[name].float()), name)


@pytest.mark.parametrize("layout", NARROW)
def test_masters_come_from_the_weights_of_an_fp32_checkpoint(layout, run, tmp_path):
    saved, _ = _save("single", tmp_path)
    loaded, _ = run(2, _load, layout, tmp_path, None, True)[0]
    assert "master/model/gate.weight" in loaded
    for name, value in loaded.items():
        expected = saved[name.removeprefix("master/")]
        assert_same(value, expected.bfloat16() if name.startswith("model/") else expected, name)


def _load_weights_then_step(layout, path):
    source = build(layout)
    anyshard.save(path, {"model": source["model"]})
    state = build(layout, seed=1)
    train(state, range(2))
    anyshard.load(path, {"model": state["model"]})
    assert state["model"].global_steps == 2
    for group in state["optimizer"].param_groups:
        group["lr"] = 0.0
    assert train(state, [5]) == [loss_of(source, 5).item()]
    with torch.no_grad():
        assert loss_of(state, 5) == loss_of(source, 5)


@pytest.mark.parametrize("layout", STAGES + NARROW)
def test_the_step_after_a_load_of_weights_alone_keeps_them(layout, run, tmp_path):
    run(2, _load_weights_then_step, layout, tmp_path)


def test_frozen_layers_under_stage_3_are_in_the_model_files(run, tmp_path):
    saved, _ = run(3, _save, "deepspeed-3-bf16", tmp_path)[0]
    files = {k: v for path in tmp_path.glob("model-*") for k, v in load_file(path).items()}
    assert_same(files["blocks.0.up.weight"], saved["model/blocks.0.up.weight"])
    assert "optimizer/model/blocks.0.up.weight/exp_avg" not in anyshard.open(tmp_path)


@pytest.mark.parametrize(
    "settings", [{"round_robin_gradients": True}, {"parameter_alignment": True}]
)
def test_reordered_and_padded_buffers_keep_each_parameters_own_state(settings, run, tmp_path):
    expected, losses = _save("single", tmp_path / "plain")
    run(3, _save, "deepspeed-2", tmp_path / "zero", _zero(**settings))
    found = anyshard.open(tmp_path / "zero")
    for name, value in expected.items():
        torch.testing.assert_close(torch.tensor(found[name]), value, rtol=1e-3, atol=1e-5)
    _, resumed = run(3, _load, "deepspeed-2", tmp_path / "plain", _zero(**settings))[0]
    assert resumed == pytest.approx(losses, rel=1e-4)


def _scaled(layout, path, loading):
    fp16 = {"enabled": True, "initial_scale_power": 20, "loss_scale_window": 3, "hysteresis": 2}
    engines.deepspeed().accelerator.get_accelerator().is_fp16_supported = lambda: True
    state = build(layout, seed=int(loading), options={"config": {"fp16": fp16}})
    if loading:
        anyshard.load(path, state)
    else:
        train(state, range(7))
        anyshard.save(path, state)
    engine, history = state["model"], []
    scaler = getattr(engine.optimizer, "loss_scaler", None) or engine.optimizer.loss_scale_config
    for batch in range(7, 14):
        history.append((scaler.cur_scale, engine.skipped_steps, *train(state, [batch])))
    return history


@pytest.mark.parametrize("layout", ["deepspeed-0-fp16", "deepspeed-2-fp16", "deepspeed-3-fp16"])
def test_a_dynamic_loss_scale_continues(layout, run, tmp_path):
    unbroken = run(2, _scaled, layout, tmp_path, False)[0]
    assert unbroken[0][0] != 2**20
    assert unbroken[0][1] > 0 or layout == "deepspeed-0-fp16"  # which never overflows here
    assert run(2, _scaled, layout, tmp_path, True)[0] == unbroken
    assert run(3, _scaled, layout, tmp_path, True)[0][0][:2] == unbroken[0][:2]


def _with_scheduler(layout, seed, reverse=False):
    """The scheduler comes first in the state, before anything says that there is an engine."""
    rules = [lambda step: 0.5**step, lambda step: 0.9**step][:: -1 if reverse else 1]

    def make(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, rules)

    def groups(model):
        return two_rates(model)[:: -1 if reverse else 1]

    state = build(layout, seed, groups=groups, options={"lr_scheduler": make})
    if layout == "fsdp2":
        return {"scheduler": make(state["optimizer"]), **state}
    return {"scheduler": state["model"].lr_scheduler, **state}


def _schedule(layout, root):
    state = _with_scheduler(layout, 0)
    train(state, range(3))
    anyshard.save(root / "zero", state)
    other = _with_scheduler("fsdp2", 1, reverse=True)
    anyshard.load(root / "zero", other)
    assert other["scheduler"].get_last_lr() == state["scheduler"].get_last_lr()[::-1]
    anyshard.save(root / "fsdp2", other)
    back = _with_scheduler(layout, 2)
    anyshard.load(root / "fsdp2", back)
    assert train(back, range(3, 6)) == train(state, range(3, 6))
    assert back["scheduler"].get_last_lr() == state["scheduler"].get_last_lr()


@pytest.mark.parametrize("layout", ["deepspeed-0", "deepspeed-1", "deepspeed-3"])
def test_a_torch_scheduler_follows_the_names(layout, run, tmp_path):
    run(2, _schedule, layout, tmp_path)


def _from_config(path):
    config = {
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9, "warmup_max_lr": 0.1}},
    }
    state, resumed = (build("deepspeed-2", s, None, options={"config": config}) for s in (0, 1))
    train(state, range(3))
    anyshard.save(path, state)
    anyshard.load(path, resumed)
    assert train(resumed, range(3, 7)) == train(state, range(3, 7))


def test_an_optimizer_and_a_scheduler_from_the_config_resume(run, tmp_path):
    run(2, _from_config, tmp_path)


def _inspect(path):
    state, resumed = build("deepspeed-2"), build("deepspeed-2", seed=1)
    train(state, range(2))
    anyshard.save(path, state)
    anyshard.load(path, resumed)
    moment = engines.deepspeed().utils.safe_get_full_optimizer_state
    assert_same(*(moment(s["model"].gate.weight, "exp_avg") for s in (resumed, state)))


def test_deepspeeds_accessors_see_the_loaded_state(run, tmp_path):
    run(2, _inspect, tmp_path)


def _quantized(root):
    layouts = ["deepspeed-1", "deepspeed-3", "ddp"]
    return [every_pair(kind, layouts, root / kind.__name__) for kind in (Blockwise, Subclassed)]


def test_8_bit_state_resumes_on_its_own_stage_and_is_refused_elsewhere(run, tmp_path):
    for outcomes in run(2, _quantized, tmp_path)[0]:
        assert all((a == b) == (outcome == "loaded") for (a, b), outcome in outcomes.items())


def _accumulating(steps, path, loading):
    options = {"config": {"gradient_accumulation_steps": steps}}
    state = build("deepspeed-2", options=options)
    if loading:
        anyshard.load(path, state)
    counts = [train(state, [batch]) and state["model"].global_steps for batch in range(3)]
    if not loading:
        anyshard.save(path, state)
    return counts


def test_the_accumulation_may_change_on_resuming(run, tmp_path):
    assert run(3, _accumulating, 1, tmp_path, False)[0] == [1, 2, 3]
    assert run(2, _accumulating, 2, tmp_path, True)[0] == [3, 4, 4]


def _on_the_host(path):
    zero = {"offload_optimizer": {"device": "cpu"}}
    config = {"zero_force_ds_cpu_optimizer": False, "zero_optimization": zero}
    for layout in ("deepspeed-2-bf16", "deepspeed-3-bf16"):
        _resume(layout, {"config": config}, path / layout)


def test_zero_offload_to_host_memory_resumes_bit_for_bit(run, tmp_path):
    run(2, _on_the_host, tmp_path)


def _forward_only(path):
    saved = build("single")
    anyshard.save(path / "plain", {"model": saved["model"]})
    state = build("deepspeed-3", seed=1)
    expected = weights_of(gathered(state))
    with torch.no_grad():
        loss_of(state, 0)
        anyshard.save(path / "zero", {"model": state["model"]})
        anyshard.load(path / "plain", {"model": state["model"].module})
        assert loss_of(state, 0) == loss_of(saved, 0)
    assert_same(dict(anyshard.open(path / "zero")), expected)


def test_stage_3_saves_and_loads_after_a_forward_pass_alone(run, tmp_path):
    run(2, _forward_only, tmp_path)


def _with_the_torch_optimizer(root):
    for layout in ("deepspeed-2", "deepspeed-3"):
        state = build(layout)
        train(state, range(2))
        engine = state["model"]
        model = engine.module if layout == "deepspeed-3" else engine
        anyshard.save(root / layout, {"optimizer": engine.basic_optimizer, "model": model})
        assert_same(dict(anyshard.open(root / layout)), gathered(state))


def test_the_torch_optimizer_stands_for_deepspeeds_that_took_it_over(run, tmp_path):
    run(2, _with_the_torch_optimizer, tmp_path)


def _known_engine(layout, seed, root):
    """An engine with a schedule of its own, which an earlier save has met."""
    config = {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}}}
    state = build(layout, seed, options={"config": config})
    anyshard.save(root / f"weights-{seed}", {"model": state["model"]})
    return state


def _without_the_engine(layout, root):
    config = {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}}}
    state, resumed = (build(layout, seed, options={"config": config}) for seed in (0, 1))
    train(state, range(3))
    anyshard.save(root / "all", {**state, "model": state["model"].module})
    anyshard.load(root / "all", {**resumed, "model": resumed["model"].module})
    assert _counters(resumed["model"]) == _counters(state["model"])
    assert train(resumed, range(3, 6)) == train(state, range(3, 6))


@pytest.mark.parametrize("layout", ["deepspeed-0", "deepspeed-0-bf16", "deepspeed-3-bf16"])
def test_an_engine_is_found_through_its_module(layout, run, tmp_path):
    run(2, _without_the_engine, layout, tmp_path)


def _with_its_own_state_dict(layout, root):
    state, resumed = (build(layout, seed, optimizer=Boxing) for seed in (0, 1))
    train(state, range(3))
    anyshard.save(root, state)
    anyshard.load(root, resumed)
    assert resumed["model"].basic_optimizer.calls == ["load"]
    assert train(resumed, range(3, 6)) == train(state, range(3, 6))


@pytest.mark.parametrize("layout", ["deepspeed-2", "deepspeed-3-bf16"])
def test_the_torch_optimizers_own_code_runs(layout, run, tmp_path):
    run(2, _with_its_own_state_dict, layout, tmp_path)


def _offload_the_torch_optimizer(root):
    engine = _known_engine("deepspeed-2", 0, root)["model"]
    with pytest.raises(anyshard.CheckpointError, match="ZeroOptimizer cannot be offloaded"):
        anyshard.offload(engine.basic_optimizer)


def test_offload_refuses_an_optimizer_that_a_known_engine_has_taken_over(run, tmp_path):
    run(2, _offload_the_torch_optimizer, tmp_path)


def _partitioned_at_birth(path):
    plain = nn.Linear(5, 3)
    nn.init.constant_(plain.weight, 2), nn.init.constant_(plain.bias, 1)
    anyshard.save(path, {"model": plain})
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    with engines.deepspeed().zero.Init(config_dict_or_path=config):
        model = nn.Linear(5, 3)
    anyshard.load(path, {"model": model})
    engine = engines.wrap(model, "deepspeed-3", None)["model"]
    anyshard.save(path, {"model": engine})
    assert engine(torch.ones(1, 5)).tolist() == [[11, 11, 11]]


def test_a_model_from_zero_init_loads_before_it_has_an_engine(run, tmp_path):
    run(2, _partitioned_at_birth, tmp_path)
    assert anyshard.open(tmp_path)["model/weight"].tolist() == [[2] * 5] * 3


def _refusal(kind, path):
    package = engines.deepspeed()
    if kind == "PipelineEngine":
        model = package.PipelineModule([nn.Linear(3, 3), nn.Linear(3, 3)], num_stages=1)
        state = engines.wrap(model, "deepspeed-0")
    elif kind == "mixture of experts":
        model = package.moe.layer.MoE(4, nn.Linear(4, 4), num_experts=2, ep_size=2)
        state = engines.wrap(model, "deepspeed-0")
    elif kind == "engine.module":
        state = build("deepspeed-1")
        state = {"model": state["model"].module}
    else:  # these need kernels that a CPU lacks, and are set as DeepSpeed sets them
        state = build("deepspeed-3")
        attribute = {"NVMe": "swap_optimizer", "reload_states": "offloaded_states"}[kind]
        setattr(state["optimizer"], attribute, {True})
    with pytest.raises(anyshard.StateMismatchError, match=kind):
        anyshard.save(path, state)


@pytest.mark.parametrize("kind", ["engine.module", "NVMe", "reload_states"])
def test_what_cannot_be_described_is_refused_by_name(kind, run, tmp_path):
    run(2, _refusal, kind, tmp_path / "saved")
    assert not list(tmp_path.rglob("*.safetensors"))


def _refusals(path):
    for kind in ("mixture of experts", "PipelineEngine"):
        _refusal(kind, path)


def test_deepspeeds_own_model_parallelism_is_refused_by_name(tmp_path):
    run_once(2, _refusals, tmp_path)  # it leaves its process groups in global variables


class _Ranks:
    """DeepSpeed's `mpu`, for two tensor-parallel ranks that are each replicated twice."""

    def __init__(self, mesh):
        for kind, name in (("model", "tp"), ("data", "dp")):
            setattr(self, f"get_{kind}_parallel_group", mesh[name].get_group)
            setattr(self, f"get_{kind}_parallel_rank", mesh[name].get_local_rank)
            setattr(self, f"get_{kind}_parallel_world_size", mesh[name].size)


def _declared(root):
    mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("dp", "tp"))
    for layout in ("deepspeed-1", "deepspeed-3"):
        check_declared(layout, mesh, {"mpu": _Ranks(mesh)}, root / layout)


def test_declarations_compose_with_zero(tmp_path):
    run_once(4, _declared, tmp_path)


def test_the_example_changes_its_stage_and_its_number_of_ranks(tmp_path):
    def launch(world, stage, steps):
        arguments = tmp_path, f"--stage={stage}", f"--steps={steps}"
        return run_example(world, "deepspeed_zero", *arguments)

    first, second = launch(2, 3, 10), launch(1, 1, 40)
    assert "ZeRO-3 on 2 ranks, from step 0" in first
    assert "ZeRO-1 on 1 ranks, from step 10" in second
    losses = [float(loss) for loss in re.findall(r"step \d+: loss (.*)", first + second)]
    assert losses[-1] < losses[0] / 2
    assert anyshard.open(tmp_path)["optimizer/model/0.weight/step"] == 40
