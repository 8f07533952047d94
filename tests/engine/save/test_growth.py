"""What real saves on threads pass through rounds, at two sizes."""

import os
from typing import NamedTuple

import numpy as np
import pytest

from anyshard.engine.commit.catalog import Catalog
from anyshard.engine.commit.root import Root
from anyshard.engine.save import plan
from anyshard.engine.save.census import build_census, group_locally
from anyshard.engine.shards import EntrySpec, LocalShard, SaveRequest, WriteItem
from anyshard.layout import Layout
from anyshard.ranks.team import Team
from anyshard.run.saver import Saver, SaveTarget
from anyshard.storage import open_store
from anyshard.storage.local import LocalStore
from support import threads

LENGTH = 24


class Cost(NamedTuple):
    """Of each save: its rounds, and the bytes that all ranks brought to them and took from them."""

    rounds: np.ndarray
    sent: np.ndarray
    received: np.ndarray


@pytest.fixture(autouse=True)
def counting(monkeypatch):
    meet = Team._meet

    def counted(team, mine, *args, **kwargs):
        result = meet(team, mine, *args, **kwargs)
        team.counts += (1, len(mine.body), len(result))
        return result

    monkeypatch.setattr(Team, "_meet", counted)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(plan, "_FROZEN_BYTES", 1)


def item(name, kind, value, layout, **fields):
    local = LocalShard(np.full(layout.local_shape, value, np.uint32), "float32", layout)
    return WriteItem(EntrySpec(name, "float32", kind, **fields), local)


def request(team, layers, frozen):
    """For each layer two sharded tensors, a replicated one, and a buffer that differs by rank."""
    share, items = LENGTH // team.size, []
    sharded, whole = Layout.flat((LENGTH,), team.rank * share, share), Layout.whole((2,))
    for i in range(layers):
        items += [
            item(f"model/{i}.weight", "parameter", i, sharded, key=f"{i}.weight", frozen=frozen),
            item(f"average/{i}.weight", "parameter", i, sharded, frozen=frozen),
            item(f"optimizer/{i}.step", "state", i, whole),
            item(f"model/{i}.mean", "buffer", team.rank, whole, key=f"{i}.mean"),
        ]
    modules = {f"model/{i}": '{"version":2}' for i in range(layers)}
    return SaveRequest(items=items, weights="model", modules=modules)


def save(folder, size, steps, *, layers=1, frozen=False, new_jobs=False, extras=None):
    """Save to a disk for each two ranks."""

    def rank(team):
        root = Root(team, Catalog(open_store(folder / f"disk-{team.rank // 2}")))
        saver, counts = Saver(team), []
        for step in range(1, steps + 1):
            if new_jobs:
                saver.lineage = root.catalog.cache.last_save = None
            ours, team.counts = request(team, layers, frozen), np.zeros(3, int)
            ours.extras = extras[step] if extras and team.rank == 0 else {}
            saver.save_request(ours, SaveTarget(root, step), "save")
            counts.append(team.counts)
        return counts

    counts = np.array(threads.Job(size).results(rank))
    return Cost(counts[0, :, 0], counts[:, :, 1].sum(axis=0), counts[:, :, 2].sum(axis=0))


def test_rounds_carry_nothing_for_each_tensor_and_rank(tmp_path):
    def growth(size):
        few, many = (
            np.array(save(tmp_path / f"{size}-{n}", size, 2, layers=n, frozen=True))
            for n in (100, 250)
        )
        return many - few

    # For each further pair of a rank and a tensor. Even a bitmap would be 0.125 bytes.
    extra = Cost(*(growth(8) - growth(4)) / (4 * 150 * 4))
    assert not extra.rounds.any() and max(extra.sent) < 0.1
    assert extra.received[1] < 0.1  # but the first save tells every rank which buffers differ
    frozen = tmp_path.glob("8-250/*/checkpoint-2/state/frozen-*.safetensors")
    assert [path.stat().st_nlink for path in frozen] == [2] * 8


def test_a_later_save_takes_nine_rounds_in_all(tmp_path):
    assert save(tmp_path, 4, 2).rounds[1] <= 9


def test_the_lineages_of_kept_checkpoints_do_not_travel(tmp_path):
    sent = save(tmp_path, 3, 12, new_jobs=True).sent
    # Each adds as much, though a later one lists more jobs.
    assert sent[11] - sent[8] <= 1.2 * (sent[5] - sent[2])


def test_assets_travel_only_when_they_change_and_are_in_every_checkpoint(tmp_path):
    first, second = os.urandom(100_000), os.urandom(100_000)
    extras = {1: {"a.bin": first}, 2: {"a.bin": first, "b.bin": first}, 3: {"a.bin": second}}
    received = save(tmp_path, 4, 3, extras=extras).received
    assert received[1] < 50_000 < received[2]
    for step, files in extras.items():
        for disk in ("disk-0", "disk-1"):
            found = (tmp_path / disk / f"checkpoint-{step}").glob("*.bin")
            assert {path.name: path.read_bytes() for path in found} == files


def test_finding_the_disks_costs_no_rank_more_than_a_number_for_each_rank(tmp_path, monkeypatch):
    def everyone_wins(store, path, text):  # as on the mounts of one bucket
        (tmp_path / path).write_text(text)
        return text.partition("/")[0]

    def rank(team):
        root, team.counts = Root(team, Catalog(open_store(tmp_path))), np.zeros(3, int)
        root.find_leaders()
        assert root.disks == 1
        return team.counts

    monkeypatch.setattr(LocalStore, "claim", everyone_wins)
    few, many = (np.max(threads.Job(size).results(rank), axis=0) for size in (4, 12))
    assert (many - few <= (0, 2, 8 * 4)).all()


def test_the_census_of_one_flat_buffer_does_not_grow_with_ranks_times_tensors():
    def sizes(size, count=64):
        """Each rank holds other tensors of one shape, and knows of all."""
        outlines, groups = [], {}
        for rank in range(size):
            held = [Layout.flat((4,), 0, 4 * (i * size // count == rank)) for i in range(count)]
            specs = [EntrySpec(f"moment{i}", "float32", "moment") for i in range(count)]
            outline, its = group_locally(list(zip(specs, held, strict=True)))
            outlines.append(outline)
            groups |= its
        census = build_census(outlines, groups)
        assert all(group.ranks == list(range(size)) for group in census.groups)
        lists = {id(group.ranks) for group in census.groups}
        return sum(len(group.specs) for group in groups.values()), len(lists)

    assert sizes(4) == sizes(32) == (128, 1)
