"""An offloaded optimizer against the same optimizer without offload."""

import copy
import gc
import io
import warnings
import weakref

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import anyshard
from support.offloading import (
    OPTIMIZERS,
    SHAPES,
    assert_alike,
    give_gradients,
    make,
    parameters_of,
    scratch_bytes,
    step,
)
from support.oracle import assert_same

FILLED = [shape for shape in SHAPES if 0 not in shape]  # Adafactor divides by the size


def pair(name="adamw", dtype=torch.float32, **options):
    shapes = FILLED if name in ("adafactor", "muon") else SHAPES
    return [OPTIMIZERS[name](make(shapes, dtype), **options) for _ in range(2)]


KERNELS = [(name, {}) for name in OPTIMIZERS]
KERNELS += [(name, {"foreach": True}) for name in ("adamw", "sgd", "adafactor")]
KERNELS += [("adam", {"fused": True}), ("adamw", {"fused": True})]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("name", "options"), KERNELS, ids=str)
def test_training_is_bit_identical(name, options, dtype, to):
    ours, plain = pair(name, dtype, **options)
    assert anyshard.offload(ours, to=to) is ours
    for seed in range(4):
        step(ours, seed)
        step(plain, seed)
        assert_alike(ours, plain)


@pytest.mark.parametrize(
    "name", ["ASGD", "Adadelta", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"]
)
def test_the_other_optimizers_of_torch(name, to):
    ours, plain = (getattr(torch.optim, name)(make()) for _ in range(2))
    step(anyshard.offload(ours, to=to), 0, 1, 2)
    step(plain, 0, 1, 2)
    assert_alike(ours, plain)


def test_the_adafactor_of_transformers(to):
    from transformers.optimization import Adafactor

    ours, plain = (Adafactor(make(FILLED), beta1=0.9) for _ in range(2))
    step(anyshard.offload(ours, to=to), 0, 1, 2)
    step(plain, 0, 1, 2)
    assert_alike(ours, plain)


@pytest.mark.parametrize("foreach", [False, True])
def test_adafactor_takes_its_epsilon_from_the_whole_group(foreach, to):
    def build():
        mixed = make([(40, 30)], torch.bfloat16) + make([(900,), (50, 20)])
        optimizer = torch.optim.Adafactor(mixed, foreach=foreach)
        optimizer.register_step_pre_hook(lambda *_: [p.grad.mul_(1e-3) for p in mixed] and None)
        return optimizer

    ours, plain = anyshard.offload(build(), to=to), build()
    step(ours, 1, 2)
    step(plain, 1, 2)
    assert_alike(ours, plain)


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_cuts_respect_the_shares_of_threads(name, threads, tmp_path, small_buckets):
    shapes = [(768, 300), (200_003,)]
    ours, plain = (OPTIMIZERS[name](make(shapes, torch.bfloat16)) for _ in range(2))
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        step(anyshard.offload(ours, to=tmp_path), 1, 2)
        step(plain, 1, 2)
    finally:
        torch.set_num_threads(before)
    assert_alike(ours, plain)


def test_unusual_parameters(to):
    def build():
        image, matrix, wide = (p.detach() for p in make([(8, 6, 5, 5), (40, 30), (30, 80)]))
        odd = [image.to(memory_format=torch.channels_last), matrix.t(), wide[:, ::2]]
        return torch.optim.AdamW([*map(torch.nn.Parameter, odd), *make([(500,)], torch.cfloat)])

    ours, plain = anyshard.offload(build(), to=to), build()
    step(ours, 0, 1, 2)
    step(plain, 0, 1, 2)
    assert_alike(ours, plain)


@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad", "SGD"])
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_gradients(name, to):
    options = {"momentum": 0.9} if name == "SGD" else {}
    ours, plain = (getattr(torch.optim, name)(make([(90, 8)]), **options) for _ in range(2))
    for optimizer in (anyshard.offload(ours, to=to), plain):
        for rows in ([1, 5], [5, 80], [2]):
            optimizer.zero_grad()
            table = parameters_of(optimizer)[0]
            torch.nn.functional.embedding(torch.tensor(rows), table, sparse=True).sum().backward()
            optimizer.step()
    assert_alike(ours, plain)


def test_offload_and_reload_at_any_time(tmp_path, small_buckets):
    ours, plain = pair()
    places = [None, tmp_path / "a", tmp_path / "a", "cpu", tmp_path / "b", None, None, "cpu", None]
    for seed, place in enumerate(places):
        give_gradients(parameters_of(ours), seed)
        moved = anyshard.reload(ours) if place is None else anyshard.offload(ours, to=place)
        assert moved is ours
        for name in "ab":
            assert bool(scratch_bytes(tmp_path / name)) == (place == tmp_path / name)
        ours.step()
        step(plain, seed)
        assert_alike(ours, plain)
    assert vars(ours).keys() == vars(plain).keys()
    assert not ours._optimizer_step_pre_hooks


@pytest.mark.parametrize("scheduler_first", [True, False])
def test_schedulers_clipping_and_new_groups(scheduler_first, to):
    ours, plain = pair()
    for optimizer in (ours, plain):
        if optimizer is ours and not scheduler_first:
            anyshard.offload(ours, to=to)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        if optimizer is ours:
            anyshard.offload(ours, to=to)
        for seed in range(4):
            if seed == 2:
                optimizer.add_param_group({"params": make([(900,)], seed=7), "lr": 0.3})
            give_gradients(parameters_of(optimizer), seed)
            torch.nn.utils.clip_grad_norm_(parameters_of(optimizer), 1.0)
            with warnings.catch_warnings(action="error"):
                optimizer.step()
                scheduler.step()
            optimizer.zero_grad()
    assert_alike(ours, plain)


def test_hooks_and_the_closure_run_once_and_in_order(to):
    (ours, _), events = pair(), []
    weight = parameters_of(ours)[0]
    start = weight.detach().clone()

    def note(name):
        def hook(optimizer, *_):
            assert optimizer is ours and len(parameters_of(optimizer)) == len(SHAPES)
            events.append((name, torch.equal(weight, start)))

        return hook

    def closure():
        events.append(("closure", torch.is_grad_enabled()))
        give_gradients(parameters_of(ours), 1)
        return 2.5

    ours.register_step_pre_hook(note("early pre"))
    ours.register_step_post_hook(note("early post"))
    captured = ours.step
    anyshard.offload(ours, to=to)
    ours.register_step_pre_hook(note("late pre"))
    ours.register_step_post_hook(note("late post"))
    with register_optimizer_step_post_hook(note("global post")):
        assert captured(closure=closure) == 2.5
    assert events == [
        *((name, True) for name in ("early pre", "late pre", "closure")),
        *((name, False) for name in ("early post", "late post", "global post")),
    ]


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_unscales_and_skips(fused, to):
    ours, plain = pair(fused=fused)
    for optimizer in (anyshard.offload(ours, to=to), plain):
        scaler = torch.amp.GradScaler("cpu", init_scale=1000.0)
        for factor in (torch.inf, 1.0, torch.inf, 2.0):
            optimizer.zero_grad()
            loss = sum(p.square().sum() for p in parameters_of(optimizer)) * factor
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert_alike(ours, plain)
    assert ours.state_dict()["state"][0]["step"] == 2


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_dicts_cross_both_ways(name, to):
    (ours, plain), (fresh, other) = pair(name), pair(name)
    step(anyshard.offload(ours, to=to), 0, 1)
    step(plain, 0, 1)
    stream = io.BytesIO()
    torch.save(ours.state_dict(), stream)
    other.load_state_dict(torch.load(io.BytesIO(stream.getvalue())))
    given = copy.deepcopy(plain.state_dict())
    anyshard.offload(fresh, to=to).load_state_dict(given)
    assert_same(given, plain.state_dict())
    ours.load_state_dict(ours.state_dict())
    for optimizer in (fresh, other):
        for mine, theirs in zip(parameters_of(optimizer), parameters_of(plain), strict=True):
            mine.data.copy_(theirs)
    step(plain, 2)
    for optimizer in (ours, fresh, other):
        step(optimizer, 2)
        assert_alike(optimizer, plain)


def test_a_state_dict_outlives_the_offload(tmp_path):
    ours, plain = pair()
    step(anyshard.offload(ours, to=tmp_path), 1)
    step(plain, 1)
    kept = ours.state_dict()["state"][0]["exp_avg"]
    anyshard.reload(ours)
    assert_same(kept, plain.state_dict()["state"][0]["exp_avg"])


def test_writes_to_the_state_count(to):
    ours, plain = pair()
    for optimizer in (anyshard.offload(ours, to=to), plain):
        step(optimizer, 1)
        first, second = (optimizer.state[parameters_of(optimizer)[i]] for i in (0, 4))
        first["exp_avg"].mul_(0.5)
        second["exp_avg"] = torch.ones(700)
        del optimizer.state[parameters_of(optimizer)[5]]
        step(optimizer, 2)
    assert_alike(ours, plain)


def test_dropping_the_optimizer_frees_the_files(tmp_path):
    ours, _ = pair()
    step(anyshard.offload(ours, to=tmp_path), 1)
    assert scratch_bytes(tmp_path)
    gone = weakref.ref(ours)
    gc.disable()
    try:
        del ours
        assert gone() is None and not scratch_bytes(tmp_path)
    finally:
        gc.enable()


def test_a_subclass_that_keeps_the_step(to):
    class Named(torch.optim.AdamW):
        pass

    ours, plain = Named(make()), torch.optim.AdamW(make())
    step(anyshard.offload(ours, to=to), 0, 1)
    step(plain, 0, 1)
    assert_alike(ours, plain)


def test_refusals(tmp_path):
    class Clipping(torch.optim.AdamW):
        def step(self):
            torch.nn.utils.clip_grad_norm_(parameters_of(self), 1.0)
            super().step()

    for optimizer, reason in [
        (torch.optim.LBFGS(make()), "LBFGS cannot be offloaded: .* stepped in parts"),
        (Clipping(make()), "a step of its own"),
        (torch.optim.Adam(make(), differentiable=True), "differentiable"),
    ]:
        with pytest.raises(anyshard.CheckpointError, match=reason):
            anyshard.offload(optimizer, to=tmp_path)
    with pytest.raises(TypeError, match="expected an optimizer"):
        anyshard.offload(torch.nn.Linear(1, 1))
    for place in ("cuda", "cuda:1", "", "s3://bucket/folder", None, torch.device("meta")):
        with pytest.raises((TypeError, ValueError), match="or a local folder"):
            anyshard.offload(pair()[0], to=place)


@pytest.mark.slow
def test_a_compiled_step(to):
    ours, plain = pair()
    compiled = torch.compile(anyshard.offload(ours, to=to).step, backend="eager")
    for seed in (1, 2, 4):
        give_gradients(parameters_of(ours), seed)
        compiled()
        step(plain, seed)
    assert_alike(ours, plain)
