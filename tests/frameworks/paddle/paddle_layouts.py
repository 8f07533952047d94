"""One small model under each of Paddle's layouts. Runs on the ranks, in .venv-paddle."""

import random
import sys
import zlib
from functools import cache

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import mix_precision_utils

import anyshard
from support import paddle_stubs

# Square and odd sizes, so that a transposition or an uneven cut shows.
WIDTH, HIDDEN, WORDS = 8, 12, 10

LEVELS = {"stage1": "os", "stage2": "os_g", "stage3": "p_g_os"}  # of group_sharded_parallel
OPTIONS = {  # of fleet sharding
    "sharding": {},
    "overlap": {"comm_overlap": True},
    "fusion": {"tensor_fusion": True},
    "fusion-overlap": {"tensor_fusion": True, "comm_overlap": True},
    "split": {"split_param": True},
    "split-small": {"split_param": True, "comm_buffer_size_MB": 0},  # a bucket for each parameter
    "split-overlap": {"split_param": True, "comm_overlap": True},
}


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


def start(options=(), **degrees):
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {f"{k}_degree": v for k, v in ({"dp": 1} | degrees).items()}
    for option, value in dict(options).items():
        setattr(strategy.hybrid_configs["sharding_configs"], option, value)
    fleet.init(is_collective=True, strategy=strategy)
    return fleet.get_hybrid_communicate_group()


@cache
def _topology(layout):
    world, sharding = dist.get_world_size(), layout.removeprefix("tensor+")
    if sharding in LEVELS or OPTIONS.get(sharding):
        paddle_stubs.allow_sharding()
    if sharding != layout:
        return start(OPTIONS.get(sharding, {}), mp=2, sharding=world // 2)
    if layout in OPTIONS:
        return start(OPTIONS[layout], sharding=world)
    if axis := {"tensor": "mp", "pipeline": "pp", "interleaved": "pp"}.get(layout):
        return start(**{axis: world})
    if world > 1:
        dist.init_parallel_env()
    return None


class Job:
    """A model and an optimizer, and for each parameter its global name and this rank's part."""

    def __init__(self, layout, half=False, seed=0, main_grad=False, wrap=True, renamed=True):
        self.layout, self.half, world = layout, half, dist.get_world_size()
        self.sharding = layout.removeprefix("tensor+")
        self.topology = _topology(layout)
        if half:
            paddle_stubs.allow_bfloat16()
        paddle.seed(seed)
        for _ in range(seed if renamed else 0):  # shifts the generated names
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
        if main_grad:
            self.model = mix_precision_utils.MixPrecisionLayer(self.bare, "bfloat16")
            self.optimizer = mix_precision_utils.MixPrecisionOptimizer(self.inner)
        self.middle = self.optimizer
        if wrap:
            self.wrap()

    @property
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def wrap(self):
        layout = self.layout
        if layout == "data":
            self.model = paddle.DataParallel(self.bare)
        elif self.sharding in OPTIONS:
            self.optimizer = fleet.distributed_optimizer(self.optimizer)
            self.model = fleet.distributed_model(self.model) if layout in OPTIONS else self.model
        elif self.sharding in LEVELS:
            # Some biases stay whole. Others are sliced, and then all but one slice is padding.
            self.model, self.optimizer, _ = dist.sharding.group_sharded_parallel(
                self.model,
                self.optimizer,
                LEVELS[self.sharding],
                group=self.topology and self.topology.get_sharding_parallel_group(),
                segment_size=HIDDEN - 1,
            )
        elif layout == "mesh":
            self.optimizer = dist.shard_optimizer(self.inner)
        elif layout == "mesh-zero":
            self.optimizer = dist.shard_optimizer(self.inner, dist.ShardingStage1("x", self.mesh))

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
            key, start, at = self._stepped(parameter)
            found = {name: getattr(parameter, "fw_storage", parameter)}
            if (master := self.inner._master_weights.get(key)) is not None:
                found[f"{name}/master"], key = master, master.name
            for field, table in self.inner._accumulators.items():
                if key in table:
                    found[f"{name}/{field}"] = table[key]
            for label, tensor in found.items():
                if start is None or tensor is parameter or "beta" in label:
                    yield label, parameter, tensor
                elif (length := min(tensor.shape[0] - at, parameter._numel() - start)) > 0:
                    unpadded = tensor._slice(at, at + length)
                    unpadded.flat_range = slice(start, start + length)
                    yield label, parameter, unpadded

    def _stepped(self, parameter):
        """The key of a parameter's state. If that is flat, its first element and where that is."""
        name = parameter.name
        if self.optimizer is self.inner and self.model is self.bare:
            return name, None, 0
        if hasattr(parameter, "fw_storage"):
            return f"slice@{name}", self.model._param2buffer[name][self.model._rank][0], 0
        if self.sharding.startswith("split"):
            view = self.optimizer.param2bucket[name][0]._sharding_param_grad_view[name]
            return name, view._param_begin - view._index, 0
        if self.sharding.startswith("fusion"):
            for buffer in self.inner._parameter_list:
                if parameter._is_shared_buffer_with(buffer):
                    return buffer.name, 0, parameter._offset() // parameter.element_size()
        return name, None, 0

    def create_state(self):
        """As a first step would, which some layouts cannot take on a CPU."""
        holder = self.optimizer if self.layout.startswith("mesh") else self.inner
        stepped = self.inner._parameter_list
        if self.sharding == "stage3":
            self.model.init_optimizer_for_slice_param()
            stepped = self.inner._parameter_list
        elif self.sharding in LEVELS:
            owners = self.optimizer.param2rank
            stepped = [p for p in stepped if owners[p.name] == self.optimizer._rank]
        elif self.sharding.startswith("split"):
            self.optimizer._assign_slice_grad()
            stepped = [p for p in stepped if p._is_initialized()]
        elif self.sharding == "overlap":
            stepped = self.optimizer._rank2params[self.optimizer._sharding_rank]
        with paddle.no_grad():
            holder._create_accumulators(
                paddle.static.default_main_program().global_block(), stepped
            )

    def expected(self, name, parameter, tensor):
        """Values that depend on the name alone."""
        flat_range = getattr(tensor, "flat_range", None)
        shape = list(parameter.shape if flat_range else tensor.shape)
        cut = "beta" not in name and self.layout.startswith("tensor") and parameter.is_distributed
        if cut:
            shape[parameter.split_axis] *= self.topology.get_model_parallel_world_size()
        if self.half and "beta" in name:  # so that a fused buffer can have one for all
            name = name.partition("/")[2]
        whole = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32)
        if tensor.dtype == paddle.bfloat16:
            whole = (whole.view(np.uint32) >> 16).astype(np.uint16)
        local = self.mine(whole, parameter) if cut else whole
        return local.ravel()[flat_range] if flat_range else local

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
    job.create_state()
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


def train(layout, root, steps, save_at, seed, offload=None, overlap=False, half=False):
    """Returns the losses after the restored step, and this rank's final tensors."""
    # Stage 3 orders its small gradients by generated name, and three ranks' sums depend on that.
    job = Job(layout, half, seed, renamed=layout != "stage3")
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
