"""A restore of an ordinary state takes few rounds, since each is slow on thousands of ranks."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import anyshard
from anyshard.errors import CorruptCheckpointError
from anyshard.run.loading import LoadOptions, load_newest
from anyshard.run.sources import resolve
from support import ranks, threads


def state_of(seed):
    torch.manual_seed(seed)
    model = fully_shard(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
    torch.manual_seed(seed + dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    return parts | {"rng": anyshard.RNG(), "epoch": seed}


def _save(root):
    state = state_of(1)
    state["model"](torch.ones(8)).sum().backward()
    state["optimizer"].step()
    with anyshard.Checkpointer(root) as checkpoints:
        checkpoints.save(1, state)
    return state["model"][1].weight.full_tensor().tolist()


def _restore(roots):
    found = []
    for root in roots:
        for share_reads in (False, True):
            state = state_of(2)
            with anyshard.Checkpointer(root) as checkpoints:
                checkpoints.restore(state, share_reads=share_reads)
                rounds = checkpoints._saver.team.rounds_met
            found.append((rounds, state["epoch"], state["model"][1].weight.full_tensor().tolist()))
    return found


def test_a_restore_takes_at_most_15_rounds_whoever_saved(tmp_path):
    roots = [tmp_path / "by one", tmp_path / "by three"]
    weights = [ranks.run(size, _save, root)[0] for size, root in zip((1, 3), roots, strict=True)]
    for found in ranks.run(3, _restore, roots):
        for i, (rounds, epoch, weight) in enumerate(found):
            assert 0 < rounds <= 15
            assert (epoch, weight) == (1, weights[i // 2])


@pytest.mark.parametrize("failing", [0, 2])
@pytest.mark.parametrize("at", ["open", "locate"])
def test_all_ranks_fall_back_untouched_when_one_fails_between_rounds(tmp_path, failing, at):
    with anyshard.Checkpointer(tmp_path) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, {"w": np.full(3, step)})
    options = LoadOptions(
        strict=True, cast=False, rename=None, transpose=None, share_reads=False, only=None
    )

    def load(team):
        state = {"w": np.zeros(3, int)}
        newest, older = resolve(team, tmp_path)

        def open_damaged():
            source = newest.open()
            locate = source.locate
            if team.rank == failing:
                if at == "open":
                    raise CorruptCheckpointError("damaged on one rank")
                source.locate = lambda *arguments: [[] for _ in locate(*arguments)]
            return source

        def open_older():
            assert not state["w"].any()
            return older.open()

        candidates = [newest._replace(open=open_damaged), older._replace(open=open_older)]
        report = load_newest(team, candidates, state, options)
        return report.skipped, state["w"].tolist()

    assert threads.run(3, load) == [([str(tmp_path / "checkpoint-2")], [1, 1, 1])] * 3
