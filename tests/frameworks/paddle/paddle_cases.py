"""Cases for the Paddle front end. Each runs on the ranks, in .venv-paddle, and checks itself."""

import errno
import logging.handlers
import os
import re
from contextlib import contextmanager
from itertools import count as counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle_layouts import start

import anyshard


@contextmanager
def raises(kind, pattern):
    try:
        yield
    except kind as error:
        assert re.search(pattern, str(error)), error
    else:
        raise AssertionError(f"nothing raised {pattern}")


def same(ours, theirs):
    assert len(ours) == len(theirs) > 0
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(a.numpy(), b.numpy())


def net(seed, half=False):
    paddle.seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3))
    for parameter in model.parameters() if half else ():
        narrow = parameter.astype("bfloat16")
        parameter.get_tensor()._share_data_with(narrow.get_tensor())
    return model


def step(model, optimizer, count=1):
    for _ in range(count):
        sum((p.astype("float32") + 1).sin().sum() for p in model.parameters()).backward()
        optimizer.step()
        optimizer.clear_grad()


def by_shapes(shapes):
    model = nn.Layer()
    for name, shape in shapes.items():
        owner, (*parents, leaf) = model, name.split(".")
        for parent in parents:
            owner = owner._sub_layers.setdefault(parent, nn.Layer())
        owner.add_parameter(leaf, paddle.create_parameter(list(shape), "float32"))
    return model


def save_by_shapes(path, **models):
    anyshard.save(path, {key: by_shapes(shapes) for key, shapes in models.items()})


def load_by_shapes(path, shapes):
    model = by_shapes(shapes)
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    anyshard.load(path, {"model": model, "optimizer": optimizer})
    state = optimizer.state_dict()
    return {
        name: (p.numpy(), state[f"{p.name}_moment1_0"].numpy())
        for name, p in model.named_parameters()
    }


def every_optimizer():
    makers = {
        name: getattr(paddle.optimizer, name)
        for name in "SGD Momentum Adagrad Adadelta Adamax RMSProp Lamb NAdam RAdam Rprop".split()  # noqa: SIM905
    }
    makers["ASGD"] = lambda rate, **k: paddle.optimizer.ASGD(rate, batch_num=2, **k)
    makers["amsgrad"] = lambda rate, **k: paddle.optimizer.Adam(rate, amsgrad=True, name="x", **k)
    makers["multi"] = lambda rate, **k: paddle.optimizer.Adam(rate, use_multi_tensor=True, **k)
    for name, make in makers.items():
        runs = [
            (m, make(rate, parameters=m.parameters())) for m, rate in [(net(0), 0.1), (net(1), 0.3)]
        ]
        step(*runs[0], 2)
        for stepped in (0, 1):
            step(*runs[1], stepped)
            anyshard.save(name, dict(zip(("model", "optimizer"), runs[0], strict=True)))
            anyshard.load(name, dict(zip(("model", "optimizer"), runs[1], strict=True)))
            for one in runs:
                step(*one, 2)
            same(runs[0][0].parameters(), runs[1][0].parameters())


def groups_follow_names():
    def build(seed, order, scale, decay):
        model = net(seed)
        groups = [
            {"params": model[0].parameters(), "learning_rate": scale, "weight_decay": decay},
            {"params": model[2].parameters()[::order], "beta1": 0.5},
        ]
        schedule = paddle.optimizer.lr.StepDecay(0.1, 1, 0.5)
        optimizer = paddle.optimizer.AdamW(schedule, parameters=groups[::order])
        return {"model": model, "optimizer": optimizer}, schedule

    (first, schedule), (second, _) = build(0, 1, 0.25, 0.3), build(1, -1, 2.0, 0.0)
    step(*first.values(), 2)
    schedule.step()
    anyshard.save("saved", first)
    anyshard.load("saved", second)  # the schedule comes with its optimizer, as in Paddle
    for state in (first, second):
        step(*state.values())
    same(first["model"].parameters(), second["model"].parameters())
    assert not any("linear_" in name for name in anyshard.open("saved"))


def state_that_set_state_dict_put_aside():
    states = []
    for seed in (0, 1):
        with paddle.utils.unique_name.guard():
            model = net(seed)
            optimizer = paddle.optimizer.Adam(parameters=model.parameters())
            if states:
                optimizer.set_state_dict(states[0])
            else:
                step(model, optimizer)
                states.append(optimizer.state_dict())
            anyshard.save(str(seed), {"model": model, "optimizer": optimizer})
    name = "optimizer/model/0.weight/exp_avg"
    assert np.array_equal(anyshard.open("0")[name], anyshard.open("1")[name])


def state_put_aside_under_other_names():
    runs = [(m, paddle.optimizer.Adam(parameters=m.parameters())) for m in (net(0), net(1))]
    step(*runs[0])
    model, optimizer = runs[1]
    optimizer.set_state_dict(runs[0][1].state_dict())
    with raises(anyshard.StateMismatchError, "set_state_dict.*linear_0"):
        anyshard.save("saved", {"model": model, "optimizer": optimizer})
    assert optimizer.state_dict().keys() == runs[0][1].state_dict().keys()


def warm_restarts():
    def build(factor):
        model, schedule = net(0), paddle.optimizer.lr.CosineAnnealingWarmRestarts(0.1, 3, factor)
        optimizer = paddle.optimizer.SGD(schedule, parameters=model.parameters())
        return schedule, [{"scheduler": schedule}, {"model": model, "optimizer": optimizer}]

    def rates(schedule, count):
        return [(schedule.step(), schedule())[1] for _ in range(count)]

    for factor, steps, way in [(1, 7, 0), (2, 2, 1), (2, 9, 0), (3, 14, 1)]:
        (first, saved), (second, loaded) = build(factor), build(factor)
        rates(first, steps)
        anyshard.save("saved", saved[way])
        anyshard.load("saved", loaded[way])
        assert rates(second, 40) == rates(first, 40)


def masters_that_a_multi_tensor_step_has_listed():
    """Paddle has no bf16 Adam for a CPU, so only its lists are made."""
    model = net(0, half=True)
    optimizer = paddle.optimizer.Adam(
        parameters=model.parameters(), multi_precision=True, use_multi_tensor=True
    )
    block = paddle.static.default_main_program().global_block()
    optimizer._multi_tensor_init(block, model.parameters(), 0)
    assert len(optimizer._master_weight_dict["FP16_DenseTensor"][0]) == 4
    anyshard.save("saved", {"model": net(1, half=True)})
    anyshard.load("saved", {"model": model})
    assert not any(optimizer._param_dict["FP16_DenseTensor"])  # so the next step lists anew
    optimizer._multi_tensor_init(block, model.parameters(), 0)
    listed = optimizer._master_weight_dict["FP16_DenseTensor"][0]
    same(listed, [p.astype("float32") for p in net(1, half=True).parameters()])


def a_bare_numpy_file(path, weight):
    model = nn.Linear(3, 3, bias_attr=False)
    anyshard.load(path, {"model": model})
    assert np.array_equal(model.weight.numpy(), weight)


def shared_layers():
    parallel, topology = fleet.meta_parallel, start(pp=2).topology()
    dist.ParallelEnv._device_id = 0  # which it asks for, and a CPU build does not set

    def build(virtual):
        def head(layer, x):
            return x @ layer.weight.T

        layers = [
            parallel.SharedLayerDesc("words", nn.Embedding, None, "weight", 5, 4),
            *[parallel.LayerDesc(nn.Linear, 4, 4) for _ in range(4)],
            parallel.SharedLayerDesc("words", nn.Embedding, head, "weight", 5, 4),
        ]
        model = parallel.PipelineLayer(
            layers,
            topology=topology,
            seg_method="layer:Linear",
            num_virtual_pipeline_stages=virtual,
        )
        return {"model": model, "optimizer": paddle.optimizer.Adam(parameters=model.parameters())}

    def words(state):
        weight = state["model"].shared_layers["words"].weight
        return [weight, state["optimizer"].state_dict()[f"{weight.name}_moment1_0"]]

    for saving, loading in [(1, 2), (2, 1)]:
        first, second = build(saving), build(loading)
        step(*first.values())
        anyshard.save("saved", first)
        anyshard.load("saved", second)
        same(words(second), words(first))
        names = {name for name in anyshard.open("saved") if re.fullmatch("model/.*weight", name)}
        assert names == {f"model/{n}.weight" for n in (*range(1, 5), "shared_layers.words")}


def scaler_tensors_and_generators():
    start()
    tracker = fleet.meta_parallel.get_rng_state_tracker()
    tracker.add("local_seed", 5)

    def draw():
        with tracker.rng_state("local_seed"):
            tracked = paddle.rand([3])
        return [tracked, paddle.rand([3])]

    def scaler(scale):
        made = paddle.amp.GradScaler(init_loss_scaling=scale)
        # A CPU disables it, and then it has no state.
        vars(made).update(_enable=True, _scale=paddle.to_tensor([scale]), _incr_count=int(scale))
        vars(made).update(_incr_ratio=2.0, _decr_ratio=0.5, _decr_count=0)
        vars(made).update(_incr_every_n_steps=9, _decr_every_n_nan_or_inf=1)
        vars(made).update(_use_dynamic_loss_scaling=True)
        return made

    table = paddle.arange(12, dtype="int32").reshape([3, 4])
    state = {"scaler": scaler(8.0), "rng": anyshard.RNG(), "view": table.T, "lazy": [table[1]]}
    anyshard.save("saved", state)
    drawn = draw()
    state |= {"scaler": scaler(2.0), "view": paddle.zeros([4, 3], "int32"), "lazy": None}
    anyshard.load("saved", state)
    same([*draw(), state["view"], state["lazy"][0]], [*drawn, table.T, table[1]])
    assert (state["scaler"]._scale.item(), state["scaler"]._incr_count) == (8.0, 8)


def masters():
    """Paddle has no bf16 Adam for a CPU, but an offloaded one steps the masters."""

    def build(seed, to):
        model = net(seed, half=True)
        exempt = lambda name: name != model[0].bias.name  # noqa: E731
        optimizer = paddle.optimizer.AdamW(
            0.01, parameters=model.parameters(), weight_decay=0.5, apply_decay_param_fun=exempt
        )
        return {
            "model": model,
            "optimizer": anyshard.offload(optimizer, to=to, master_weights=True),
        }

    first, second, wide = build(0, "cpu"), build(1, "scratch"), net(0)
    for narrow, parameter in zip(first["model"].parameters(), wide.parameters(), strict=True):
        parameter.set_value(narrow.astype("float32"))
    reference = paddle.optimizer.AdamW(
        0.01,
        parameters=wide.parameters(),
        weight_decay=0.5,
        apply_decay_param_fun=lambda name: name != wide[0].bias.name,
    )
    for _ in range(3):
        sum(p.astype("float32").sum() for p in first["model"].parameters()).backward()
        sum(p.sum() for p in wide.parameters()).backward()
        for optimizer in (first["optimizer"], reference):
            optimizer.step()
            optimizer.clear_grad()
    same(list(first["optimizer"].state_dict()["master_weights"].values()), wide.parameters())
    same(first["model"].parameters(), [p.astype("bfloat16") for p in wide.parameters()])

    anyshard.save("saved", first)
    anyshard.load("saved", second)
    moments = [t for key, t in second["optimizer"].state_dict().items() if "moment" in key]
    assert len(moments) == 8 and all(mapped_from(t, "scratch") for t in moments)
    for state in (first, second):
        step(*state.values(), 2)
    same(first["model"].parameters(), second["model"].parameters())

    anyshard.load("saved", {"model": second["model"]})  # the masters must not undo this
    masters = list(second["optimizer"].state_dict()["master_weights"].values())
    same(masters, [p.astype("float32") for p in second["model"].parameters()])
    anyshard.reload(second["optimizer"])
    state = second["optimizer"].state_dict()
    assert not any(mapped_from(t, "scratch") for key, t in state.items() if "moment" in key)
    same(list(state["master_weights"].values()), masters)


def mapped_from(tensor, folder):
    for line in Path("/proc/self/maps").read_text().splitlines():
        low, high = (int(bound, 16) for bound in line.split()[0].split("-"))
        if low <= tensor.data_ptr() < high:
            return str(Path(folder).absolute()) in line
    raise AssertionError("the tensor lies nowhere")


def refusals():
    model = net(0)
    with raises(anyshard.StateMismatchError, "LBFGS"):
        optimizer = paddle.optimizer.LBFGS(parameters=model.parameters())
        anyshard.save("saved", {"model": model, "optimizer": optimizer})
    with raises(anyshard.CheckpointError, "Adam and AdamW.*not SGD"):
        anyshard.offload(paddle.optimizer.SGD(parameters=model.parameters()))
    with paddle.LazyGuard():
        lazy = nn.Linear(2, 2)
    with raises(anyshard.StateMismatchError, "model/weight.*LazyGuard"):
        anyshard.save("saved", {"model": lazy})


def the_accelerator_path():
    """The code for other devices, on tensors that happen to be on the CPU."""
    from anyshard.engine.read.plan import targets_of
    from anyshard.engine.shards import LocalShard
    from anyshard.frameworks.paddle.devices import ACCELERATOR, BoxView
    from anyshard.layout import Box, Layout

    whole = np.arange(24, dtype=np.uint16).reshape(4, 6) + 0x3F80
    layouts = [Layout.box((4, 6), Box((1, 2), (3, 3))), Layout.flat((4, 6), 3, 17)]
    for layout, expected in zip(layouts, [whole[1:, 2:5], whole.ravel()[3:20]], strict=True):
        tensor = paddle.ones(list(layout.local_shape), "bfloat16")
        local = LocalShard(BoxView.of(tensor, "bfloat16"), "bfloat16", layout, ACCELERATOR)
        ACCELERATOR.zero(local.data)
        assert not tensor.numpy().any()
        for target in targets_of(local):
            for box in target.box.chunks(2):
                target.put(box, whole[box.slices()])
            into = np.empty(target.box.shape, np.uint16)
            ACCELERATOR.download(local.view(target.box), into)
            assert np.array_equal(into, whole[target.box.slices()])
        assert np.array_equal(tensor.numpy(), expected)


def tensors_of_any_shape_on_an_accelerator():
    """A save, a load and the replica check, with every tensor taken to be on a device."""
    dist.init_parallel_env()

    def build(scale):
        model = nn.Layer()
        for shape in [(), (1,), (0, 3), (700, 130)]:
            model.register_buffer(f"of_{len(model.buffers())}", paddle.full(shape, scale))
        model.weight = paddle.create_parameter((700, 130), "float32")
        model.weight.set_value(model.of_3)
        return model

    first, second = build(2.0), build(0.0)
    with patch.object(paddle.base.core.Place, "is_cpu_place", lambda _: False):
        anyshard.save("saved", {"model": first})
        anyshard.load("saved", {"model": second})
    same(second.state_dict().values(), first.state_dict().values())
    with paddle.no_grad():
        second.weight[500:] = dist.get_rank()
    with (
        patch.object(paddle.base.core.Place, "is_cpu_place", lambda _: False),
        raises(anyshard.StateMismatchError, "ranks hold different values for model/weight"),
    ):
        anyshard.save("drifted", {"model": second})


def a_sample_on_an_accelerator():
    """The replica check's sample comes from all over a tensor, as it does in host memory."""
    from anyshard.engine.save.replicas import _sample
    from anyshard.frameworks.paddle.devices import ACCELERATOR, BoxView

    for shape in [(700, 130), (9, 300, 40), (70_000,)]:
        values = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
        for turn in (1, 2, 13):
            view = _sample(BoxView.of(paddle.to_tensor(values), "int32")[1:], turn)
            into = np.empty(view.shape, np.int32)
            ACCELERATOR.download(view, into)
            assert np.array_equal(into, _sample(values[1:], turn))


def _offloadable(seed):
    model = net(seed)
    optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters())
    return {"model": model, "optimizer": optimizer}


def _failing(name, after, code):
    """Makes a function of `os` fail once it has been called so many times."""
    real, calls = getattr(os, name), counter()

    def call(*args):
        if next(calls) >= after:
            raise OSError(code, os.strerror(code))
        return real(*args)

    return patch.object(os, name, call)


def a_disk_that_fails_in_a_step():
    state, twin = _offloadable(0), _offloadable(0)
    anyshard.offload(state["optimizer"], to="scratch")
    step(*state.values())
    anyshard.save("saved", state)
    with _failing("pwrite", 3, errno.EIO), raises(anyshard.CheckpointError, "cut short"):
        step(*state.values())
    for refused in (
        state["optimizer"].step,
        lambda: anyshard.save("torn", state),
        lambda: anyshard.reload(state["optimizer"]),
    ):
        with raises(anyshard.CheckpointError, "partly updated"):
            refused()
    state["optimizer"].clear_grad()
    anyshard.load("saved", state)
    step(*state.values())
    step(*twin.values(), 2)
    same(state["model"].parameters(), twin["model"].parameters())


def a_disk_that_fills_in_a_later_group():
    model = net(0)
    groups = [{"params": model[i].parameters()} for i in (0, 2)]
    optimizer = anyshard.offload(paddle.optimizer.AdamW(parameters=groups), to="scratch")
    with (
        _failing("posix_fallocate", 4, errno.ENOSPC),
        raises(anyshard.CheckpointError, "cut short"),
    ):
        step(model, optimizer)
    with raises(anyshard.CheckpointError, "partly updated"):
        optimizer.step()


def an_offload_that_fails():
    for first in (None, "cpu"):
        state, twin = _offloadable(0), _offloadable(0)
        optimizer = state["optimizer"]
        step(*state.values())
        if first:
            anyshard.offload(optimizer, to=first)
        before = {key: tensor.data_ptr() for key, tensor in optimizer.state_dict().items()}
        with _failing("posix_fallocate", 4, errno.ENOSPC):
            with raises(anyshard.CheckpointError, "is full"):
                anyshard.offload(optimizer, to="scratch", master_weights=True)
            assert {k: tensor.data_ptr() for k, tensor in optimizer.state_dict().items()} == before
            assert not optimizer._multi_precision
            step(*state.values())
        step(*twin.values(), 2)
        same(state["model"].parameters(), twin["model"].parameters())


def ranks_that_differ():
    dist.init_parallel_env()
    rank = dist.get_rank()

    def build():
        paddle.seed(0)
        model = nn.LayerDict({"norm": nn.BatchNorm1D(2), "cut": nn.Linear(2, 1 + rank)})
        anyshard.declare(model["cut"], weight=anyshard.Split(1), bias=anyshard.Split(0))
        return model

    model, fresh = build(), build()
    model["norm"](paddle.rand([4, 2]) + rank)
    model["cut"].bias.set_value(paddle.full([1 + rank], rank + 1.0))
    anyshard.save("saved", {"model": model})
    anyshard.load("saved", {"model": fresh})
    same(fresh.parameters(), model.parameters())
    assert anyshard.open("saved")["model/cut.bias"].tolist() == [1, 2, 2]

    model["norm"].weight.set_value(paddle.full([2], float(rank)))
    with raises(anyshard.StateMismatchError, "norm.weight"):
        anyshard.save("other", {"model": model})
    if rank == 0:
        with raises(anyshard.CheckpointError, "timeout of 2 s"):
            anyshard.save("alone", {"model": fresh}, timeout=2)


def private_api():
    """What the other cases cannot reach on a CPU is at least still there, under these names."""
    import inspect

    from paddle.distributed.fleet.meta_parallel import meta_parallel_base
    from paddle.distributed.fleet.utils import mix_precision_utils

    from anyshard.frameworks.paddle import private

    assert private.renormalises(nn.Embedding(2, 2, max_norm=1.0))
    assert not private.renormalises(nn.Embedding(2, 2))
    wrappers = private.LAYER_WRAPPERS | private.OPTIMIZER_WRAPPERS
    for kind in (
        meta_parallel_base.MetaParallelBase,
        mix_precision_utils.MixPrecisionLayer,
        mix_precision_utils.MixPrecisionOptimizer,
    ):
        assert f"self.{wrappers[kind.__name__]} = " in inspect.getsource(kind)


def crossing_net():
    return nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 3))


def train_crossing(load, save, steps):
    """The twin of the PyTorch model in test_paddle_cases.py."""
    model, losses = crossing_net(), []
    schedule = paddle.optimizer.lr.ExponentialDecay(0.05, 0.8)
    optimizer = paddle.optimizer.AdamW(schedule, parameters=model.parameters())
    state = {"model": model, "optimizer": optimizer, "scheduler": schedule}
    anyshard.load(load, state)
    for _ in range(steps):
        loss = (model(paddle.arange(4)) - paddle.arange(12.0).reshape([4, 3])).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()
        losses.append(float(loss))
    anyshard.save(save, state)
    return losses


def warnings_without_a_scheduler(path):
    model, found = crossing_net(), logging.handlers.BufferingHandler(100)
    logging.getLogger("anyshard").addHandler(found)
    schedule = paddle.optimizer.lr.ExponentialDecay(0.05, 0.8)
    optimizer = paddle.optimizer.AdamW(schedule, parameters=model.parameters())
    state, counts = {"model": model, "optimizer": optimizer}, []
    for more in ({"scheduler": schedule}, {}):
        anyshard.load(path, state | more)
        counts.append(sum("schedule is not restored" in r.getMessage() for r in found.buffer))
    return counts


def documentation(blocks):
    namespace = {}
    for block in blocks:
        exec(block, namespace)
