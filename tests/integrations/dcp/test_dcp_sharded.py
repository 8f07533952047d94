"""Sharded tensors, models and optimizers through the drop-in, with real DCP as the control."""

from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from support.dcp_scenarios import Scenarios, numbers, plain, round_trip

pytestmark = pytest.mark.slow
scenario = Scenarios()


@cache
def mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[: len(shape)])


@cache
def sub_mesh(*ranks):
    return DeviceMesh("cpu", list(ranks))


def spread(tensor, over, *placements):
    return distribute_tensor(tensor, over, placements, src_data_rank=None)


def reshard(dcp, path, whole, before, after):
    """Each of `before` and `after` distributes a tensor."""
    target, expected = {"model": {"w": after(whole * 0)}, "m": after(whole * 0)}, after(whole)
    saved = {"model": {"w": before(whole)}, "m": before(whole)}
    return round_trip(dcp, path, saved, target, {"model": {"w": expected}, "m": expected})


def placed(over, *placements):
    return lambda tensor: spread(tensor, over, *placements)


@scenario
def rows_to_columns(dcp, path):
    return reshard(dcp, path, numbers(8, 4), placed(mesh(4), Shard(0)), placed(mesh(4), Shard(1)))


@scenario
def uneven_and_empty_shards(dcp, path):
    return reshard(dcp, path, numbers(5, 2), placed(mesh(4), Shard(0)), placed(mesh(4), Shard(1)))


@scenario
def two_dimensions(dcp, path):
    before, after = placed(mesh(2, 2), Shard(0), Shard(1)), placed(mesh(2, 2), Shard(0), Shard(0))
    return reshard(dcp, path, numbers(7, 3), before, after)


@scenario
def partly_replicated_to_plain(dcp, path):
    return reshard(dcp, path, numbers(5, 3), placed(mesh(2, 2), Replicate(), Shard(0)), torch.clone)


@scenario
def plain_to_a_slice_of_a_mesh(dcp, path):
    return reshard(dcp, path, numbers(5, 3), torch.clone, placed(mesh(2, 2)["tp"], Shard(0)))


@scenario
def sub_meshes(dcp, path):
    before, after = placed(sub_mesh(1, 3), Shard(0)), placed(sub_mesh(0, 1, 2), Shard(1))
    return reshard(dcp, path, numbers(6, 3), before, after)


@scenario
def replicated_on_a_sub_mesh(dcp, path):
    return reshard(dcp, path, numbers(3), placed(sub_mesh(1, 3), Replicate()), torch.clone)


@scenario(warns="the ranks have different values for m, model.w")
def replicas_of_a_shard_that_differ(dcp, path):
    def state(offset):
        tensor = spread(numbers(4, 2) + offset, mesh(2, 2), Replicate(), Shard(0))
        return {"model": {"w": tensor}, "m": tensor.clone()}

    for save in range(2):  # the second goes by what the first has found
        dcp.save(state(dist.get_rank() // 2 * 100 + save * 1000), checkpoint_id=path)
        dcp.load(
            target := {"model": {"w": torch.ones(4, 2)}, "m": torch.ones(4, 2)}, checkpoint_id=path
        )
        for tensor in (target["model"]["w"], target["m"]):
            for shard in (tensor - numbers(4, 2) - save * 1000).chunk(2):
                assert shard.unique().tolist() in ([0], [100])


@scenario
def a_meta_dtensor(dcp, path):
    target = {"w": spread(torch.empty(5, 2, device="meta"), mesh(4), Shard(0))}
    return round_trip(dcp, path, {"w": spread(numbers(5, 2), mesh(4), Shard(0))}, target)


@scenario(warns="precision is lost")
def a_dtensor_of_another_dtype(dcp, path):
    whole, rows = torch.randn(5, 4), placed(mesh(4), Shard(0))
    target, expected = {"w": rows(whole.half() * 0)}, {"w": rows(whole.half())}
    return round_trip(dcp, path, {"w": spread(whole, mesh(4), Shard(1))}, target, expected)


def chunked(dim, *owners):
    def distribute(whole):
        spec = ChunkShardingSpec(dim, [f"rank:{rank}/cpu" for rank in owners])
        tensor = sharded_tensor.empty(spec, whole.shape)
        for shard in tensor.local_shards():
            start, size = shard.metadata.shard_offsets[dim], shard.metadata.shard_sizes[dim]
            shard.tensor.copy_(whole.narrow(dim, start, size))
        return tensor

    return distribute


@scenario
def sharded_tensors_with_several_shards_or_none(dcp, path):
    return reshard(dcp, path, numbers(7, 6), chunked(0, 1, 2, 1, 3), chunked(1, 0, 3, 0))


@scenario
def a_sharded_tensor_to_a_dtensor(dcp, path):
    return reshard(dcp, path, numbers(7, 6), chunked(0, 0, 1, 2, 3), placed(mesh(4), Shard(1)))


class Rows(torch.Tensor):
    """Every fourth row of a matrix, from the rank's own on, each in a tensor of its own."""

    @staticmethod
    def __new__(cls, whole):
        self = torch.Tensor._make_wrapper_subclass(cls, whole.shape, dtype=whole.dtype)
        self.rows = {i: whole[i : i + 1].clone() for i in range(dist.get_rank(), len(whole), 4)}
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError(function)

    def __create_chunk_list__(self):
        rows = self.rows.items()
        return [metadata.ChunkStorageMetadata(torch.Size([i, 0]), row.shape) for i, row in rows]

    def __create_write_items__(self, fqn, _):
        properties = metadata.TensorProperties(self.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(fqn, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.size()),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index):
        return self.rows[index.offset[0]]


@scenario
def from_a_subclass_that_lists_its_chunks(dcp, path):
    few = reshard(dcp, path / "few", numbers(3, 2), Rows, torch.clone)
    return few, reshard(dcp, path / "many", numbers(9, 4), Rows, placed(mesh(4), Shard(1)))


@scenario
def into_a_subclass_that_lists_its_chunks(dcp, path):
    dcp.save({"w": spread(numbers(9, 4), mesh(4), Shard(1))}, checkpoint_id=path)
    dcp.load({"w": (target := Rows(torch.zeros(9, 4)))}, checkpoint_id=path)
    assert plain(target.rows) == plain(Rows(numbers(9, 4)).rows)
    return target.rows


@scenario
def a_dtensor_of_several_local_shards(dcp, path):
    def wrapped(whole):
        starts = (dist.get_rank(), dist.get_rank() + 4)
        local = LocalShardsWrapper(
            [whole[:, i : i + 1].clone() for i in starts], [(0, i) for i in starts]
        )
        return DTensor.from_local(local, mesh(4), [Shard(1)], shape=whole.shape, stride=(8, 1))

    loaded = reshard(dcp, path, numbers(3, 8), wrapped, torch.clone)
    dcp.load({"m": (target := wrapped(torch.zeros(3, 8)))}, checkpoint_id=path)
    return loaded, target._local_tensor.local_shards()


@scenario
def tied_weights_in_the_background(dcp, path):
    embed, head = (spread(numbers(9, 4) * x, mesh(4), Shard(0)) for x in (1, 2))
    for step, second in enumerate([embed, embed, head, embed]):
        saved = {"model": {"embed": embed.detach(), "head": second.detach()}}
        future = dcp.async_save(saved, checkpoint_id=path / str(step))
        expected = {"model": {key: t.clone() for key, t in saved["model"].items()}}
        embed.add_(10)
        future.result()
        target = {"model": {key: torch.zeros_like(embed) for key in saved["model"]}}
        dcp.load(target, checkpoint_id=path / str(step))
        assert plain(target) == plain(expected)


def build(seed, shard=lambda model: model, steps=0):
    torch.manual_seed(seed)
    model = shard(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4), nn.Linear(4, 3)))
    first, *others = model.parameters()
    groups = [
        {"params": [first], "lr": 0.01 * seed},
        {"params": others, "betas": (0.1 * seed, 0.9)},
    ]
    optimizer = torch.optim.AdamW(groups, foreach=False)
    for _ in range(steps):
        model(numbers(2, 4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def fsdp(model):
    return fully_shard(model, mesh=mesh(4))


def hsdp(model):
    return fully_shard(model, mesh=mesh(2, 2))


def fsdp_and_tp(model):
    parallelize_module(model, mesh(2, 2)["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return fully_shard(model, mesh=mesh(2, 2)["dp"])


class AppState:
    def __init__(self, model, optimizer, **options):
        self.parts, self.options = (model, optimizer), StateDictOptions(**options)

    def state_dict(self):
        model, optimizer = get_state_dict(*self.parts, options=self.options)
        return {"model": model, "optim": optimizer}

    def load_state_dict(self, state):
        dicts = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
        set_state_dict(*self.parts, **dicts, options=self.options)

    def gathered(self):
        return get_state_dict(*self.parts, options=StateDictOptions(full_state_dict=True))


def resume(dcp, path, before, after, **options):
    saved, target = AppState(*build(1, before, 2), **options), AppState(*build(2, after), **options)
    dcp.save({"app": saved}, checkpoint_id=path)
    dcp.load({"app": target}, checkpoint_id=path)
    assert plain(target.gathered()) == plain(saved.gathered())
    return target.gathered()


@scenario
def fsdp_to_hsdp(dcp, path):
    return resume(dcp, path, fsdp, hsdp)


@scenario
def fsdp_and_tp_to_ddp(dcp, path):
    return resume(dcp, path, fsdp_and_tp, nn.parallel.DistributedDataParallel)


@scenario
def a_flattened_optimizer(dcp, path):
    return resume(dcp, path, fsdp, fsdp_and_tp, flatten_optimizer_state_dict=True)


@scenario
def offloaded_to_the_cpu(dcp, path):
    return resume(dcp, path, hsdp, fsdp, cpu_offload=True)


@scenario
def a_full_state_on_rank_0_alone(dcp, path):
    options = {"full_state_dict": True, "cpu_offload": True}
    saved = AppState(*build(1, fsdp, 2), **options)
    dcp.save(saved.state_dict(), checkpoint_id=path)
    dcp.load(full := AppState(*build(2, fsdp), **options).state_dict(), checkpoint_id=path)
    assert plain(full) == plain(saved.state_dict())
    target = AppState(*build(2, hsdp))
    dcp.load(state := target.state_dict(), checkpoint_id=path)
    target.load_state_dict(state)
    assert plain(target.gathered()) == plain(saved.gathered())
    return full


@scenario
def fsdp1_sharded_state_dict(dcp, path):
    def fsdp1(model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"))

    (saved, _), (whole, _), (target, _) = build(1, fsdp1), build(1), build(2, fsdp)
    with FullyShardedDataParallel.state_dict_type(saved, StateDictType.SHARDED_STATE_DICT):
        dcp.save({"model": saved.state_dict()}, checkpoint_id=path)
    dcp.load({"model": target}, checkpoint_id=path)
    loaded = {key: tensor.full_tensor() for key, tensor in target.state_dict().items()}
    assert plain(loaded) == plain(whole.state_dict())
    return loaded


def objects(seed, steps):
    model, optimizer = build(seed, fsdp, steps)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, seed)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def dicts_of(state):
    return {key: value.state_dict() for key, value in state.items()}


@scenario
def the_objects_themselves(dcp, path):
    saved, target = objects(1, steps=2), objects(2, steps=1)
    dcp.save(saved, checkpoint_id=path)
    dcp.load(target, checkpoint_id=path)
    assert plain(dicts_of(target)) == plain(dicts_of(saved))
    return dicts_of(target)


@scenario(warns="nothing is loaded into: optimizer.state")
def an_optimizer_that_has_not_stepped(dcp, path):
    dcp.save(objects(1, steps=2), checkpoint_id=path)
    dcp.load(target := objects(2, steps=0), checkpoint_id=path)
    assert not target["optimizer"].state
    return dicts_of(target)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return scenario.run(tmp_path_factory.mktemp("sharded"))


@pytest.mark.parametrize("name", scenario)
def test_as_dcp(results, name):
    scenario.check(results, name)
