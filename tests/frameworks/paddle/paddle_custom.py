"""Layers and optimizers that anyshard does not know. Each case runs on the ranks."""

from unittest.mock import patch

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import dygraph_sharding_optimizer
from paddle.distributed.flex_checkpoint.dcp.sharded_weight import ShardedWeight, shard_weight
from paddle_cases import net, raises, same, step
from paddle_layouts import Job
from paddle_sharded import advance, assert_holds, assert_saved

import anyshard
from anyshard.frameworks.paddle import private
from support import paddle_stubs

WHOLE = np.arange(96, dtype=np.float32).reshape(4, 4, 6)


class Pieces(nn.Layer):
    """Has its share of `WHOLE` three times, and says so in three ways."""

    def __init__(self, values):
        super().__init__()
        rank, world = dist.get_rank(), dist.get_world_size()
        self.flat_range = slice(rank * 96 // world, (rank + 1) * 96 // world)
        for name, piece in {
            "columns": np.split(values, world, 2)[rank],
            "stacked": np.split(values, world)[rank],
            "flat": values.ravel()[self.flat_range],
        }.items():
            self.add_parameter(name, paddle.create_parameter(piece.shape, "float32"))
            getattr(self, name).set_value(np.ascontiguousarray(piece))

    def forward(self):
        return sum(parameter.square().sum() for parameter in self.parameters())

    def sharded_state_dict(self, structured_name_prefix=""):
        group, shape = dist.collective._get_global_group(), WHOLE.shape
        weights = [
            shard_weight("columns", self.columns, 2, group),
            shard_weight("stacked", self.stacked.reshape([-1, 6]), 0, group),
            ShardedWeight("flat", self.flat, shape, shape, (0, 0, 0), True, self.flat_range),
        ]
        return {structured_name_prefix + weight.key: weight for weight in weights}


class Experts(nn.Layer):
    """Gives its experts their global numbers only in `sharded_state_dict`."""

    def __init__(self, scale):
        super().__init__()
        count = 2 // dist.get_world_size()
        self.first = count * dist.get_rank()
        self.experts = nn.LayerList([nn.Linear(2, 2, bias_attr=False) for _ in range(count)])
        for number, expert in enumerate(self.experts, self.first):
            expert.weight.set_value(paddle.full([2, 2], scale * (number + 1.0)))

    def sharded_state_dict(self, structured_name_prefix=""):
        weights = super().sharded_state_dict().values()
        keys = (f"experts.{self.first + i}.weight" for i in range(len(weights)))
        return {structured_name_prefix + key: w for key, w in zip(keys, weights, strict=True)}


def _described(scale):
    model = nn.LayerDict({"pieces": Pieces(scale * WHOLE), "moe": Experts(scale)})
    optimizer = paddle.optimizer.Momentum(0.0, parameters=model.parameters())
    return {"model": model, "optimizer": optimizer}


def layers_that_describe_themselves():
    dist.init_parallel_env()
    first, second = _described(1), _described(0)
    first["model"]["pieces"]().backward()
    first["optimizer"].step()
    anyshard.save("saved", first)
    saved = anyshard.open("saved")
    for name in ("columns", "stacked", "flat"):
        assert np.array_equal(saved[f"model/pieces.{name}"], WHOLE)
        assert np.array_equal(saved[f"optimizer/model/pieces.{name}/velocity"], 2 * WHOLE)
    assert [saved[f"model/moe.experts.{i}.weight"][0, 0] for i in (0, 1)] == [1, 2]
    anyshard.load("saved", second)
    same(second["model"].parameters(), first["model"].parameters())
    same(*(list(state["optimizer"].state_dict().values()) for state in (first, second)))


class Uneven(nn.Layer):
    """Has a flat range of `WHOLE`. Of `rows` and `on_mesh`, the last of three ranks has nothing."""

    def __init__(self, values):
        super().__init__()
        rank, world = dist.get_rank(), dist.get_world_size()
        self.flat_range = slice(rank * 96 // world, (rank + 1) * 96 // world)
        self.first_row = 0 if rank == 0 else len(values)
        for name, piece in {
            "flat": values.ravel()[self.flat_range],
            "rows": values[self.first_row :],
            "on_mesh": values[:2],
        }.items():
            self.add_parameter(name, paddle.create_parameter(piece.shape, "float32"))
            getattr(self, name).set_value(piece)
        if world > 1:
            dist.init_parallel_env()
            mesh = dist.ProcessMesh(list(range(world)))
            self.on_mesh = dist.shard_tensor(self.on_mesh, mesh, [dist.Shard(0)])

    def sharded_state_dict(self, structured_name_prefix):  # Paddle needs no default of a sublayer
        shape, start = WHOLE.shape, (self.first_row, 0, 0)
        weights = [
            ShardedWeight("flat", self.flat, shape, shape, (0, 0, 0), True, self.flat_range),
            ShardedWeight("rows", self.rows, tuple(self.rows.shape), shape, start),
        ]
        return {structured_name_prefix + weight.key: weight for weight in weights}


def train_uneven_shards(source, steps, destination):
    model = nn.Sequential(Uneven(0 * WHOLE if source else WHOLE))
    optimizer = paddle.optimizer.AdamW(0.1, parameters=model.parameters())
    state = {"model": model, "optimizer": optimizer}
    if source:
        anyshard.load(source, state)
    for _ in range(steps):
        for parameter in model.parameters():
            (parameter * parameter).backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
    anyshard.save(destination, state)


def descriptions_that_cannot_be_used():
    dist.init_parallel_env()

    class Copied(nn.Linear):
        def sharded_state_dict(self, structured_name_prefix=""):
            group = dist.collective._get_global_group()
            return {"weight": shard_weight("weight", self.weight * 2, 0, group)}

    class Failing(nn.Linear):
        def sharded_state_dict(self, structured_name_prefix=""):
            return {"weight": fleet.get_hybrid_communicate_group()}

    paddle.seed(0)
    with raises(anyshard.StateMismatchError, "model/weight.*sharded_state_dict.*declare"):
        anyshard.save("saved", {"model": Copied(2, 2)})
    with raises(anyshard.StateMismatchError, "model/weight.*ShardedWeight. Put the layer"):
        anyshard.save("saved", {"model": nn.Linear(2, 2).sharded_state_dict()})
    anyshard.save("saved", {"model": Failing(2, 2)})
    paddle.seed(dist.get_rank())
    with raises(anyshard.StateMismatchError, "ranks hold different values"):
        anyshard.save("other", {"model": Failing(2, 2)})


def a_described_layer_under_stage_3():
    """Its parameters have no memory while it is asked."""
    dist.init_parallel_env()
    paddle_stubs.allow_sharding()

    class Reshaping(nn.Linear):
        def sharded_state_dict(self, structured_name_prefix=""):
            return {
                "weight": ShardedWeight("weight", self.weight.reshape([-1]), (81,), (81,), (0,))
            }

    paddle.seed(0)
    model = Reshaping(9, 9)
    before, optimizer = model.weight.numpy(), paddle.optimizer.AdamW(parameters=model.parameters())
    wrapped, *_ = dist.sharding.group_sharded_parallel(model, optimizer, "p_g_os", segment_size=10)
    anyshard.save("saved", {"model": wrapped})
    assert np.array_equal(anyshard.open("saved")["model/weight"], before)


def a_plain_model_is_not_asked():
    dist.init_parallel_env()
    model = net(0)
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    asked = []
    for kind in (nn.Layer, paddle.optimizer.AdamW):
        kind.sharded_state_dict = lambda *args: asked.append(args)
    anyshard.save("saved", {"model": model, "optimizer": optimizer})
    assert not asked


def an_optimizer_that_describes_itself(expected):
    """Paddle's class for `split_param`, as if it were new: under another name, with no base."""
    known = dygraph_sharding_optimizer.DygraphShardingOptimizerV2
    jobs = [Job("split", True, seed) for seed in (0, 3)]
    methods = {
        key: value for key, value in vars(known).items() if key not in ("__dict__", "__weakref__")
    }
    unknown = type("Unknown", (), methods | {"__module__": __name__})
    states = []
    for job in jobs:
        twin = object.__new__(unknown)
        vars(twin).update(vars(job.optimizer._inner_opt))
        states.append(job.state | {"optimizer": twin})
    advance(jobs[0], (1, 2))
    with patch.object(private, "sharding_classes", list):
        with raises(anyshard.StateMismatchError, "Unknown.*before its first step"):
            anyshard.save("early", states[1])
        anyshard.save("saved", states[0])
        assert_saved("saved", expected[2])
        jobs[1].optimizer._assign_slice_grad()  # gives its slices their shapes, but no state
        anyshard.load("saved", states[1])
    advance(jobs[1], (3, 4))
    assert_holds(jobs[1], expected[4], skip="beta")  # a slice of padding alone is not described


class Wrapper(paddle.optimizer.Optimizer):
    """Steps an optimizer that it holds, and counts."""

    def __init__(self, parameters, inner):
        super().__init__(0.1, parameters)
        self.inner, self.count = inner, 0

    def step(self):
        self.count += 1
        self.inner.set_lr(0.1 / self.count)
        self.inner.step()

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "count": self.count}

    def set_state_dict(self, state):
        self.inner.set_state_dict(state["inner"])
        self.count = state["count"]


def a_wrapper_that_steps_the_parameters():
    def build(seed):
        model = net(seed)
        inner = paddle.optimizer.Adam(parameters=model.parameters())
        return {"model": model, "optimizer": Wrapper(model.parameters(), inner)}

    first, second = build(0), build(1)
    step(*first.values(), 2)
    anyshard.save("saved", first)
    anyshard.load("saved", second)
    for state in (first, second):
        step(*state.values(), 2)
    same(second["model"].parameters(), first["model"].parameters())


def _copies(model):
    copies = [paddle.create_parameter(p.shape, "float32") for p in model.parameters()]
    for copy, parameter in zip(copies, model.parameters(), strict=True):
        copy.set_value(parameter.astype("float32"))
    return copies


def wrappers_that_step_other_tensors():
    model = net(0, half=True)

    def refused(optimizer, cause):
        with raises(anyshard.StateMismatchError, cause):
            anyshard.save("saved", {"model": model, "optimizer": optimizer})

    inner = paddle.optimizer.Adam(parameters=_copies(model))
    refused(Wrapper(model.parameters(), inner), "Wrapper has its optimizer step other tensors")

    class OwnMasters(paddle.optimizer.SGD):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.wide = _copies(model)

    refused(OwnMasters(parameters=model.parameters()), "OwnMasters keeps master weights in `wide`")

    driven = paddle.optimizer.Adam(parameters=model.parameters())  # by a wrapper that is left out
    with paddle.no_grad():
        driven._apply_optimize(None, None, [(p, paddle.ones_like(p)) for p in _copies(model)])
    refused(driven, "Adam steps .*, which are not among its parameters")

    both = Wrapper(model.parameters(), inner)
    both.others = [driven]
    refused(both, "Wrapper holds 2 optimizers")


class Plain:
    """A wrapper with no base class, which steps fp32 copies of the parameters."""

    def __init__(self, model, saves_copies):
        self.parameters, self.saves_copies = model.parameters(), saves_copies
        self.copies = _copies(model)
        self.inner = paddle.optimizer.SGD(0.001, parameters=self.copies)

    def step(self):
        pairs = list(zip(self.copies, self.parameters, strict=True))
        sum((copy * p.grad.astype("float32")).sum() for copy, p in pairs).backward()
        self.inner.step()
        for copy, parameter in pairs:
            parameter.copy_(copy.detach().astype(parameter.dtype), True)

    def clear_grad(self):
        for tensor in (*self.copies, *self.parameters):
            tensor.clear_gradient(False)

    def state_dict(self):
        return {"copies": self.copies if self.saves_copies else []}

    def load_state_dict(self, state):
        for copy, saved in zip(self.copies, state["copies"], strict=True):
            copy.set_value(saved)


def a_wrapper_without_a_base_class():
    def build(seed, saves_copies=True):
        model = net(seed, half=True)
        return {"model": model, "optimizer": Plain(model, saves_copies)}

    with raises(anyshard.StateMismatchError, "Plain steps .* tensors that are neither"):
        anyshard.save("saved", build(0, saves_copies=False))
    first, second = build(0), build(1)
    step(*first.values())
    anyshard.save("saved", first)
    anyshard.load("saved", second)
    for state in (first, second):
        step(*state.values())
    same(second["optimizer"].copies, first["optimizer"].copies)


def masters_in_a_custom_state_dict():
    class OwnMasters(paddle.optimizer.SGD):
        def state_dict(self):
            return super().state_dict() | {"wide": self.wide}

        def set_state_dict(self, state):
            self.wide = state.pop("wide")
            super().set_state_dict(state)

    def build(seed):
        model = net(seed, half=True)
        optimizer = OwnMasters(parameters=model.parameters())
        optimizer.wide = [p.astype("float32").detach() * 1.0001 for p in model.parameters()]
        return {"model": model, "optimizer": optimizer}

    first, second = build(0), build(1)
    anyshard.save("saved", first)
    anyshard.load("saved", second)
    same(second["optimizer"].wide, first["optimizer"].wide)
