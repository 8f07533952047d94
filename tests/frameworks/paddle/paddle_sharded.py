"""Real training under Paddle's kinds of sharding, beside an unsharded twin. Runs on the ranks."""

import gc
import re
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle_cases import raises
from paddle_layouts import WORDS, Job

import anyshard
from support import paddle_stubs

FIELDS = {"moment1": "exp_avg", "moment2": "exp_avg_sq"}


def loss_of(job, step, rank):
    draw = np.random.default_rng([step, rank])
    words, targets = draw.integers(0, WORDS, (6,)), draw.random((6, 5), np.float32)
    return ((job.model(paddle.to_tensor(words)) - paddle.to_tensor(targets)) ** 2).mean()


def advance(job, steps):
    """Each of two ranks has its own batch. A single process takes both."""
    for step in steps:
        if dist.get_world_size() == 1:
            for rank in (0, 1):
                (loss_of(job, step, rank) / 2).backward()
        else:
            loss_of(job, step, dist.get_rank()).backward()
        job.optimizer.step()
        job.optimizer.clear_grad()
        job.scheduler.step()


def _wide(tensor):
    return tensor.astype("float32").numpy()


def twin(half, main_grad=False):
    """Every tensor of an unsharded run after 0, 2 and 4 steps. anyshard has no part in it."""
    job, found = Job("one", half, main_grad=main_grad), {}
    for done, steps in ((0, ()), (2, (1, 2)), (4, (3, 4))):
        advance(job, steps)
        found[done] = {name: _wide(tensor) for name, _, tensor in job.tensors()}
    return found


def entry_name(name):
    """A checkpoint's name for one of `Job.tensors`."""
    path, _, field = name.partition("/")
    if field in ("", "master"):
        return f"{field}/model/{path}".removeprefix("/")
    return f"optimizer/model/{path}/{FIELDS.get(field, field)}"


def assert_holds(job, expected, skip=None):
    """This rank's part of each tensor is the twin's. Returns the names."""
    names = set()
    for name, _, tensor in job.tensors():
        if not (skip and re.search(skip, name)):
            values = expected[name]
            values = values.ravel()[tensor.flat_range] if hasattr(tensor, "flat_range") else values
            np.testing.assert_array_equal(_wide(tensor), values, name)
            names.add(name)
    return names


def assert_saved(path, expected):
    saved = anyshard.open(path)
    for name, values in expected.items():
        stored = np.asarray(saved[entry_name(name)]).astype(np.float32)
        np.testing.assert_array_equal(stored, values, f"{name} in {path}")
    count = sum(name.startswith("optimizer/model/") for name in saved)
    assert count == sum(entry_name(name).startswith("optimizer/") for name in expected)


def _without_collectives(call, *args, **kwargs):
    """Nothing is gathered: anyshard's ranks meet through the key-value store alone."""
    group = paddle.base.core.ProcessGroupGloo
    group.all_gather = group.broadcast = None
    try:
        return call(*args, **kwargs)
    finally:
        del group.all_gather, group.broadcast


def train_and_save(layout, half, folder, expected):
    """Saves before the first step and after the second."""
    job = Job(layout, half)
    for done, steps in ((0, ()), (2, (1, 2))):
        advance(job, steps)
        _without_collectives(anyshard.save, f"{folder}/{layout}-{done}", job.state)
        assert_saved(f"{folder}/{layout}-{done}", expected[done])


def resume(layout, half, paths, expected):
    """A fresh job loads the first path. Later ones are loaded over the state of some steps."""
    job, names = Job(layout, half, seed=3), set()
    for path in paths:
        done = int(path[-1])
        _without_collectives(anyshard.load, path, job.state)
        advance(job, range(done + 1, 5))
        names |= assert_holds(job, expected[4])
    return names


def pass_through(layout, half, source, destination, expected, skip=None):
    """Load and save again, without a step, on a number of ranks whose sums round otherwise."""
    job = Job(layout, half, seed=3)
    state = {"model": job.model, "optimizer": job.optimizer}
    anyshard.load(source, state)
    names = assert_holds(job, expected, skip)
    anyshard.save(destination, state)
    return names


def bare_and_mixed_precision(layout, expected):
    """As PaddleNLP's Trainer has them: gradients in fp32, and any of the objects in the state."""
    for number, pick in enumerate(("inner", "middle", "optimizer")):
        jobs = [Job(layout, True, seed, main_grad=True) for seed in (0, 3)]
        states = [
            {"model": job.bare, "optimizer": getattr(job, pick), "scheduler": job.scheduler}
            for job in jobs
        ]
        if number == 0:
            gc.freeze()  # which hides the wrappers from a search
        advance(jobs[0], (1, 2))
        anyshard.save(pick, states[0])
        assert_saved(pick, expected[2])
        anyshard.load(pick, states[1])
        advance(jobs[1], (3, 4))
        assert_holds(jobs[1], expected[4])


def weights_alone(layout, expected):
    """The masters of an optimizer that was left out of the load do not undo it."""
    first = Job(layout, True)
    anyshard.save("weights", {"model": first.model})
    for to in (None, "scratch"):
        job = Job(layout, True, seed=3)
        if to:
            anyshard.offload(job.optimizer, to=to)
        advance(job, (1,))
        anyshard.load("weights", {"model": job.bare})
        masters = {f"{name}/master": values for name, values in expected[0].items()}
        assert assert_holds(job, expected[0] | masters, skip="/beta|/moment") & masters.keys()


def offloaded(layout, half, expected):
    for to in ("cpu", "scratch"):
        first, second = Job(layout, half), Job(layout, half, seed=3)
        advance(first, (1,))
        for job in (first, second):
            anyshard.offload(job.optimizer, to=to)
        advance(first, (2,))
        anyshard.save(f"saved-{to}", first.state)
        assert_saved(f"saved-{to}", expected[2])
        anyshard.load(f"saved-{to}", second.state)
        moments = [tensor for table in ("moment1", "moment2") for tensor in _table(second, table)]
        assert moments and all(hasattr(tensor, "_anyshard_shard") for tensor in moments)
        advance(second, (3,))
        anyshard.reload(second.optimizer)
        advance(second, (4,))
        assert_holds(second, expected[4])


def _table(job, field):
    return job.inner._accumulators[field].values()


def stage_3_while_gathered(expected):
    first, second = Job("stage3"), Job("stage3", seed=3)
    advance(first, (1, 2))
    first.model.init_slice_param()  # whole parameters of zeros, beside the slices
    anyshard.save("zeros", first.state)
    anyshard.save("tensors", {"weight": first.bare[0].weight})
    assert_saved("zeros", expected[2])
    assert np.array_equal(anyshard.open("tensors")["weight"], expected[2]["0.weight"])

    second.model.get_all_parameters()
    anyshard.load("zeros", second.state)
    anyshard.save("gathered", second.state)
    assert_saved("gathered", expected[2])
    advance(second, (3, 4))
    assert_holds(second, expected[4])

    with paddle.no_grad():  # the next layer's weights are fetched ahead, and it does not run
        second.bare[0](paddle.to_tensor([1]))
    assert second.bare[1].up.weight.name in second.model._task_flow.full_param
    anyshard.load("zeros", second.state)
    assert second.bare[1].up.weight.name not in second.model._task_flow.full_param
    advance(second, (3, 4))
    assert_holds(second, expected[4])


def stage_3_with_frozen_and_tied_weights():
    dist.init_parallel_env()
    paddle_stubs.allow_sharding()

    def build(seed):
        paddle.seed(seed)
        model = nn.Sequential(*(nn.Linear(9, 9) for _ in range(4)))
        model[1].weight.stop_gradient, model[3].weight = True, model[2].weight
        trained = [p for p in model.parameters() if not p.stop_gradient]
        inner = paddle.optimizer.Momentum(0.1, parameters=trained)
        wrapped = dist.sharding.group_sharded_parallel(model, inner, "p_g_os", segment_size=10)
        return {"model": wrapped[0], "optimizer": wrapped[1]}

    def step(state):
        loss = state["model"](paddle.ones([2, 9]) + dist.get_rank()).square().mean()
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].clear_grad()
        return float(loss)

    first, second = build(0), build(1)
    step(first)
    anyshard.save("saved", first)
    for _ in range(2):  # a backward pass leaves the frozen weight gathered
        anyshard.load("saved", second)
        losses = [step(second) for _ in range(3)]
    assert losses == [step(first) for _ in range(3)]


def all_gather_in_the_forward_pass(expected):
    """After a step, most buckets have only this rank's range up to date."""
    jobs = [Job("split-small", seed=seed) for seed in (0, 3)]
    for job in jobs:
        assert len(job.optimizer._comm_buffer_list) > 1
        job.optimizer._set_all_gather_overlap_forward(True, job.model)
        advance(job, (1, 2))
    assert any(b.status == b.Status.SHARDED for b in jobs[0].optimizer._comm_buffer_list)
    anyshard.save("saved", jobs[0].state)
    assert_saved("saved", expected[2])
    anyshard.load("saved", jobs[1].state)
    advance(jobs[1], (3, 4))
    loss_of(jobs[1], 5, 0)
    assert_holds(jobs[1], expected[4])


def all_gather_in_a_pipeline():
    """Its buckets are its own. A CPU cannot run it, so what a step would leave is made by hand."""
    paddle_stubs.allow_sharding()
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "pp_degree": 2, "sharding_degree": 2}
    strategy.hybrid_configs["sharding_configs"].split_param = True
    strategy.hybrid_configs["pp_configs"].sharding_comm_overlap = True
    fleet.init(is_collective=True, strategy=strategy)
    dist.ParallelEnv._device_id = 0  # which it asks for, and a CPU build does not set
    layers = [fleet.meta_parallel.LayerDesc(nn.Linear, 9, 20) for _ in range(2)]
    topology = fleet.get_hybrid_communicate_group().topology()
    bare = fleet.meta_parallel.PipelineLayer(layers, topology=topology)
    model = fleet.distributed_model(bare)
    optimizer = fleet.distributed_optimizer(paddle.optimizer.AdamW(parameters=bare.parameters()))
    with raises(anyshard.StateMismatchError, "register_sharding_comm_overlap_hook"):
        anyshard.save("before", {"model": model, "optimizer": optimizer})
    model.register_sharding_comm_overlap_hook(optimizer)
    anyshard.save("before", {"model": model, "optimizer": optimizer})
    optimizer._collect_comm_buffers()
    for bucket in optimizer._comm_buffer_list:
        bucket.status, half = bucket.Status.SHARDED, bucket.param_storage.shape[0] // 2
        other = 1 - optimizer._sharding_rank
        bucket.param_storage._slice(other * half, (other + 1) * half).zero_()
    anyshard.save("after", {"model": model, "optimizer": optimizer})
    before, after = anyshard.open("before"), anyshard.open("after")
    for name in ("model/0.weight", "model/1.weight"):
        assert np.all(before[name]) and np.array_equal(after[name], before[name])


def loading_before_wrapping(layout, half, path, expected, works):
    job = Job(layout, half, seed=3, wrap=False)
    anyshard.load(path, job.state)
    job.wrap()
    if works:
        advance(job, (3, 4))
        anyshard.save("saved", job.state)
        assert_saved("saved", expected[4])
        return
    with raises(anyshard.CheckpointError, "loaded before .* took it over"):
        advance(job, (3,))


def a_bare_optimizer_that_is_wrapped_after_a_save():
    """Its first parameter stays where it is, and the wrapper marks only the optimizer around it."""
    job = Job("stage3", True, main_grad=True, wrap=False)
    job.inner._param_groups.sort(key=lambda parameter: parameter._numel())
    anyshard.save("before", {"model": job.bare, "optimizer": job.inner})
    job.wrap()
    advance(job, (1,))
    anyshard.save("bare", {"model": job.bare, "optimizer": job.inner})
    anyshard.save("wrapped", {"model": job.model, "optimizer": job.optimizer})
    assert set(anyshard.open("bare")) == set(anyshard.open("wrapped"))


def masters_alone(layout, expected):
    first, second = Job(layout, True), Job(layout, True, seed=3)
    advance(first, (1, 2))
    anyshard.save("saved", first.state, omit="weights")
    anyshard.load("saved", second.state)
    assert_holds(second, expected[2])


def state_that_paddle_loaded(layout, half, expected):
    """`set_state_dict` of each rank's own file leaves the state for the next step to apply."""
    with paddle.utils.unique_name.guard():
        first = Job(layout, half)
        advance(first, (1, 2))
    paddle.save(first.optimizer.state_dict(), own := f"{dist.get_rank()}.pdopt")
    anyshard.save("weights", {"model": first.model})
    with paddle.utils.unique_name.guard():
        second = Job(layout, half)
        anyshard.load("weights", {"model": second.model})
        second.optimizer.set_state_dict(paddle.load(own))
        anyshard.save("saved", second.state)
    assert_saved("saved", expected[2])


def fused_parameters_with_other_counts():
    job = Job("fusion", wrap=False)
    parameters = job.bare.parameters()
    for stepped in (parameters, parameters[::3]):
        sum(parameter.sum() for parameter in stepped).backward()
        job.inner.step()
        job.inner.clear_grad(set_to_zero=False)
    anyshard.save("saved", job.state)
    fused = Job("fusion", seed=3)
    before = _wide(fused.bare[0].weight)
    with raises(anyshard.StateMismatchError, "beta1_pow_acc.* differ"):
        anyshard.load("saved", fused.state)
    assert np.array_equal(_wide(fused.bare[0].weight), before)


def fused_parameters_that_were_never_stepped():
    job = Job("fusion", wrap=False)
    sum(parameter.sum() for parameter in job.bare.parameters()[::3]).backward()
    job.inner.step()
    anyshard.save("saved", job.state)
    stepped = {name: _wide(tensor) for name, _, tensor in job.tensors()}
    fused = Job("fusion", seed=3)
    advance(fused, (1,))
    anyshard.load("saved", fused.state)
    zeros = {f"{n}/moment{i}": np.zeros(p.shape) for n, p in job.named() for i in (1, 2)}
    assert assert_holds(fused, zeros | stepped, skip="beta") - stepped.keys()


def paddles_own_offload():
    dist.init_parallel_env()
    paddle_stubs.allow_sharding()
    for level in ("os_g", "p_g_os"):
        model = nn.Linear(9, 9)
        model.to(dtype="float16")
        inner = paddle.optimizer.AdamW(parameters=model.parameters(), multi_precision=True)
        wrapped = dist.sharding.group_sharded_parallel(
            model, inner, level, offload=True, segment_size=10
        )
        for layer, optimizer in (wrapped[:2], (model, inner)):
            with raises(anyshard.StateMismatchError, "offload=True"):
                anyshard.save("saved", {"model": layer, "optimizer": optimizer})
    assert not Path("saved").exists()


def freed_weights():
    job = Job("split")
    advance(job, (1,))
    job.optimizer._comm_buffer_list[0]._clear_param_storage()
    with raises(anyshard.StateMismatchError, "clear_param_storage|no memory"):
        anyshard.save("saved", job.state)
