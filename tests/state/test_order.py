"""All ranks call their objects' code in one order, whatever the orders of their dicts."""

import random
from itertools import combinations

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import anyshard
from anyshard.state.order import merge_orders
from support import ranks


def meet(number, group=None):
    """A collective that fails if another rank is in that of another number."""
    both = torch.tensor([number, -number])
    dist.all_reduce(both, dist.ReduceOp.MAX, group)
    assert both.tolist() == [number, -number], f"{number} met {both.tolist()}"


class Metric:
    """Holds a collective in both methods."""

    def __init__(self, number, value, group=None):
        self.number, self.value, self.group = number, value, group

    def state_dict(self):
        meet(self.number, self.group)
        return {"value": self.value}

    def load_state_dict(self, state):
        meet(100 + self.number, self.group)
        self.value = state["value"]


def hooked(number, value):
    module = nn.Linear(2, 2)
    nn.init.constant_(module.weight, value)
    nn.init.zeros_(module.bias)
    module.register_state_dict_post_hook(lambda *_: meet(number))
    module.register_load_state_dict_pre_hook(lambda *_: meet(100 + number))
    return module


def hooked_optimizer(number, module, rate):
    optimizer = torch.optim.SGD(module.parameters(), lr=rate)
    optimizer.register_state_dict_pre_hook(lambda _: meet(number))
    optimizer.register_load_state_dict_post_hook(lambda _: meet(100 + number))
    return optimizer


def shuffled(state, seed):
    items = [(k, shuffled(v, seed + 1) if type(v) is dict else v) for k, v in state.items()]
    random.Random(seed).shuffle(items)
    return dict(items)


def mixed_state(value, pair):
    rank, first, second = dist.get_rank(), hooked(1, value), hooked(2, value)
    state = {
        "model": first,
        "other": second,
        "optimizer": hooked_optimizer(3, first, value),
        "other optimizer": hooked_optimizer(4, second, value),
        "loss": Metric(5, value),
        7: Metric(6, value),
        ("a", 1): Metric(7, value),
        "nested": {"x": Metric(8, value), 2: Metric(9, value), "epoch": value},
        "deep": {"in": {None: Metric(10, value), "y": Metric(11, value)}, "z": Metric(12, value)},
        "epoch": value,
    }
    if rank > 0:  # rank 0, whose order counts first, knows nothing of these
        state |= {"late": Metric(13, value, pair), "later": Metric(14, value, pair)}
    return shuffled(state, rank)


def values_in(state):
    for value in state.values():
        match value:
            case dict():
                yield from values_in(value)
            case Metric():
                yield value.value
            case nn.Module():
                yield value.weight[0, 0].item()
            case torch.optim.Optimizer():
                yield value.param_groups[0]["lr"]
            case _:
                yield value


def keys_in(state):
    return [(key, keys_in(value) if type(value) is dict else None) for key, value in state.items()]


def _shuffled_states(folder):
    pair = dist.new_group([1, 2])
    anyshard.save(folder / "one", mixed_state(1.0, pair))
    with anyshard.Checkpointer(folder / "run") as checkpoints:
        checkpoints.save(1, mixed_state(2.0, pair))
        grown = shuffled({key: Metric(20 + i, 3.0) for i, key in enumerate("pqr")}, dist.get_rank())
        checkpoints.save(2, mixed_state(3.0, pair) | grown)
    found = []
    for path in (folder / "one", folder / "run"):
        state = mixed_state(0.5, pair)
        before = keys_in(state)
        anyshard.load(path, state)
        assert keys_in(state) == before
        found.append(set(values_in(state)))
    return found


def test_ranks_with_shuffled_dicts_do_not_cross_their_collectives(tmp_path):
    assert ranks.run(3, _shuffled_states, tmp_path) == [[{1.0}, {3.0}]] * 3


class Noting:
    """Notes the calls of its methods."""

    def __init__(self, name, calls):
        self.name, self.calls = name, calls

    def state_dict(self):
        self.calls.append(f"get {self.name}")
        return {}

    def load_state_dict(self, state):
        self.calls.append(f"set {self.name}")


def _calls(folder, names_by_rank):
    calls = []
    state = {name: Noting(name, calls) for name in names_by_rank[dist.get_rank()]}
    anyshard.save(folder, state)
    anyshard.load(folder, state)
    return calls


def test_an_order_that_no_rank_contradicts_is_kept(tmp_path):
    names_by_rank = ["zma", "zqmba", "qcb"]
    for names, calls in zip(
        names_by_rank, ranks.run(3, _calls, tmp_path, names_by_rank), strict=True
    ):
        gets, sets = [f"get {name}" for name in names], [f"set {name}" for name in names]
        assert calls == gets + gets + sets


def tied_pair(weight):
    first, second = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
    first.weight = second.weight = nn.Parameter(weight)
    optimizer = torch.optim.SGD(first.parameters(), lr=0.5, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    return {"scheduler": scheduler, "teacher": first, "optimizer": optimizer, "student": second}


def step(state):
    weight = state["teacher"].weight
    weight.grad = weight.detach().clone()
    state["optimizer"].step()
    state["scheduler"].step()


def _save_sharded_tie(folder):
    whole = torch.arange(16.0).view(4, 4)
    state = tied_pair(distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(0)]))
    step(state)
    anyshard.save(folder, dict(reversed(state.items())) if dist.get_rank() else state)


def test_ranks_in_opposite_orders_store_a_sharded_tie_under_one_name(tmp_path):
    ranks.run(2, _save_sharded_tie, tmp_path)
    expected = tied_pair(torch.arange(16.0).view(4, 4))
    step(expected)
    step(expected)
    for order in (list, reversed):
        state = dict(order(tied_pair(torch.zeros(4, 4)).items()))
        anyshard.load(tmp_path, state)
        step(state)
        assert torch.equal(state["student"].weight, expected["student"].weight)


@pytest.mark.parametrize("seed", range(20))
def test_merging_keeps_all_orders_that_agree_and_the_first_that_does_not(seed):
    chance = random.Random(seed)
    whole = chance.sample("abcdefghij", 10)
    orders = [[name for name in whole if chance.random() < 0.5] for _ in range(4)]
    agreed, conflicting = merge_orders(orders), merge_orders([*orders, whole[::-1]])
    for order in orders:
        assert all(agreed[a] < agreed[b] for a, b in combinations(order, 2))
    assert sorted(conflicting) == sorted(whole)
    assert all(conflicting[a] < conflicting[b] for a, b in combinations(orders[0], 2))
