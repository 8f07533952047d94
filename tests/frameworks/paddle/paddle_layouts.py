"""One small model under each of Paddle's layouts. Runs on the ranks, in .venv-paddle."""

import random
import sys
import zlib

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel

import anyshard

# Square and odd sizes, so that a transposition or an uneven cut shows.
WIDTH, HIDDEN, WORDS = 8, 12, 10


class Block(nn.Layer):
    def __init__(self, parallel=False, experts=range(2)):
        super().__init__()
        if parallel:
            self.up = meta_parallel.ColumnParallelLinear(WIDTH, HIDDEN, has_bias=True)
            self.down = meta_parallel.RowParallelLinear(HIDDEN, WIDTH)
        else:
            self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.experts = nn.LayerList([nn.Linear(WIDTH, WIDTH) for _ in experts])
        self.numbers = list(experts)
        anyshard.declare(self, experts=anyshard.Numbered(self.numbers))

    def forward(self, x):
        return x + self.down(self.up(x).tanh()) + sum(expert(x) for expert in self.experts) / 8


def _makers(parallel=False, experts=range(2)):
    embedding = meta_parallel.VocabParallelEmbedding if parallel else nn.Embedding
    return [
        (embedding, WORDS, WIDTH),
        *[(Block, parallel, experts)] * 4,
        (nn.Linear, WIDTH, 5),
    ]


def start(**degrees):
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {f"{k}_degree": v for k, v in ({"dp": 1} | degrees).items()}
    fleet.init(is_collective=True, strategy=strategy)
    return fleet.get_hybrid_communicate_group()


class Job:
    """A model and an optimizer, and for each parameter its global name and this rank's part."""

    def __init__(self, layout, half=False, seed=0):
        self.layout, world = layout, dist.get_world_size()
        degrees = {
            "sharding": {"sharding": world},
            "tensor": {"mp": world},
            "tensor+sharding": {"mp": 2, "sharding": 2},
            "pipeline": {"pp": world},
            "interleaved": {"pp": world},
        }.get(layout)
        self.topology = start(**degrees) if degrees else None
        if world > 1 and not degrees:
            dist.init_parallel_env()
        paddle.seed(seed)
        for _ in range(seed):  # shifts the generated names
            nn.Linear(1, 1)
        self.bare = self.model = self._model(world)
        if half:
            for parameter in self.bare.parameters():
                narrow = parameter.astype("bfloat16")  # amp.decorate does this, but not on a CPU
                parameter.get_tensor()._share_data_with(narrow.get_tensor())
        if layout.startswith("mesh"):
            self._shard(world)
        self.scheduler = paddle.optimizer.lr.LinearWarmup(
            paddle.optimizer.lr.ExponentialDecay(0.01, 0.9), 2, 0.001, 0.01
        )
        self.inner = self.optimizer = paddle.optimizer.AdamW(
            self.scheduler, parameters=self.bare.parameters(), multi_precision=half
        )
        if layout == "data":
            self.model = paddle.DataParallel(self.bare)
        elif layout.endswith("sharding"):
            self.optimizer = fleet.distributed_optimizer(self.inner)
            self.model = fleet.distributed_model(self.bare) if layout == "sharding" else self.bare
        elif layout == "mesh":
            self.optimizer = dist.shard_optimizer(self.inner)
        elif layout == "mesh-zero":
            self.optimizer = dist.shard_optimizer(self.inner, dist.ShardingStage1("x", self.mesh))
        self.state = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def _model(self, world):
        if self.layout in ("pipeline", "interleaved"):
            dist.ParallelEnv._device_id = 0  # which it asks for, and a CPU build does not set
            return meta_parallel.PipelineLayer(
                [meta_parallel.LayerDesc(*maker) for maker in _makers()],
                topology=self.topology.topology(),
                seg_method="layer:Block",
                num_virtual_pipeline_stages=2 if self.layout == "interleaved" else 1,
            )
        experts = [1 - dist.get_rank()] if self.layout == "experts" else range(2)
        makers = _makers(self.layout.startswith("tensor"), experts)
        return nn.Sequential(*[kind(*args) for kind, *args in makers])

    def _shard(self, world):
        ranks = np.arange(world).reshape((2, 2) if world == 4 else (world,))
        self.mesh = dist.ProcessMesh(ranks.tolist(), dim_names=["x", "y"][: ranks.ndim])
        for name, parameter in list(self.bare.named_parameters()):
            placements = [dist.Replicate()] * ranks.ndim
            if self.layout == "mesh" and name.endswith("up.weight"):
                placements = [dist.Shard(1), dist.Shard(0)][: ranks.ndim]
            elif self.layout == "mesh" and name.endswith(("down.weight", "5.weight")):
                placements[-1] = dist.Shard(0)
            *path, attribute = name.split(".")
            owner = self.bare
            for step in path:
                owner = owner._sub_layers[step]
            setattr(owner, attribute, dist.shard_tensor(parameter, self.mesh, placements))

    def named(self):
        """Worked out from how the model was built, not by anyshard."""
        for name, parameter in self.bare.named_parameters():
            parts = name.split(".")
            if self.layout == "interleaved":
                parts = [str(int(parts[0]) + int(parts[1])), *parts[2:]]
            if self.layout == "experts" and "experts" in parts:
                parts[2] = str(self.bare[int(parts[0])].numbers[int(parts[2])])
            yield ".".join(parts), parameter

    def mine(self, whole, parameter):
        if self.layout.startswith("tensor") and parameter.is_distributed:
            count = self.topology.get_model_parallel_world_size()
            return np.split(whole, count, parameter.split_axis)[
                self.topology.get_model_parallel_rank()
            ]
        return whole

    def tensors(self):
        """Every tensor that this rank keeps: its name, its parameter, and itself."""
        for name, parameter in self.named():
            yield name, parameter, parameter
            master = self.inner._master_weights.get(parameter.name)
            if master is not None:
                yield f"{name}/master", parameter, master
            for field, table in self.inner._accumulators.items():
                if (key := (parameter if master is None else master).name) in table:
                    yield f"{name}/{field}", parameter, table[key]

    def expected(self, name, parameter, tensor):
        """Values that depend on the name alone."""
        shape = list(tensor.shape)
        cut = "beta" not in name and self.layout.startswith("tensor") and parameter.is_distributed
        if cut:
            shape[parameter.split_axis] *= self.topology.get_model_parallel_world_size()
        whole = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32)
        if tensor.dtype == paddle.bfloat16:
            whole = (whole.view(np.uint32) >> 16).astype(np.uint16)
        return self.mine(whole, parameter) if cut else whole

    def step(self, number):
        draw = np.random.default_rng([number, 0 if "mesh" in self.layout else dist.get_rank()])
        words = paddle.to_tensor(draw.integers(0, WORDS, (6,)))
        noise = paddle.rand([6, 5]) + random.random() + np.random.rand()
        loss = ((self.model(words) - noise) ** 2).mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.clear_grad()
        self.scheduler.step()
        return float(loss)


def _local(values, tensor):
    """Paddle's own idea of this rank's part."""
    if not tensor.is_dist():
        return values
    placed = dist.shard_tensor(paddle.to_tensor(values), tensor.process_mesh, tensor.placements)
    return placed._local_value().numpy()


def _data(tensor):
    return tensor._local_value() if tensor.is_dist() else tensor


def save_known(layout, path, half):
    job = Job(layout, half)
    holder = job.optimizer if layout.startswith("mesh") else job.inner
    block = paddle.static.default_main_program().global_block()
    with paddle.no_grad():
        holder._create_accumulators(block, job.inner._parameter_list)
    for name, parameter, tensor in job.tensors():
        values = _local(job.expected(name, parameter, tensor), tensor)
        data = _data(tensor)
        data.get_tensor().set(np.ascontiguousarray(values), paddle.CPUPlace())
    job.scheduler.step(7)
    with anyshard.Checkpointer(path) as checkpoints:
        checkpoints.save(7, job.state)
    assert "torch" not in sys.modules
    return [name for name, _, _ in job.tensors()]


def load_known(layout, paths, half):
    """Returns the names that this rank checked."""
    job, checked = Job(layout, half, seed=3), []
    for path in paths:
        for _, _, tensor in job.tensors():
            data = _data(tensor)
            data.get_tensor().set(np.zeros_like(data.numpy()), paddle.CPUPlace())
        job.scheduler.step(0)
        assert anyshard.load(path, job.state).step == job.scheduler.last_epoch == 7
        for name, parameter, tensor in job.tensors():
            expected = _local(job.expected(name, parameter, tensor), tensor)
            np.testing.assert_array_equal(_data(tensor).numpy(), expected, f"{name} from {path}")
        checked.append([name for name, _, _ in job.tensors()])
    return checked


def train(layout, root, steps, save_at, seed, offload=None, overlap=False):
    """Returns the losses after the restored step, and this rank's final tensors."""
    job = Job(layout, seed=seed)
    random.seed(seed)
    np.random.seed(seed)
    if offload:
        anyshard.offload(job.optimizer, to=offload)
    state, losses = job.state | {"rng": anyshard.RNG()}, []
    with anyshard.Checkpointer(root, **({"overlap": True} if overlap else {})) as checkpoints:
        for step in range(checkpoints.restore(state).step + 1, steps + 1):
            losses.append(job.step(step))
            if step == save_at:
                checkpoints.save(step, state)
    return losses, {name: _data(tensor).numpy() for name, _, tensor in job.tensors()}
