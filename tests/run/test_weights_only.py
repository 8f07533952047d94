"""Checkpoints that are weights only, in a run: `Keep`, restores, tiers and nodes."""

import shutil
from functools import partial

import pytest
import torch
import torch.distributed as dist

import anyshard
from anyshard.engine.commit.catalog import Catalog
from anyshard.engine.commit.cleanup import lock_and_prune
from anyshard.engine.commit.root import Root
from anyshard.engine.commit.survey import survey
from anyshard.engine.read.opening import open_checkpoint
from anyshard.engine.read.plan import read_whole
from anyshard.engine.read.source import ShardQuery
from anyshard.run import step_folders
from anyshard.run.resume import finished_checkpoints
from anyshard.run.retention import expired, over_limit
from anyshard.run.trainers import PathSaver
from anyshard.storage import open_store
from anyshard.storage.local import LocalStore
from support import models, oracle, ranks, threads
from support.runs import cut_short
from support.shell import cli, error, files, report
from support.shrinking import build, check_weights, kills, restored, save_run


def kept(root):
    """The steps that can be resumed, and those that are weights only."""
    rows = report("ls", root)["checkpoints"]
    return tuple([r["step"] for r in rows if r["weights_only"] == only] for only in (False, True))


def shrink(root, *steps):
    for step in steps:
        cli("shrink", root / f"checkpoint-{step}", "--force")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"last": 2, "weights_every": 1}, ([5, 6], [1, 2, 3, 4])),
        ({"every": 4, "best": "loss", "weights_every": 2}, ([1, 4, 6], [2])),
    ],
)
def test_keep_and_prune_shrink_what_no_other_rule_keeps(tmp_path, options, expected):
    job = save_run(tmp_path / "job", range(1, 7), keep=anyshard.Keep(**options))
    later = save_run(tmp_path / "later", range(1, 7))
    flags = [f"--{k.replace('_', '-')}={v}" for k, v in options.items() if k != "last"]
    command = ("prune", later, "--keep", options.get("last", 1), *flags)
    promised = report(*command, "--dry-run")
    assert report(*command) == promised | {"dry_run": False}
    assert promised["shrunk"] == [f"checkpoint-{step}" for step in expected[1]]
    assert kept(job) == kept(later) == expected
    check_weights(job / "checkpoint-2", 2)
    assert restored(job) == 6


def test_bad_options():
    with pytest.raises(ValueError, match="weights_every"):
        anyshard.Keep(weights_every=0)
    with pytest.raises(ValueError, match="Checkpointer's own"):
        anyshard.FastTier("fast", keep=anyshard.Keep(weights_every=1))
    assert "--keep" in error("prune", "run", "--weights-every", 1)


def test_what_cannot_be_shrunk_stays_and_is_warned_of_once(tmp_path, caplog):
    with anyshard.Checkpointer(tmp_path, keep=anyshard.Keep(weights_every=10)) as checkpoints:
        for step in (10, 11, 12):
            checkpoints.save(step, {"x": torch.ones(2)}, metrics={})
    assert kept(tmp_path) == ([10, 12], [])
    assert caplog.text.count("shrinking checkpoint-10 failed") == 1


def test_a_live_writer_does_not_count_what_is_shrunk_beside_it(tmp_path):
    keep = anyshard.Keep(last=3, best="loss", mode="max")
    with anyshard.Checkpointer(tmp_path, keep=keep) as checkpoints:
        for step, loss in ((1, 0), (2, 9), (3, 0)):
            checkpoints.save(step, build(step), metrics={"loss": loss}).result()
        saving = checkpoints.save(4, build(4), metrics={"loss": 1})
        shrink(tmp_path, 2, 3)
        saving.result()
        shrink(tmp_path, 4)
        for step in (5, 6, 7):
            checkpoints.save(step, build(step), metrics={"loss": 8 - step}).result()
            if step == 6:
                assert kept(tmp_path)[1] == [2, 3, 4]  # fewer than three can be resumed
        checkpoints.save(8, build(8), metrics={"loss": 0})
    assert kept(tmp_path) == ([5, 6, 7, 8], [2])  # the best of all, and the best to resume from


def test_a_restore_never_takes_one(tmp_path, caplog):
    save_run(tmp_path, keep=anyshard.Keep(last=3, best="loss"))
    shrink(tmp_path, 1, 3)
    assert restored(tmp_path) == 2
    assert "weights only" in caplog.text and "checkpoint-3" in caplog.text
    assert anyshard.load(tmp_path, build()).step == 2
    check_weights(tmp_path, 3)
    assert report("prune", tmp_path, "--keep", 1)["kept"] == ["checkpoint-2", "checkpoint-3"]
    with pytest.raises(anyshard.CheckpointError, match="checkpoint-3 is weights only"):
        anyshard.Checkpointer(tmp_path).restore({"model": build()["model"]}, step=3)
    cut_short(tmp_path / "checkpoint-2")
    with pytest.raises(anyshard.CorruptCheckpointError):
        restored(tmp_path)


def test_a_root_of_weights_alone_is_no_fresh_run(tmp_path):
    save_run(tmp_path, [1, 2], keep=anyshard.Keep(last=2, best="loss"))
    shrink(tmp_path, 1, 2)
    for call in (
        lambda: anyshard.Checkpointer(tmp_path).restore(build()),
        lambda: anyshard.Checkpointer(tmp_path).restore(build(), step="best"),
        lambda: anyshard.Checkpointer(tmp_path).restore({"model": build()["model"]}, strict=False),
        lambda: anyshard.load(tmp_path, build()),
        lambda: finished_checkpoints(str(tmp_path), "trainer_state.json"),
    ):
        with pytest.raises(anyshard.CheckpointError, match="is weights only"):
            call()
    check_weights(tmp_path, 2)
    assert report("prune", tmp_path, "--keep", 1)["removed"] == []


def test_an_average_counts_them(tmp_path):
    run = save_run(tmp_path / "run", keep=anyshard.Keep(weights_every=1))
    sources = report("average", run, tmp_path / "mean", "--last", 3)["sources"]
    assert [source["step"] for source in sources] == [1, 2, 3]


def test_the_trainers_neither_resume_nor_count_one(tmp_path):
    saver, assets = PathSaver(), {"trainer_state.json": b"{}"}

    def save(step):
        path, retention = str(tmp_path / f"checkpoint-{step}"), partial(over_limit, 2, "")
        saver.save(path, step, build(step), assets=assets, retention=retention).result()

    save(1), save(2), shrink(tmp_path, 2)
    assert finished_checkpoints(str(tmp_path), *assets) == [str(tmp_path / "checkpoint-1")]
    save(3)
    assert kept(tmp_path) == ([1, 3], [2])
    save(4)
    assert kept(tmp_path) == ([3, 4], [])
    saver.close()


def test_nor_does_torchtitan(tmp_path):
    for step in (1, 2, 3):
        anyshard.save(tmp_path / f"step-{step}", build(step))
    cli("shrink", tmp_path / "step-2")
    step_folders.prune(str(tmp_path), saved=3, keep=2, damaged=(), is_exempt=lambda _: False)
    kinds = [folder.kind for folder in step_folders.agree_on_folders(str(tmp_path))]
    assert kinds == ["checkpoint", "shrunk", "checkpoint"]


def test_a_tier_that_still_has_it_whole_can_resume_it(tmp_path):
    root, tier = tmp_path / "root", anyshard.FastTier(tmp_path / "fast", keep=2)
    save_run(root, keep=anyshard.Keep(weights_every=1), fast=tier)
    assert (kept(root), kept(tier.root)) == (([3], [1, 2]), ([2, 3], []))
    shrink(tier.root, 3)
    assert restored(root, fast=tier) == 3
    shrink(root, 3)
    assert restored(root, fast=tier) == 2
    shutil.rmtree(tier.root)
    with pytest.raises(anyshard.CheckpointError, match="is weights only"):
        restored(root, fast=tier)


def test_on_a_write_back_mount_it_shrinks_a_save_late(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalStore, "write_back", True)
    save_run(tmp_path, [1, 2, 3, 4], keep=anyshard.Keep(weights_every=1))
    assert kept(tmp_path) == ([3, 4], [1, 2])
    state_files = [len(list(tmp_path.glob(f"checkpoint-{n}/state/*.safetensors"))) for n in (1, 2)]
    assert state_files == [1, 2]


def _sharded(seed):
    """FSDP2, an average, and a buffer that differs by rank."""
    state = models.build("fsdp2", seed) | {"ema": models.build("fsdp2", seed + 1)["model"]}
    state["model"].register_buffer("seen", torch.tensor(10.0 * seed + dist.get_rank()))
    return state


def _save_on_nodes(home):
    disk = f"disk-{dist.get_rank()}"
    for replicas in (1, 2):
        for name, keep in (("whole", None), ("shrunk", anyshard.Keep(weights_every=1))):
            root, state = home / f"{name}-{replicas}" / disk, _sharded(1)
            with anyshard.Checkpointer(root, keep=keep, replicas=replicas) as checkpoints:
                models.train(state)
                checkpoints.save(1, state)
                checkpoints.save(2, state)
        found = _sharded(5)
        anyshard.load(root / "checkpoint-1", {key: found[key] for key in ("model", "ema")})
        for key in ("model", "ema"):
            oracle.assert_same(oracle.gathered(found[key]), oracle.gathered(state[key]))
        assert anyshard.Checkpointer(root).restore(found).step == 2


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    home = tmp_path_factory.mktemp("nodes")
    ranks.run(2, _save_on_nodes, home)
    return home


def _read_first(home, team):
    """Whether step 1 is weights only, and the bytes of all its entries."""
    store = open_store(home / f"disk-{team.rank}")
    info = survey(team, [Catalog(store)]).line[-1]
    source = open_checkpoint(team, [store.child(info.name)], info.token)
    source.require_all_files()
    assert source.manifest.weights_only == info.weights_only
    stored = {name: entry for name, entry in source.entries.items() if entry.alias is None}
    queries = [ShardQuery(name, rank=r) for name, e in stored.items() for r in e.ranks or [None]]
    arrays = read_whole(team, source, queries)
    data = {
        (q.name, q.rank): array.tobytes() for q, (_, array) in zip(queries, arrays, strict=True)
    }
    return info.weights_only, data


def _prune(home, keep, team):
    root = Root(team, Catalog(open_store(home / f"disk-{team.rank}")))
    with team.together():
        lock_and_prune(root, partial(expired, keep))


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_disk_on_each_node_with_a_kill_at_any_point(nodes, tmp_path, replicas):
    assert kept(nodes / f"shrunk-{replicas}/disk-1") == ([2], [1])
    home, keep = nodes / f"whole-{replicas}", anyshard.Keep(weights_every=1)
    if replicas == 1:
        assert "each node has its own disk" in error("shrink", home / "disk-0/checkpoint-1")
    whole = threads.run(2, partial(_read_first, home))[0][1]
    weights = {key: data for key, data in whole.items() if key[0].startswith(("model/", "ema/"))}
    assert weights["model/seen", 0] != weights["model/seen", 1]
    with kills(home, tmp_path) as copies:
        threads.run(2, partial(_prune, home, keep))
    mixed = 0
    for copy in copies:
        flags = {report("ls", disk)["checkpoints"][0]["weights_only"] for disk in copy.iterdir()}
        mixed += len(flags) - 1
        for _ in range(2):  # as the kill has left it, and after a job without the option
            found = threads.run(2, partial(_read_first, copy))[0]
            assert found == ((True, weights) if all(flags) else (False, whole))
            threads.run(2, partial(_prune, copy, None))
        threads.run(2, partial(_prune, copy, keep))
        for disk in ("disk-0", "disk-1"):
            assert files(copy / disk / "checkpoint-1") == files(home / disk / "checkpoint-1")
    assert mixed
