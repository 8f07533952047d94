"""Copies that a failure has left in the ring are neither lost in silence nor made later."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

import anyshard
from anyshard.frameworks.torch import devices, private
from anyshard.ranks.team import Team
from support.accelerators import LIKE_CUDA, LIKE_XPU, run


def _a_copy_fails_beside_another_save(device):
    copier, source = devices.device_for(device), torch.ones(8, dtype=torch.int8, device=device)
    into = np.zeros(8, np.uint8)
    copier.begin()
    with ThreadPoolExecutor(1) as background:
        background.submit(copier.download, source, into).result()
        with (
            mock.patch.object(private, "copy_each", side_effect=torch.OutOfMemoryError("full")),
            pytest.raises(torch.OutOfMemoryError),
        ):
            copier.wait()
        copier.begin()
        with pytest.raises(anyshard.CheckpointError, match="OutOfMemoryError"):
            background.submit(copier.wait).result()
        background.submit(copier.download, source, into).result()
        background.submit(copier.wait).result()
    assert (into == 1).all()


def test_a_thread_whose_copies_were_dropped_learns_of_it_though_another_has_begun_again():
    run(LIKE_CUDA, _a_copy_fails_beside_another_save)


def _a_save_is_interrupted(device, folder):
    state = {name: torch.ones(8, device=device) for name in "bc"}
    with anyshard.Checkpointer(folder) as checkpoints:
        with (
            mock.patch.object(devices.device_for(device), "wait", side_effect=RuntimeError("stop")),
            pytest.raises((RuntimeError, anyshard.CheckpointError), match="stop"),
        ):
            checkpoints.save(1, state)
        checkpoints.save(2, {"a": torch.full((8,), 2.0)} | state)


@pytest.mark.parametrize("kind", [LIKE_CUDA, LIKE_XPU])
def test_the_copies_of_a_failed_save_do_not_reach_the_next_snapshot(kind, tmp_path):
    run(kind, _a_save_is_interrupted, tmp_path)
    assert anyshard.open(tmp_path)["a"].tolist() == [2] * 8


def _a_load_fails_at_its_end(device, folder):
    call, state = Team.call, {"values": torch.zeros(8, device=device)}

    def fail_at_the_wait(team, task, activity):
        if activity == "copying to a device":
            raise anyshard.CheckpointError("a rank has died")
        return call(team, task, activity)

    anyshard.save(folder / "old", {"values": torch.ones(8)})
    with (
        mock.patch.object(Team, "call", fail_at_the_wait),
        pytest.raises(anyshard.CheckpointError, match="a rank has died"),
    ):
        anyshard.load(folder / "old", state)
    state["values"].fill_(2)
    torch.accelerator.synchronize()
    anyshard.save(folder / "new", state)
    return state["values"].tolist()


def test_the_copies_of_a_failed_load_do_not_reach_the_state_later(tmp_path):
    assert run(LIKE_CUDA, _a_load_fails_at_its_end, tmp_path) == [[2] * 8]
    assert anyshard.open(tmp_path / "new")["values"].tolist() == [2] * 8
