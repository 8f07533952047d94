"""PyTorch's ShardedTensor on real ranks, against the whole tensor that it was cut from."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyshard
from support.oracle import assert_same
from support.ranks import run

pytestmark = pytest.mark.slow

WHOLE = torch.arange(7 * 6, dtype=torch.float32).reshape(7, 6)
# For each shard its rank, offset and shape. Some ranks have several shards, and some have none.
CUTS = {
    2: {
        "rows": [(0, (0, 0), (4, 6)), (1, (4, 0), (3, 6))],
        "several": [(0, (0, 0), (7, 1)), (1, (0, 1), (7, 2)), (0, (0, 3), (7, 3))],
        "alone": [(1, (0, 0), (7, 6))],
    },
    3: {
        "rows": [(2, (0, 0), (7, 4)), (0, (0, 4), (7, 2))],
        "several": [(1, (0, 0), (2, 6)), (1, (2, 0), (5, 5)), (2, (2, 5), (5, 1))],
        "alone": [(0, (0, 0), (1, 6)), (1, (1, 0), (3, 6)), (2, (4, 0), (3, 6))],
    },
}


def sharded(cut, whole):
    from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor, ShardMetadata

    warnings.simplefilter("ignore", FutureWarning)
    shards = [
        Shard(
            whole[row : row + rows, column : column + columns].clone(),
            ShardMetadata([row, column], [rows, columns], f"rank:{rank}/cpu"),
        )
        for rank, (row, column), (rows, columns) in cut
        if rank == dist.get_rank()
    ]
    return ShardedTensor._init_from_local_shards(shards, *whole.shape)


class Holder:
    def __init__(self, tensor):
        self.tensor = tensor

    def state_dict(self):
        return {"table": self.tensor}

    def load_state_dict(self, state):
        self.tensor = state["table"]


def build(whole):
    cuts = CUTS[dist.get_world_size()]
    state = {key: sharded(cut, whole) for key, cut in cuts.items()}
    model = nn.Module()
    model.register_buffer("table", sharded(cuts["several"], whole))
    return state | {"holder": Holder(sharded(cuts["several"], whole)), "model": model}


def save(path):
    with anyshard.Checkpointer(path) as checkpoints:
        checkpoints.save(1, build(WHOLE))


def load(path):
    state, expected = build(torch.zeros_like(WHOLE)), build(WHOLE)
    anyshard.load(path, state)

    def shards(one):
        tensors = [*(one[key] for key in CUTS[2]), one["holder"].tensor, one["model"].table]
        return [[shard.tensor for shard in tensor.local_shards()] for tensor in tensors]

    assert_same(shards(state), shards(expected))
    other = sharded([(0, (0, 0), (3, 6))], WHOLE[:3])
    with pytest.raises(anyshard.StateMismatchError, match=r"holder/table has shape \(3, 6\)"):
        anyshard.load(path, {"holder": Holder(other)})


def test_shards_of_any_number_reshard(tmp_path):
    run(2, save, tmp_path)
    stored = anyshard.open(tmp_path)
    assert sorted(stored) == ["alone", "holder/table", "model/table", "rows", "several"]
    assert_same(dict(stored), dict.fromkeys(stored, WHOLE))
    run(3, load, tmp_path)


def with_torchs_hooks(path, saving):
    from torch.distributed._shard import sharded_tensor

    def hooked(whole):
        cuts, model = CUTS[dist.get_world_size()], nn.Sequential(nn.Module())
        model[0].table = sharded(cuts["several"], whole)  # a plain attribute
        # For a buffer, torch's own loader needs one shard on each rank.
        model.register_buffer("rows", sharded(cuts["rows" if saving else "alone"], whole))
        model.register_state_dict_post_hook(sharded_tensor.state_dict_hook)
        model.register_load_state_dict_pre_hook(sharded_tensor.pre_load_state_dict_hook)
        return model

    def shards(model):
        return [[s.tensor for s in t.local_shards()] for t in (model[0].table, model.rows)]

    if saving:
        anyshard.save(path, {"model": hooked(WHOLE)})
        return
    model = hooked(-WHOLE)
    with pytest.raises(anyshard.StateMismatchError, match="lacks absent"):
        anyshard.load(path, {"model": model, "absent": 0})
    assert_same(shards(model), shards(hooked(-WHOLE)))
    anyshard.load(path, {"model": model})
    assert_same(shards(model), shards(hooked(WHOLE)))


def test_attributes_that_torchs_hooks_save(tmp_path):
    run(2, with_torchs_hooks, tmp_path, saving=True)
    run(3, with_torchs_hooks, tmp_path, saving=False)


def through_fsdp(path, saving):
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

    torch.manual_seed(0)
    plain = nn.Linear(5, 7)
    expected = {name: tensor.clone() for name, tensor in plain.state_dict().items()}
    if not saving:
        nn.init.zeros_(plain.weight)
    model = FullyShardedDataParallel(plain, device_id=torch.device("cpu"))
    FullyShardedDataParallel.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
    holder = Holder(model.state_dict())
    assert type(holder.tensor["weight"]).__name__ == "ShardedTensor"
    (anyshard.save if saving else anyshard.load)(path, {"app": holder})
    for name, tensor in holder.tensor.items():
        for shard in tensor.local_shards():
            start = shard.metadata.shard_offsets[0]
            assert_same(shard.tensor, expected[name][start : start + len(shard.tensor)])


def test_the_sharded_state_dict_of_fsdp1(tmp_path):
    run(2, through_fsdp, tmp_path, saving=True)
    run(3, through_fsdp, tmp_path, saving=False)
