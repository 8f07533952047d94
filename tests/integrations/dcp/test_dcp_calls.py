"""The drop-in's arguments, results and background saves, with real DCP as the control."""

from concurrent.futures import Future
from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType, AsyncSaveResponse
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from support.dcp_scenarios import Scenarios, numbers, plain, round_trip

pytestmark = pytest.mark.slow
scenario = Scenarios()


def state(x):
    rows = distribute_tensor(numbers(6, 2) * x, init_device_mesh("cpu", (4,)), [Shard(0)])
    return {"model": {"w": rows.clone()}, "optim": {"m": rows, "history": [x]}, "step": x}


def check_load(dcp, path, x):
    dcp.load(target := state(0), checkpoint_id=path)
    assert plain(target) == plain(state(x))
    return target


@cache
def group(*ranks, name=""):
    return dist.new_group(list(ranks))


@scenario
def writer_reader_and_planners(dcp, path):
    writer = dcp.FileSystemWriter(path, single_file_per_rank=False, thread_count=2)
    dcp.save(state(1), storage_writer=writer, planner=dcp.DefaultSavePlanner())
    reader, planner = dcp.FileSystemReader(path), dcp.DefaultLoadPlanner()
    dcp.load(state_dict=(target := state(0)), storage_reader=reader, planner=planner)
    assert plain(target) == plain(state(1))
    return target


@scenario
def the_writer_and_reader_by_position(dcp, path):
    dcp.save(state(1), dcp.FileSystemWriter(path))
    dcp.load(target := state(0), dcp.FileSystemReader(path))
    return target


@scenario
def the_checkpoint_id_resets_the_writer(dcp, path):
    writer = dcp.FileSystemWriter(path / "unused")
    dcp.save(state(1), storage_writer=writer, checkpoint_id=str(path / "used"))
    assert writer.path == path / "used" and not (path / "unused").exists()
    return check_load(dcp, path / "used", 1)


@scenario
def no_path(dcp, path):
    for call in (dcp.save, dcp.load):
        with pytest.raises(RuntimeError, match="`checkpoint_id` must be specified"):
            call({})


@scenario
def no_checkpoint(dcp, path):
    with pytest.raises(dcp.CheckpointException):
        dcp.load(state(0), checkpoint_id=path)


@scenario
def the_metadata(dcp, path):
    saved = state(1) | {f"rank{dist.get_rank()}": 0, "empty": {}, "pair": (numbers(1), 2)}
    result = dcp.save(saved, checkpoint_id=path)
    items = result.state_dict_metadata
    tensors = {k: v for k, v in items.items() if isinstance(v, dcp.TensorStorageMetadata)}
    assert isinstance(result, dcp.Metadata) and len(tensors) == 2
    assert result.storage_meta.checkpoint_id == path
    chunks = [(c.offsets, c.sizes) for c in items["optim.m"].chunks if c.sizes.numel()]
    forms = {key: (item.size, item.properties.dtype) for key, item in tensors.items()}
    return sorted(items), sorted(chunks), forms, result.planner_data["optim.history"]


@scenario
def overwriting(dcp, path):
    dcp.save(state(1) | {"old": 1}, checkpoint_id=path)
    dcp.save(state(2), checkpoint_id=path)
    with pytest.raises(dcp.CheckpointException, match="Checkpoint already exists"):
        dcp.save(state(3), storage_writer=dcp.FileSystemWriter(path, overwrite=False))
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load({"old": 0}, checkpoint_id=path)
    return check_load(dcp, path, 2)


@scenario
def each_rank_alone(dcp, path):
    rank = dist.get_rank()
    if rank != 1:
        path /= str(rank)
        dcp.save({"model": {"w": numbers(2) * rank}}, checkpoint_id=path, no_dist=True)
        dcp.async_save({"r": rank}, checkpoint_id=path / "async", no_dist=True).result()
        target = {"model": {"w": torch.ones(2)}}
        dcp.load(target, checkpoint_id=path, no_dist=True)
        dcp.load(other := {"r": None}, checkpoint_id=path / "async", no_dist=True)
        assert plain([target, other]) == plain([{"model": {"w": numbers(2) * rank}}, {"r": rank}])


@scenario
def two_process_groups(dcp, path):
    half = dist.get_rank() % 2
    mine, path = [group(0, 2), group(1, 3)][half], path / str(half)
    dcp.save({"half": half, f"r{dist.get_rank()}": 1}, checkpoint_id=path, process_group=mine)
    target = {"half": None, f"r{half}": 0, f"r{half + 2}": 0}
    dcp.load(target, checkpoint_id=path, process_group=mine)
    assert list(target.values()) == [half, 1, 1]
    return target


@scenario
def without_collectives_each_rank_gets_its_own(dcp, path):
    def own(x):
        return state(x) | {"seed": dist.get_rank() * x, "rng": numbers(2) * dist.get_rank() * x}

    dcp.save(own(1), checkpoint_id=path, use_collectives=False)
    dcp.load(target := own(0), checkpoint_id=path)
    assert plain(target) == plain(own(1))
    return target


@scenario
def planners_that_do_not_flatten(dcp, path):
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    dcp.save({"w": numbers(2), "d": {"a": 1}}, checkpoint_id=path, planner=planner)
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    dcp.load(target := {"w": torch.zeros(2), "d": {}}, checkpoint_id=path, planner=planner)
    assert plain(target) == plain({"w": numbers(2), "d": {"a": 1}})
    return target


@scenario
def a_change_after_async_save(dcp, path):
    future = dcp.async_save(saved := state(1), checkpoint_id=path)
    saved["model"]["w"].zero_(), saved["optim"]["m"].zero_(), saved["optim"]["history"].append(9)
    assert isinstance(future, Future) and "step" in future.result().state_dict_metadata
    return check_load(dcp, path, 1)


@scenario
def two_saves_in_flight(dcp, path):
    states, groups = [state(1), state(2)], [group(0, 1, 2, 3, name=name) for name in "ab"]
    futures = [
        dcp.async_save(states[i], checkpoint_id=path / str(i), process_group=groups[i])
        for i in range(2)
    ]
    assert not any(future.exception() for future in futures)
    return check_load(dcp, path / "0", 1), check_load(dcp, path / "1", 2)


@scenario
def a_state_that_changes_between_saves(dcp, path):
    def changed(i, x):
        common = {"m": {"a": numbers(2, 3) * x}, "step": i * x}
        extras = [
            {"t": numbers(4) * x},
            {"t": numbers(4) * x * 2},
            {"t": numbers(2, 2) * x},
            {"t": (numbers(2, 2) * x).int()},
            {"t": x},
            {"u": x},
            {"u": [numbers(1) * x]},
            {"u": {"0": numbers(1) * x}, **({"late": x} if dist.get_rank() == 3 else {})},
        ]
        return common | extras[i]

    for i in range(8):
        dcp.async_save(changed(i, 1), checkpoint_id=path / str(i)).result()
        dcp.load(target := changed(i, 0), checkpoint_id=path / str(i))
        assert plain(target) == plain(changed(i, 1))


@scenario
def folders_that_are_named_by_step(dcp, path):
    for step in (1, 2, 3):
        dcp.async_save(state(step), checkpoint_id=path / f"checkpoint-{step}").result()
    return [check_load(dcp, path / f"checkpoint-{step}", step) for step in (1, 2, 3)]


def stager(in_background):
    return DefaultStager(StagingOptions(False, False, in_background, False))


@scenario
def a_stager_in_the_background(dcp, path):
    response = dcp.async_save(state(1), checkpoint_id=path, async_stager=(used := stager(True)))
    assert isinstance(response, AsyncSaveResponse)
    assert response.staging_completion.result() is None
    response.upload_completion.result()
    used.close()
    return check_load(dcp, path, 1)


@scenario
def a_blocking_stager_and_a_writer(dcp, path):
    writer, thread = dcp.FileSystemWriter(path), AsyncCheckpointerType.THREAD
    options = {"async_stager": stager(False), "async_checkpointer_type": thread}
    dcp.async_save(state(1), storage_writer=writer, **options).result()
    return check_load(dcp, path, 1)


class Doubling:
    should_synchronize_after_execute = False

    def stage(self, state_dict):
        return {key: value * 2 for key, value in state_dict.items()}


@scenario
def a_stager_of_the_users(dcp, path):
    dcp.async_save({"w": numbers(2)}, checkpoint_id=path, async_stager=Doubling()).result()
    dcp.load(target := {"w": torch.zeros(2)}, checkpoint_id=path)
    assert target["w"].tolist() == [2, 4]


@scenario(warns="file")
def a_failure_is_in_the_future_and_the_next_save_works(dcp, path):
    path.mkdir(parents=True, exist_ok=True)
    (path / "file").touch()
    future = dcp.async_save(state(1), checkpoint_id=path / "file" / "below")
    with pytest.raises(dcp.CheckpointException):
        future.result()
    dcp.async_save(state(2), checkpoint_id=path / "next").result()
    return round_trip(dcp, path / "last", state(3), check_load(dcp, path / "next", 2))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return scenario.run(tmp_path_factory.mktemp("calls"))


@pytest.mark.parametrize("name", scenario)
def test_as_dcp(results, name):
    scenario.check(results, name)
