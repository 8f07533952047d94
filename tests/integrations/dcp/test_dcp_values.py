"""What the drop-in makes of keys, containers and plain values, with real DCP as the control."""

import io
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from support.dcp_scenarios import Scenarios, numbers, plain, round_trip

scenario = Scenarios()


class Counter:
    def __init__(self, count, calls=None):
        self.count, self.calls = count, [] if calls is None else calls

    def state_dict(self):
        return {"count": self.count, "sum": torch.tensor(self.count * 2.0)}

    def load_state_dict(self, state):
        assert state["sum"] == state["count"] * 2
        self.count = state["count"]
        self.calls.append(self.count)


@scenario
def scalars(dcp, path):
    saved = {"i": 2**70, "f": 0.1, "nan": float("nan"), "s": "é", "b": b"\0", "t": True, "n": None}
    return round_trip(dcp, path, saved, dict.fromkeys(saved, 0))


@scenario
def values_of_torch_and_numpy(dcp, path):
    saved = {
        "dtype": torch.bfloat16,
        "size": torch.Size([2, 3]),
        "array": np.arange(3),
        "rng": np.random.RandomState(1).get_state(),
        "set": {1, 2},
        "path": Path("a/b"),
    }
    return round_trip(dcp, path, saved, dict.fromkeys(saved))


@scenario
def every_dtype_and_odd_shapes(dcp, path):
    dtypes = (torch.bfloat16, torch.half, torch.double, torch.int8, torch.bool, torch.complex64)
    saved = {str(dtype): numbers(2, 3).to(dtype) for dtype in (*dtypes, torch.float8_e4m3fn)}
    saved |= {"scalar": torch.tensor(3.0), "empty": torch.empty(0, 4), "t": numbers(3, 2).T}
    saved |= {"expanded": numbers(1, 2).expand(3, 2), "p": torch.nn.Parameter(numbers(2))}
    return round_trip(dcp, path, saved, {key: torch.zeros_like(t) for key, t in saved.items()})


@scenario
def tensors_are_filled_in_place(dcp, path):
    base, parameter = torch.zeros(3, 4), torch.nn.Parameter(torch.zeros(2))
    target = {"a": {"view": base[:, ::2]}, "p": parameter}
    round_trip(dcp, path, {"a": {"view": numbers(3, 2)}, "p": numbers(2)}, target)
    assert target["p"] is parameter
    return base


@scenario
def lists_and_tuples(dcp, path):
    def state(x, history):
        mixed = [numbers(2) * x, x, {"k": x}, [numbers(1) * x]]
        return {"mixed": mixed, "history": history, "pair": (numbers(2) * x, x), "betas": (x, x)}

    return round_trip(dcp, path, state(3, [1, [2, 3], "x"]), state(0, []))


@scenario
def lists_that_are_one_value_to_dcp(dcp, path):
    saved = {"arrays": [np.arange(2), np.ones(1)], "pairs": [(numbers(2), "a")], "none": [None]}
    return round_trip(dcp, path, saved, {"arrays": [], "pairs": None, "none": []})


@scenario
def a_live_list_is_replaced_and_not_changed(dcp, path):
    mine = [0]
    return mine, round_trip(dcp, path, {"a": {"l": [1, 2]}}, {"a": {"l": mine}})


@scenario
def int_keys(dcp, path):
    saved = {"by": {0: numbers(2), 7: {"x": numbers(1)}}}
    expected = {"by": {"0": numbers(2), 7: {"x": numbers(1)}}}
    target = {"by": {"0": torch.zeros(2), 7: {"x": torch.zeros(1)}}}
    return round_trip(dcp, path, saved, target, expected)


@scenario
def keys_that_are_special_to_anyshard(dcp, path):
    def state(x):
        inner = {"a/b": numbers(1) * x, "@0": x, "50%2F": x, "": x, "@group": numbers(2) * x}
        return {"master": {"w": numbers(2) * x}, "model": dict(inner), "@by_rank": x, **inner}

    return round_trip(dcp, path, state(2), state(0))


@scenario
def nested_into_flat(dcp, path):
    saved = {"model": {"a.w": numbers(2), "l": [numbers(1)]}, "run": {"step": 4}}
    flat = {"model.a.w": numbers(2), "model.l.0": numbers(1), "run.step": 4}
    return round_trip(dcp, path, saved, {key: v * 0 for key, v in flat.items()}, flat)


@scenario
def flat_into_nested(dcp, path):
    def nested(x):
        return {"model": {"a": {"w": numbers(2) * x}}, "run": OrderedDict(step=4 * x)}

    return round_trip(dcp, path, {"model.a.w": numbers(2), "run.step": 4}, nested(0), nested(1))


@scenario
def a_leaf_and_a_dict_with_one_name(dcp, path):
    def state(x):
        return {"a.b": x, "a": {"b": {"c": numbers(1) * x}}}

    return round_trip(dcp, path, state(1), state(0))


@scenario
def a_subset_of_the_keys(dcp, path):
    saved = {"model": {"a": numbers(2), "b": numbers(3)}, "other": {"x": 1, "y": 2}, "step": 3}
    target = {"model": {"b": torch.zeros(3)}, "other": {"y": 0}}
    return round_trip(dcp, path, saved, target, {"model": {"b": numbers(3)}, "other": {"y": 2}})


@scenario
def empty_containers(dcp, path):
    def state(x):
        return {"d": {}, "l": [], "t": (), "deep": {"d": {}, "x": x}}

    return round_trip(dcp, path, state(1), state(0))


@scenario
def an_empty_state(dcp, path):
    return round_trip(dcp, path, {}, {})


@scenario(warns="nothing is loaded into: seen")
def an_empty_dict_stays_empty(dcp, path):
    return round_trip(dcp, path, {"seen": {"a": 1}}, {"seen": {}}, {"seen": {}})


@scenario(warns="further items are not loaded into: dicts, tensors")
def a_short_list_stays_short(dcp, path):
    def state(length, x):
        return {"dicts": [{"a": x} for _ in range(length)], "tensors": list(numbers(length, 2) * x)}

    return round_trip(dcp, path, state(3, 1), state(2, 0), state(2, 1))


@scenario
def a_long_dict_of_values(dcp, path):
    saved = {"optim": {f"lr.{i}": i for i in range(300)} | {"t": numbers(2)}}
    return round_trip(dcp, path, saved, {"optim.lr.299": 0}, {"optim.lr.299": 299})


@scenario
def bytes_io(dcp, path):
    stream = io.BytesIO()
    torch.save({"a": 1}, stream)
    saved = {"top": stream, "in": {"x": io.BytesIO(b"ab")}}
    return round_trip(dcp, path, saved, {"top": io.BytesIO(), "in": {"x": io.BytesIO(b"longer")}})


@scenario
def a_value_replaces_a_tensor(dcp, path):
    return round_trip(dcp, path, {"best": None}, {"best": torch.zeros(1)})


@scenario
def a_wider_dtype(dcp, path):
    saved = {"w": numbers(3).bfloat16(), "i": torch.arange(3, dtype=torch.int8)}
    target = {"w": torch.zeros(3), "i": torch.zeros(3)}
    return round_trip(dcp, path, saved, target, {"w": numbers(3), "i": torch.arange(3.0)})


@scenario(warns="precision is lost from float32 to bfloat16 in: w")
def a_narrower_dtype(dcp, path):
    saved = {"w": torch.randn(50), "i": torch.randn(9) * 9, "c": torch.randn(3, dtype=torch.cfloat)}
    dtypes = {"w": torch.bfloat16, "i": torch.int32, "c": torch.float32}
    expected = {key: saved[key].to(dtype) for key, dtype in dtypes.items()}
    target = {key: torch.zeros_like(t) for key, t in expected.items()}
    return round_trip(dcp, path, saved, target, expected)


@scenario
def meta_targets(dcp, path):
    saved = {"w": numbers(2), "model": {"l": [numbers(3)]}}
    with torch.device("meta"):
        target = {"w": torch.empty(2), "model": {"l": [torch.empty(3)]}}
    return round_trip(dcp, path, saved, target)


@scenario
def tied_tensors(dcp, path):
    weight, tied = numbers(3, 2), torch.zeros(3, 2)
    saved = {"model": {"embed": weight, "head": weight}}
    round_trip(dcp, path, saved, {"model": {"embed": tied, "head": tied}})
    apart = {"model": {"embed": torch.zeros(3, 2), "head": torch.zeros(3, 2)}}
    dcp.load(apart, checkpoint_id=path)
    return tied, apart


@scenario
def keys_that_differ_by_rank(dcp, path):
    def state(rank, x):
        loader = {f"rank{rank}": {"seen": (rank + 1) * x}}
        return {"model": {f"layer{rank}": numbers(2) * rank * x}, "loader": loader, f"r{rank}": x}

    rank, other = dist.get_rank(), (dist.get_rank() + 1) % 4
    return round_trip(dcp, path, state(rank, 1), state(other, 0), state(other, 1))


@scenario
def only_one_rank_has_a_state(dcp, path):
    rank, saved = dist.get_rank(), {"model": {"w": numbers(2)}, "step": 1}
    target = {"model": {"w": torch.zeros(2)}, "step": 0} if rank == 2 else {}
    return round_trip(dcp, path, saved if rank == 1 else {}, target, saved if rank == 2 else {})


@scenario(warns="the ranks have different values for model.mean, seed")
def values_that_differ_by_rank(dcp, path):
    def state(rank):
        return {"seed": rank + 1, "model": {"mean": numbers(2) + rank, "w": numbers(2)}}

    planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
    dcp.save(state(dist.get_rank()), checkpoint_id=path, planner=planner)
    dcp.load(target := state(9), checkpoint_id=path)
    assert plain(target) == plain(state(0))
    return target


@scenario
def statefuls_load_in_the_order_of_their_keys(dcp, path):
    calls = []
    target = {"b": Counter(0, calls), "a": Counter(0, calls)}
    dcp.save({"b": Counter(2), "a": Counter(1)}, checkpoint_id=path)
    dcp.load(target, checkpoint_id=path)
    assert calls == [1, 2] and target["b"].count == 2
    return calls


@scenario
def a_stateful_loads_into_a_dict(dcp, path):
    return round_trip(dcp, path, {"c": Counter(3)}, {"c": {"count": 0}}, {"c": {"count": 3}})


@dataclass
class Config:
    rate: float


@scenario(crosses=False)  # DCP pickles them
def nested_objects(dcp, path):
    saved = {"in": {"c": Counter(5)}, "list": [Counter(6)], "config": Config(0.5)}
    target = {"in": {"c": Counter(0)}, "list": [Counter(0)], "config": Config(0.0)}
    dcp.save(saved, checkpoint_id=path)
    dcp.load(target, checkpoint_id=path)
    return target["in"]["c"].count, target["list"][0].count, target["config"]


@scenario(warns="keep their values: model.new, step")
def a_partial_load(dcp, path):
    target = {"model": {"w": torch.zeros(2), "new": numbers(1)}, "step": 7}
    expected = {"model": {"w": numbers(2), "new": numbers(1)}, "step": 7}
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    return round_trip(dcp, path, {"model": {"w": numbers(2)}}, target, expected, planner=planner)


@scenario(warns="keep their values: b")
def a_partial_load_that_finds_nothing(dcp, path):
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    return round_trip(dcp, path, {"a": 1}, {"b": 2}, {"b": 2}, planner=planner)


@scenario
def a_key_that_one_rank_misses(dcp, path):
    dcp.save({"model": {"w": numbers(2)}}, checkpoint_id=path)
    for extra in ("other", "model"):  # a dict's own name is no key
        target = {"model.w": torch.zeros(2)} | ({extra: None} if dist.get_rank() == 2 else {})
        with pytest.raises(dcp.CheckpointException, match=f"Missing key in checkpoint .*{extra}"):
            dcp.load(target, checkpoint_id=path)
        assert not target["model.w"].any()


@scenario
def another_shape(dcp, path):
    dcp.save({"w": numbers(2), "step": 1}, checkpoint_id=path)
    target = {"w": torch.zeros(3), "step": 0}
    with pytest.raises(dcp.CheckpointException, match="Size mismatch") as caught:
        dcp.load(target, checkpoint_id=path)
    assert all(isinstance(error, Exception) for error, _ in caught.value.failures.values())
    return target


@scenario
def two_keys_with_one_name_on_one_rank(dcp, path):
    state = {"a": {"b": 1}} | ({"a.b": 2} if dist.get_rank() == 1 else {})
    with pytest.raises(dcp.CheckpointException, match=r"duplicated flatten key a\.b"):
        dcp.save(state, checkpoint_id=path)
    return round_trip(dcp, path, {"a": 1}, {"a": 0})


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return scenario.run(tmp_path_factory.mktemp("values"))


@pytest.mark.parametrize("name", scenario)
def test_as_dcp(results, name):
    scenario.check(results, name)
