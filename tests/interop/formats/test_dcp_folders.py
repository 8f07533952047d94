"""Whatever real DCP writes on real ranks loads into the very dict that wrote it."""

import shutil
import traceback

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard

import anyshard
from anyshard.integrations import dcp as drop_in
from support import dcp_folders
from support.dcp_folders import STATES, Holder, Rows, local, values
from support.oracle import assert_same
from support.ranks import run
from support.shell import cli, flip

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is")]

# A state's name, and how it is written.
CASES = [
    *(name for name in STATES if name not in ("differing", "mixture", "unflattened")),
    *("mixture-file_per_item", "mixture-threads", "mixture-safetensors", "mixture-zstd"),
    *("mixture-no_collectives", "mixture-no_collectives-safetensors", "unflattened-unflattened"),
    *("differing-no_collectives", "differing-no_collectives-zstd", "strided-zstd"),
]
# DCP's own load fails on these, as on safetensors, or puts plain values in the wrong place.
NO_CONTROL = ("keys", "positional_optimizer", "unflattened")


def _round_trip(root, case):
    name, *ways = case.split("-")
    saved = STATES[name](0)
    dcp_folders.write(saved, root / case, *ways)
    expected = local(saved)
    has_control = "safetensors" not in ways and name not in NO_CONTROL
    planner = dcp.DefaultLoadPlanner(flatten_state_dict="unflattened" not in ways)
    if has_control:
        control = STATES[name](1)
        dcp.load(control, checkpoint_id=root / case, planner=planner)
    ours = STATES[name](1)
    try:
        anyshard.load(root / case, ours)
        loaded = local(ours)
        if name == "titan":  # an object gets all that was saved for it, from every rank
            loaded["dataloader"] = {k: loaded["dataloader"][k] for k in expected["dataloader"]}
        assert_same(loaded, expected)
        if has_control:
            assert_same(loaded, local(control))
        by_fqn = STATES[name](1)
        drop_in.load(by_fqn, checkpoint_id=root / case, planner=planner)
        assert_same(local(by_fqn), expected)
    except (AssertionError, anyshard.CheckpointError):
        return traceback.format_exc()


class Counted(Holder):
    """Its `state_dict` is a collective, which notices if the ranks' calls are out of step."""

    calls = 0

    def state_dict(self):
        self.calls += 1
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, (list(self.state), self.calls))
        assert everyone == everyone[:1] * len(everyone)
        return self.state


def _load_objects_with_collectives(path):
    dcp_folders.write({"a": {"x": 1}, "b": {"y": 2}}, path)
    is_first = dist.get_rank() == 0
    for rename in (None, {"^a$": "a"} if is_first else None):
        objects = [("a", Counted({"x": 0})), ("b", Counted({"y": 0}))]
        state = dict(objects if is_first else reversed(objects))
        anyshard.load(path, state, rename=rename)
        assert (state["a"].state, state["b"].state) == ({"x": 1}, {"y": 2})


def _all_cases(root):
    dcp_folders.write({"rows": values(0, 7, 3).as_subclass(Rows)}, root / "subclass")
    dcp_folders.write(STATES["sharded_tensor"](0), root / "lossy", "safetensors")
    last = {"loss": values(0, 2)} if dist.get_rank() == 2 else None
    dcp_folders.write({"metrics": last}, root / "clash")
    dcp_folders.write(dcp_folders.stage_weights(), root / "stages", "no_collectives")
    _load_objects_with_collectives(root / "collective")
    results = {case: _round_trip(root, case) for case in CASES}
    dist.barrier()
    return results


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    pytest.importorskip("zstandard")
    root = tmp_path_factory.mktemp("dcp")
    return root, run(3, _all_cases, root, deadline=400)


@pytest.mark.parametrize("case", CASES)
def test_loads_into_the_dict_that_wrote_it(written, case):
    root, results = written
    for result in results:
        assert result[case] is None, result[case]
    cli("verify", root / case)


@pytest.mark.parametrize("way", ["zstd", "safetensors", "no_collectives"])
def test_every_way_of_writing_opens_alike(written, way):
    root = written[0]
    expected = dict(anyshard.open(root / "mixture-threads"))
    assert_same(expected["large"], values(0, 1200, 800))
    assert_same(dict(anyshard.open(root / f"mixture-{way}")), expected)


def test_the_chunks_of_a_subclass_are_joined(written):
    assert_same(anyshard.open(written[0] / "subclass")["model/rows"], values(0, 7, 3))


@pytest.mark.parametrize("case", ["nested_state", "flat_nested_state"])
def test_nested_state_loads_into_a_live_optimizer(written, case):
    state, expected = dcp_folders.nested_optimizer(1), dcp_folders.nested_optimizer(0)
    anyshard.load(written[0] / case, state)
    assert_same(state["optimizer"].state_dict(), expected["optimizer"].state_dict())


def test_without_collectives_only_equal_copies_go_to_other_ranks(written):
    state = {"large_copies": torch.zeros(600, 800), "large": torch.zeros(1200, 800), "step": 5}
    anyshard.load(written[0] / "mixture-no_collectives", state)
    assert_same(
        state, {"large_copies": values(0, 600, 800), "large": values(0, 1200, 800), "step": 0}
    )
    for own in ({"large": torch.zeros(600, 800)}, {"seen": 0}):
        with pytest.raises(anyshard.StateMismatchError, match="differed between the 3 ranks"):
            anyshard.load(written[0] / "differing-no_collectives", {"own": own}, strict=False)


@pytest.mark.parametrize("lost", ["__1.metadata", "__2.metadata", "__2_0.distcp"])
def test_without_collectives_each_ranks_files_are_needed(written, tmp_path, lost):
    shutil.copytree(written[0] / "differing-no_collectives", tmp_path, dirs_exist_ok=True)
    (tmp_path / lost).unlink()
    with pytest.raises(anyshard.CorruptCheckpointError, match=f"lacks {lost}"):
        anyshard.open(tmp_path)


@pytest.mark.parametrize("name", "ab")
def test_without_collectives_two_sharded_tensors_of_one_name_are_refused(written, name):
    for load in (anyshard.load, lambda path, state: drop_in.load(state, checkpoint_id=path)):
        with pytest.raises(anyshard.CheckpointError, match="different sharded tensors"):
            load(written[0] / "stages", {name: torch.zeros(4, 2)})


def test_an_empty_live_dict_takes_its_items_from_an_app_state(tmp_path):
    saved = torch.nn.Linear(2, 2)
    dcp_folders.write({"app": {"model": saved.state_dict(), "metrics": {"loss": 0.5}}}, tmp_path)
    state = {"model": torch.nn.Linear(2, 2), "metrics": {}}
    anyshard.load(tmp_path, state)
    assert_same(state["model"].state_dict(), saved.state_dict())
    assert state["metrics"] == {"loss": 0.5}


def test_an_object_that_is_still_empty_is_not_taken_for_saved_empty(tmp_path):
    weights = torch.nn.Sequential(torch.nn.Linear(2, 2)).state_dict()
    dcp_folders.write({**weights, "loader": {"seen": {3: 4, 5: 6}}}, tmp_path)
    state = {"model": Holder({}), "loader": Holder({"seen": {"pending": {}}})}
    anyshard.load(tmp_path, state)
    assert_same(dict(state["model"].state), dict(weights))
    assert state["loader"].state == {"seen": {3: 4, 5: 6, "pending": {}}}
    with pytest.raises(anyshard.StateMismatchError, match="data_loader"):
        anyshard.load(tmp_path, {"model": Holder({}), "data_loader": Holder({})})


def test_chunks_that_dcp_lost_in_a_safetensors_file_are_an_error(written):
    with pytest.raises(anyshard.CorruptCheckpointError, match="does not hold table"):
        anyshard.open(written[0] / "lossy")["model/table"]


def test_a_key_may_be_a_value_on_one_rank_and_a_dict_on_another(written):
    state = {"metrics": {"loss": torch.zeros(2)}}
    drop_in.load(state, checkpoint_id=written[0] / "clash")
    assert_same(state, {"metrics": {"loss": values(0, 2)}})
    assert_same(list(anyshard.open(written[0] / "clash").values()), [values(0, 2)])


def test_a_data_file_stands_for_its_folder(written):
    tensors = anyshard.open(written[0] / "placements" / "__1_0.distcp")
    assert_same(tensors["model/columns"], values(0, 3, 7))


def _share_a_stream(path):
    dcp_folders.write({"w": values(0, 3000, 1000)}, path, "zstd")
    state = {"w": dcp_folders.sharded(torch.zeros(3000, 1000))}
    anyshard.load(path, state, share_reads=True)
    assert_same(state["w"].full_tensor(), values(0, 3000, 1000))


def test_ranks_share_the_read_of_a_large_stream(tmp_path):
    pytest.importorskip("zstandard")
    run(2, _share_a_stream, tmp_path)


def test_a_damaged_stream_is_an_error(tmp_path):
    pytest.importorskip("zstandard")
    dcp_folders.write({"w": values(0, 50)}, tmp_path, "zstd")
    flip(tmp_path / "__0_0.distcp", at=0)
    with pytest.raises(anyshard.CorruptCheckpointError, match="cannot be unpacked"):
        anyshard.open(tmp_path)["model/w"]


def test_another_extension_is_refused_by_name(tmp_path, monkeypatch):
    pytest.importorskip("zstandard")
    monkeypatch.setattr(ZStandard, "get_descriptor", lambda self: "stream.cipher/1")
    dcp_folders.write({"w": values(0, 50)}, tmp_path, "zstd")
    with pytest.raises(anyshard.CheckpointError, match=r"the DCP extension stream\.cipher/1"):
        anyshard.open(tmp_path)
