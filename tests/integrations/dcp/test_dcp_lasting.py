"""What lasts from call to call, calls from several threads, and folders that are shared."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as real
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import anyshard
from anyshard.engine.shards import LocalShard
from anyshard.integrations import dcp
from anyshard.integrations.dcp import groups
from anyshard.ranks.rounds import Rounds
from anyshard.ranks.watchdog import Stalled
from anyshard.run import sources
from anyshard.run.saver import Saver
from support import ranks
from support.dcp_scenarios import numbers, plain

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an exist")


def _comes_back(path, weights):
    dcp.async_save({"model": weights}, checkpoint_id=path)
    target = {key: torch.zeros(w.shape, dtype=w.dtype) for key, w in weights.items()}
    dcp.load({"model": target}, checkpoint_id=path)
    assert plain(target) == plain(weights)


def test_no_stale_description_is_used(tmp_path):
    a, b = numbers(4, 4), -numbers(4, 4)
    _comes_back(tmp_path, {"a": a, "b": b})
    _comes_back(tmp_path, {"b": a, "a": b})
    _comes_back(tmp_path, {"b": a.T, "a": b})
    _comes_back(tmp_path, {"b": a.T, "a": b.view(torch.int32)})
    _comes_back(tmp_path, {"a": a, "b": a})
    a.data = b * 3
    _comes_back(tmp_path, {"a": a, "b": a})
    _comes_back(tmp_path, {"a": a, "b": b})
    a.untyped_storage().resize_(0)
    a.untyped_storage().resize_(64)
    _comes_back(tmp_path, {"a": a.fill_(5), "b": b})
    memory = np.empty(4, np.float32)
    for value in range(3):  # new tensors at an old address
        _comes_back(tmp_path, {"a": torch.from_numpy(memory).fill_(value)})


def test_an_array_stays_in_the_model_files(tmp_path):
    state = {"model": {"a": np.ones(2), "b": numbers(2)}}
    for _ in range(2):
        dcp.async_save(state, checkpoint_id=tmp_path).result()
        assert {key for f in tmp_path.glob("model*.safetensors") for key in load_file(f)} == {*"ab"}


def test_a_failure_that_nobody_asks_for_is_logged(tmp_path, caplog):
    (tmp_path / "file").touch()
    dcp.async_save({"step": 1}, checkpoint_id=tmp_path / "file" / "lost")
    dcp.async_save({"step": 2}, checkpoint_id=tmp_path / "kept").result()
    (record,) = [record for record in caplog.records if record.levelname == "ERROR"]
    assert str(tmp_path / "file") in record.getMessage()


def test_a_callback_may_save_and_load(tmp_path):
    loaded, done = {"step": 0}, threading.Event()

    def again(_):
        dcp.save({"step": 2}, checkpoint_id=tmp_path / "b")
        dcp.load(loaded, checkpoint_id=tmp_path / "b")
        done.set()

    dcp.async_save({"step": 1}, checkpoint_id=tmp_path / "a").add_done_callback(again)
    assert done.wait(120) and loaded == {"step": 2}


def test_a_folder_named_as_a_runs_stands_alone(tmp_path, caplog):
    with anyshard.Checkpointer(tmp_path) as run:
        for step in (1, 10):
            run.save(step, {"x": step})
    before = set(os.listdir(tmp_path))
    dcp.save({"x": 5}, checkpoint_id=tmp_path / "checkpoint-5")
    assert set(os.listdir(tmp_path)) == before | {"checkpoint-5"}
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    assert anyshard.load(tmp_path, {"x": 0}).step == 10
    assert anyshard.load(tmp_path / "checkpoint-5", {"x": 0}).step == 5


def test_the_users_own_files_may_be_in_the_folder(tmp_path):
    torch.save({"seed": 3}, tmp_path / "rng.pt")
    (tmp_path / "latest").write_text("3")
    _comes_back(tmp_path, {"w": numbers(2)})
    assert torch.load(tmp_path / "rng.pt") == {"seed": 3} and (tmp_path / "latest").exists()


@pytest.mark.parametrize("name", ["last", "step-5"])
def test_the_last_save_is_loaded_whoever_made_it(tmp_path, name, caplog):
    for step, module in enumerate([dcp, real, dcp, real]):
        module.save({"model": {"w": numbers(2) * step}}, checkpoint_id=tmp_path / name)
        dcp.load(target := {"model.w": torch.ones(2)}, checkpoint_id=tmp_path / name)
        assert target["model.w"].equal(numbers(2) * step)
        assert ("both anyshard's checkpoint and DCP's" in caplog.text) == (module is real)
        caplog.clear()


def _placements_change(path):
    mesh, local = init_device_mesh("cpu", (2,)), numbers(2, 2) + dist.get_rank()
    for placement in (Shard(0), Shard(1), Shard(0)):  # the same memory each time
        saved = DTensor.from_local(local, mesh, [placement])
        dcp.async_save({"w": saved}, checkpoint_id=path)
        dcp.load(target := {"w": torch.zeros(saved.shape)}, checkpoint_id=path)
        assert target["w"].equal(saved.full_tensor())


def _threads_in_another_order_on_each_rank(path):
    """Each rank begins one call before the other rank has begun it, and the other call later."""
    rank, by_name = dist.get_rank(), {"a": None, "b": dist.new_group()}
    mesh = init_device_mesh("cpu", (2,))

    def run(name, began):
        class Rows:
            def state_dict(self):
                began.set()
                return {"w": DTensor.from_local(numbers(2) + ord(name), mesh, [Shard(0)])}

            load_state_dict = None

        where = {"checkpoint_id": path / name, "process_group": by_name[name]}
        dcp.save({"in": {"rows": Rows()}}, **where)  # a nested object is asked within the save
        dcp.load(target := {"in.rows.w": torch.zeros(4)}, **where)
        assert target["in.rows.w"].equal((numbers(2) + ord(name)).repeat(2))

    with ThreadPoolExecutor(2) as pool:
        futures = []
        for name in "ba" if rank else "ab":
            futures.append(pool.submit(run, name, began := threading.Event()))
            assert began.wait(60)
        for future in futures:
            future.result()


def _a_new_group_for_each_save(path):
    made = [dist.new_group() for _ in range(3)]
    for group in (*made, made[0]):
        dcp.async_save({"w": numbers(4)}, checkpoint_id=path, process_group=group).result()
    savers = [groups.saver_for(group, no_dist=False)._savers[True] for group in made]
    assert [saver.stager.staged is not None for saver in savers] == [True, False, True]


def _saves_of_two_groups_to_one_path_keep_their_order(path):
    group, commit = dist.new_group(), Saver._commit
    second_ended = threading.Event()

    def late(saver, *arguments):
        if threading.current_thread() is threading.main_thread():
            saved = commit(saver, *arguments)
            second_ended.set()
            return saved
        second_ended.wait(0.5)  # in vain, if the second save waits for this one
        return commit(saver, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Saver, "_commit", late)
        dcp.async_save({"step": 1}, checkpoint_id=path, process_group=group)
        dcp.save({"step": 2}, checkpoint_id=path)
        dcp.load(target := {"step": 0}, checkpoint_id=path)
    assert target == {"step": 2}


def _replicas_are_sampled(path):
    state = {"w": numbers(1 << 17)}
    dcp.async_save(state, checkpoint_id=path).result()
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(LocalShard, "stream")
        dcp.async_save(state, checkpoint_id=path).result()


def _without_collectives_no_difference_is_missed(path):
    rank, weight = dist.get_rank(), numbers(1 << 17)
    for change in (0, rank):
        weight[-1] += change
        dcp.save({"w": weight}, checkpoint_id=path, use_collectives=False)
    dcp.load(target := {"w": torch.zeros(1 << 17)}, checkpoint_id=path)
    assert target["w"].equal(weight)


def _all_ranks_alone_in_one_folder(path):
    dcp.save({"w": numbers(4)}, checkpoint_id=path, no_dist=True)
    dist.barrier()
    dcp.load(target := {"w": torch.zeros(4)}, checkpoint_id=path, no_dist=True)
    assert target["w"].equal(numbers(4))


def _a_folder_for_each_rank(path):
    rank = dist.get_rank()
    for module in (real, dcp):
        module.save({"w": numbers(2) + rank}, checkpoint_id=path / str(rank), no_dist=True)
        dcp.load(target := {"w": torch.zeros(2)}, checkpoint_id=path / str(rank))
        assert target["w"].equal(numbers(2) + rank)
    with pytest.raises(dcp.CheckpointException, match="no checkpoint at"):
        dcp.load(target, checkpoint_id=path / str(rank * 7))


def _one_save_in_a_folder_for_each_rank(path):
    mesh, mine = init_device_mesh("cpu", (2,)), path / str(dist.get_rank())
    saved = DTensor.from_local(numbers(2) + dist.get_rank(), mesh, [Shard(0)])
    dcp.save({"w": saved}, checkpoint_id=mine, use_collectives=False)
    dcp.load(target := {"w": torch.zeros(4)}, checkpoint_id=mine)
    assert target["w"].tolist() == [1, 2, 2, 3]


def _a_foreign_folder_that_one_rank_cannot_read(path):
    real.save({"w": numbers(2)}, checkpoint_id=path)

    def fail(*_):
        raise anyshard.CorruptCheckpointError("torn on this host")

    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1:
            patch.setattr(sources, "open_foreign", fail)
        with pytest.raises(dcp.CheckpointException, match="torn on this host"):
            dcp.load({"w": torch.zeros(2)}, checkpoint_id=path)


def _the_groups_timeout(path):
    group = dist.new_group(timeout=timedelta(seconds=1234))
    assert groups.ranks_of(group, no_dist=False).timeout == 1234
    dcp.save({"step": 1}, checkpoint_id=path, process_group=group)
    if dist.get_rank() == 0:  # rank 1 never comes
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1), group)
        with pytest.raises(dcp.CheckpointException):
            dcp.save({"step": 2}, checkpoint_id=path, process_group=group)


def _a_stall_at_the_end_of_a_save_is_raised_by_the_next(path):
    """With a new team, rank 0 would wait out a second timeout for ranks that have given up."""
    group, end_call = dist.new_group(timeout=timedelta(seconds=60)), Rounds.end_call

    def stall(rounds, finished):
        end_call(rounds, finished)
        if dist.get_rank() == 0:
            raise Stalled

    where = {"checkpoint_id": path, "process_group": group}
    with mock.patch.object(Rounds, "end_call", stall):
        dcp.async_save({"step": 1}, **where).result()
    with pytest.raises(dcp.CheckpointException, match=r"after save.*died or stalled"):
        dcp.save({"step": 2}, **where)
    dcp.save({"step": 3}, **where)
    dcp.load(state := {"step": 0}, **where)
    assert state == {"step": 3}


def _in_turn(path, cases):
    for case in cases:
        case(path / case.__name__)
        dist.barrier()


@pytest.mark.slow
def test_on_two_ranks(tmp_path):
    cases = [
        _placements_change,
        _threads_in_another_order_on_each_rank,
        _a_new_group_for_each_save,
        _saves_of_two_groups_to_one_path_keep_their_order,
        _replicas_are_sampled,
        _without_collectives_no_difference_is_missed,
        _all_ranks_alone_in_one_folder,
        _a_folder_for_each_rank,
        _one_save_in_a_folder_for_each_rank,
        _a_foreign_folder_that_one_rank_cannot_read,
        _a_stall_at_the_end_of_a_save_is_raised_by_the_next,
        _the_groups_timeout,
    ]
    ranks.run(2, _in_turn, tmp_path, cases)
