"""States as DCP's users have them, and the ways in which real DCP writes them to a folder.

Each function of `STATES` builds this rank's state from a seed. States of two seeds have the same
form and other values.
"""

import copy
import io
from collections import Counter, OrderedDict, defaultdict

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from support.models import build, train

FLAT = StateDictOptions(flatten_optimizer_state_dict=True)


def values(seed, *shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return (torch.rand(shape, generator=generator) * 100).to(dtype)


def sharded(tensor, *placements):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return distribute_tensor(tensor, mesh, placements or [Shard(0)], src_data_rank=None)


class Holder:
    """An object that keeps whatever it is given."""

    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Nested(torch.optim.Optimizer):
    """Its state has dicts in it, as Shampoo's has."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["blocks"] = {"left": {"factor": parameter.grad.clone()}, "count": 3}
            state["momentum"] = parameter.grad * 2


class Rows(torch.Tensor):
    """A subclass that tells DCP of its chunks: every n-th row, from this rank's on."""

    def _chunks(self):
        rows = range(dist.get_rank(), len(self), dist.get_world_size())
        size = torch.Size([1, self.shape[1]])
        return [ChunkStorageMetadata(torch.Size([row, 0]), size) for row in rows]

    __create_chunk_list__ = _chunks

    def __create_write_items__(self, fqn, _):
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(self.dtype), self.shape),
            )
            for chunk in self._chunks()
        ]

    def __get_tensor_shard__(self, index):
        return self.as_subclass(torch.Tensor).narrow(0, index.offset[0], 1)


def _state_dicts(seed, options=None):
    state = build("fsdp2", seed)
    train(state, 1 + seed)
    return get_state_dict(state["model"], state["optimizer"], options=options)


def nested_optimizer(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Linear(2, 2))
    optimizer = Nested(model.parameters())
    model(torch.rand(3)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def _pair(dicts):
    return dict(zip(("model", "optimizer"), dicts, strict=True))


def _titan(seed):
    model, optimizer = _state_dicts(seed, FLAT)
    loader = Holder({f"dp_rank_{dist.get_rank()}": bytes([seed]) * 5, "world_size": 3})
    progress = Holder({"step": torch.tensor(seed), "ntokens_seen": seed})
    return {**model, "optimizer": Holder(optimizer), "dataloader": loader, "train_state": progress}


def _stateless(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + seed)
    return {"app": Holder({"model": model.state_dict(), "optim": optimizer.state_dict()})}


def _positional(seed):
    state = build("single", seed)
    train(state, 1 + seed)
    return {key: state[key].state_dict() for key in ("model", "optimizer", "scheduler")}


def _sub_meshes(seed):
    meshes = {"low": DeviceMesh("cpu", [0, 1]), "high": DeviceMesh("cpu", [1, 2])}
    return {
        name: distribute_tensor(values(seed, 5, 3), mesh, [Shard(0)], src_data_rank=None)
        for name, mesh in meshes.items()
    }


def stage_weights():
    """Rank 2 has other tensors than ranks 0 and 1 under the same names."""
    stage = dist.get_rank() // 2
    first, same_box, other_box = (DeviceMesh("cpu", ranks) for ranks in ([0, 1], [1, 2], [2]))
    return {
        name: distribute_tensor(values(stage, 4, 2), mesh, [Shard(0)], src_data_rank=None)
        for name, mesh in zip("ab", (same_box, other_box) if stage else (first, first), strict=True)
    }


def _placements(seed):
    return {
        "few_rows": sharded(values(seed, 1, 4)),
        "columns": sharded(values(seed, 3, 7), Shard(1)),
        "copies": sharded(values(seed, 3), Replicate()),
        "none": sharded(values(seed, 0, 4)),
        "large": sharded(values(seed, 1200, 800)),
        "large_copies": values(seed, 600, 800),
    }


def _sharded_tensor(seed):
    rank, whole = dist.get_rank(), values(seed, 12, 4)
    shards = [
        sharded_tensor.Shard.from_tensor_and_offsets(whole[at : at + 2].clone(), [at, 0], rank)
        for at in (2 * rank, 6 + 2 * rank)
    ]
    return {"table": sharded_tensor.init_from_local_shards(shards, 12, 4)}


def _dtypes(seed):
    names = "float8_e4m3fn float8_e5m2 bfloat16 float16 float64 complex64 int8 uint8 uint16 int64"
    state = {name: values(seed, 2, 3, dtype=getattr(torch, name)) for name in names.split()}
    return state | {
        "bool": values(seed, 9) > 50,
        "scalar": values(seed),
        "empty": values(seed, 0, 3),
    }


def _strided(seed):
    return {
        "transposed": values(seed, 3, 5).t(),
        "sliced": values(seed, 4, 6)[1:, ::2],
        "channels_last": values(seed, 2, 3, 4, 5).to(memory_format=torch.channels_last),
        "parameter": torch.nn.Parameter(values(seed, 2)),
    }


def _values(seed):
    return {
        "step": seed,
        "stream": io.BytesIO(bytes([seed]) * 9),
        "config": {"name": f"run{seed}", "none": None, "sizes": [seed, [2]], "set": {seed}},
        "pair": (values(seed, 2), values(seed, 3, 2).t()),
        "shape": torch.Size([seed + 1, 2]),
        "dtype": (torch.float16, torch.int8)[seed % 2],
        "nothing": [],
    }


def _keys(seed):
    def dicts():
        return {
            "numbers": {0: values(seed, 2), -3: values(seed, 3)},
            "digits": {"0": values(seed, 2), "1": seed},
            "mixed": {1: values(seed, 2), "a": seed, "2": seed, (1, 2): seed, None: seed},
            "a.b": {"c.d/e": values(seed, 2), "@f%": seed},
            "ordered": OrderedDict(b=seed, a=seed),
            "counts": Counter({"a": seed + 1}),
            "default": defaultdict(list, a=seed),
            "hollow": {"a": {}, "b": [{}, {}]},
            "list": [values(seed, 2), {"a": seed}, {}, [values(seed, 1), seed], {}],
        }

    return dicts() | {"7": values(seed, 2), "object": Holder(dicts())}


def _by_rank(seed):
    rank = dist.get_rank()
    return {
        f"rank{rank}": values(seed + rank, rank + 1),
        "model": {f"layers.{rank}.weight": values(seed + rank, 2, 2)},
    }


def _differing(seed):
    rank = dist.get_rank()
    large = values(seed, 600, 800)
    large[-1, -1] = rank
    own = {"rng": values(seed + rank, rank), "seen": seed + rank, "large": large}
    return {"own": own, "model": {"weight": sharded(values(seed, 4, 2))}, "position": seed + rank}


STATES = {
    "state_dicts": lambda seed: _pair(_state_dicts(seed)),
    "flat_optimizer": lambda seed: _pair(_state_dicts(seed, FLAT)),
    "nested_state": lambda seed: _pair(get_state_dict(*nested_optimizer(seed).values())),
    "flat_nested_state": lambda seed: _pair(
        get_state_dict(*nested_optimizer(seed).values(), options=FLAT)
    ),
    "only_a_model": lambda seed: _state_dicts(seed)[0],
    "only_an_optimizer": lambda seed: _state_dicts(seed)[1],
    "only_a_flat_optimizer": lambda seed: _state_dicts(seed, FLAT)[1],
    "titan": _titan,
    "stateless_optimizer": _stateless,
    "positional_optimizer": _positional,
    "sub_meshes": _sub_meshes,
    "placements": _placements,
    "sharded_tensor": _sharded_tensor,
    "dtypes": _dtypes,
    "strided": _strided,
    "values": _values,
    "keys": _keys,
    "by_rank": _by_rank,
    "differing": _differing,
    "mixture": lambda seed: _placements(seed) | _dtypes(seed) | _values(seed) | _by_rank(seed),
    "unflattened": lambda seed: (
        _placements(seed) | _values(seed) | {"dict": {"a": values(seed, 2)}}
    ),
}

_WRITERS = {
    "file_per_item": {"single_file_per_rank": False},
    "threads": {"thread_count": 3},
    "safetensors": {"serialization_format": SerializationFormat.SAFETENSORS},
    "zstd": {"_extensions": [ZStandard()] if ZStandard.is_available() else None},
}


def write(state, path, *ways):
    """`ways` are keys of `_WRITERS`, "unflattened" or "no_collectives"."""
    options = {key: value for way in ways for key, value in _WRITERS.get(way, {}).items()}
    dcp.save(
        state,
        storage_writer=dcp.FileSystemWriter(path, sync_files=False, **options),
        planner=dcp.DefaultSavePlanner(flatten_state_dict="unflattened" not in ways),
        use_collectives="no_collectives" not in ways,
    )


def local(value):
    """A copy of what this rank holds of a state, in types that `assert_same` compares."""
    if isinstance(value, Holder):
        return local(value.state)
    if isinstance(value, DTensor):
        return value.to_local().detach().clone()
    if isinstance(value, sharded_tensor.ShardedTensor):
        return [shard.tensor.clone() for shard in value.local_shards()]
    if isinstance(value, io.BytesIO):
        return ["BytesIO", value.getvalue()]
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, child in value.items():
            result[key] = local(child)
        return result
    if type(value) in (list, tuple):
        return type(value)(map(local, value))
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)
