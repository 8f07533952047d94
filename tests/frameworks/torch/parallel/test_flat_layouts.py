"""FSDP1 and ZeroRedundancyOptimizer, against state that PyTorch gathered."""

import logging

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecision
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import anyshard
from support.declared_runs import check_declared
from support.engine_runs import build, loss_of, train, two_rates
from support.engines import TORCH_LAYOUTS, gathered, step, wrap
from support.models import Net
from support.oracle import assert_same
from support.ranks import run


def _reference(path):
    state = build("single")
    train(state, range(3))
    anyshard.save(path, state)
    return gathered(state), train(state, range(3, 5))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    path = tmp_path_factory.mktemp("plain") / "saved"
    return path, *_reference(path)


def _there_and_back(layout, root, plain):
    path, saved, losses = plain
    state = build(layout, seed=1)
    optimizer = state["optimizer"]
    before = [(id(group), list(map(id, group["params"]))) for group in optimizer.param_groups]
    anyshard.load(path, state)
    assert state["optimizer"] is optimizer
    assert [(id(g), list(map(id, g["params"]))) for g in optimizer.param_groups] == before
    assert_same(gathered(state), saved)
    assert train(state, range(3, 5)) == pytest.approx(losses, rel=1e-4)

    with anyshard.Checkpointer(root) as checkpoints:
        checkpoints.save(5, state)
        unbroken = train(state, range(5, 7))
    resumed = build(layout, seed=2)
    anyshard.load(root, resumed)
    at_five = gathered(resumed)
    assert train(resumed, range(5, 7)) == unbroken
    assert_same(gathered(resumed), gathered(state))
    return at_five


_QUICK = ("fsdp1-full", "fsdp1-gradop-orig", "zero-redundancy")


@pytest.mark.parametrize(
    ("layout", "world"),
    [
        pytest.param(layout, world, marks=() if layout in _QUICK else pytest.mark.slow)
        for layout, world in TORCH_LAYOUTS.items()
    ],
)
def test_a_plain_run_moves_in_resumes_exactly_and_moves_out(layout, world, plain, tmp_path):
    expected = run(world, _there_and_back, layout, tmp_path, plain)[0]
    state = build("single", seed=3)
    anyshard.load(tmp_path, state)
    assert_same(gathered(state), expected)


def _after_forward(root):
    reference = build("single")
    anyshard.save(root / "plain", reference)
    for layout in ("fsdp1-full", "fsdp1-full-orig", "fsdp1-gradop", "fsdp1-gradop-orig"):
        state, twin = build(layout, seed=1), build(layout, seed=1)
        expected = gathered(twin)
        loss = loss_of(state, 0)
        anyshard.save(root / layout, state)
        assert_same(dict(anyshard.open(root / layout)), expected)
        step(state, loss)  # the save has not disturbed the pass that it interrupted
        train(twin, [0])
        assert_same(gathered(state), gathered(twin))
        for gradients in (False, True):
            with torch.set_grad_enabled(gradients):
                loss_of(twin, 1)
                anyshard.load(root / ("plain" if gradients else layout), twin)
        assert train(twin, [2]) == [loss_of(reference, 2).item()]


def test_fsdp1_saves_and_loads_after_a_forward_pass_alone(tmp_path):
    run(2, _after_forward, tmp_path)


def _mixed(root):
    for layout in ("fsdp1-full", "fsdp1-gradop-orig", "fsdp1-noshard-orig"):
        precision = MixedPrecision(torch.bfloat16, torch.float32, torch.bfloat16)
        state, resumed = (build(layout, s, options={"mixed_precision": precision}) for s in (0, 1))
        train(state, range(2))
        with torch.no_grad():
            loss_of(state, 0)
        anyshard.save(root / layout, state)
        anyshard.load(root / layout, resumed)
        assert train(resumed, range(2, 4)) == train(state, range(2, 4))
        assert_same(gathered(resumed), gathered(state))
        assert anyshard.open(root / layout)["model/gate.weight"].dtype == "float32"


def test_mixed_precision_keeps_the_wide_shards(tmp_path):
    run(2, _mixed, tmp_path)


def _grouped(layout, path, loading):
    def groups(model):
        return two_rates(model)[:: -1 if loading else 1]

    def freeze(model):
        model.blocks[0].up.requires_grad_(False)

    state = build(layout, int(loading), change=freeze, groups=groups)
    rules = [lambda step: 0.5**step, lambda step: 0.9**step][:: -1 if loading else 1]
    state["scheduler"] = torch.optim.lr_scheduler.LambdaLR(state["optimizer"], rules)
    for batch in () if loading else range(2):
        train(state, [batch])
        state["scheduler"].step()
    (anyshard.load if loading else anyshard.save)(path, state)
    rates = [group["lr"] for group in state["optimizer"].param_groups]
    return rates[:: -1 if loading else 1], train(state, range(2, 4))


def test_groups_schedulers_and_frozen_layers_follow_the_names(tmp_path):
    rates, losses = run(3, _grouped, "fsdp1-full-orig", tmp_path, False)[0]
    assert run(2, _grouped, "zero-redundancy", tmp_path, True)[0] == (rates, pytest.approx(losses))


def _with_spare(layout, seed):
    def add_spare(model):
        model.spare = torch.nn.Linear(3, 3)

    return build(layout, seed, change=add_spare)


def _never_stepped(root):
    state = _with_spare("fsdp1-full", 1)
    train(state, range(1))
    for moments in state["optimizer"].state.values():
        moments["exp_avg"].fill_(5)
    said = []
    logging.getLogger("anyshard").addFilter(lambda record: said.append(record.getMessage()))
    anyshard.load(root, state)
    return gathered(state), [text for text in said if "other step counts" in text]


def test_a_parameter_that_never_stepped_joins_a_flat_buffer_with_a_warning(tmp_path):
    state = _with_spare("single", 0)
    train(state, range(3))
    anyshard.save(tmp_path, state)
    results = run(2, _never_stepped, tmp_path)
    found, saved = results[0][0], gathered(state)
    assert_same({name: found[name] for name in saved}, saved)
    assert not found["optimizer/model/spare.weight/exp_avg"].any()
    assert found["optimizer/model/spare.weight/step"] == 3
    assert any("spare.weight" in text for _, said in results for text in said)


def _declared(root):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for layout in ("fsdp1-full", "fsdp1-full-orig", "zero-redundancy"):
        check_declared(layout, mesh, {"process_group": mesh["dp"].get_group()}, root / layout)


@pytest.mark.slow
def test_declarations_compose_with_flat_sharding(tmp_path):
    run(4, _declared, tmp_path)


def _over_tensor_parallel(root, plain):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(1)
    model = Net()
    parallelize_module(model.blocks[0], mesh["tp"], {"down": ColwiseParallel()})
    state = wrap(model, "fsdp1-full-orig", options={"device_mesh": mesh["dp"]})
    anyshard.load(plain, state)
    anyshard.save(root, state)


@pytest.mark.slow
def test_fsdp1_over_tensor_parallelism(plain, tmp_path):
    run(4, _over_tensor_parallel, tmp_path, plain[0])
    assert_same(dict(anyshard.open(tmp_path)), plain[1])


def _refused(path):
    def refused(state, reason):
        with pytest.raises(anyshard.StateMismatchError, match=reason):
            anyshard.save(path, state)

    for layout in ("fsdp1-full", "fsdp1-full-orig"):
        model = build(layout)["model"]
        refused({"model": model.module}, "put that wrapper in the state")
        refused({"model": model.module.gate}, "model/weight .* put that wrapper in the state")
        with model.summon_full_params(model):
            refused({"model": model}, "summon_full_params")
    turned = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    refused(wrap(turned, "fsdp1-full"), "model/weight .* row-major")
    refused(wrap(Net(), "zero-redundancy", overlap_with_ddp=True), "overlap_with_ddp")


def test_what_cannot_be_described_is_refused_by_name(tmp_path):
    run(2, _refused, tmp_path)
    assert not list(tmp_path.rglob("*.safetensors"))
