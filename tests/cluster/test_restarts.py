"""A run on the hosts' own disks goes on when hosts are replaced, reordered and taken away."""

import pytest

from cluster.lab import open_lab
from cluster.orders import Job, Run

pytestmark = [pytest.mark.slow, pytest.mark.namespaces, pytest.mark.timeout(900)]

RUNS = [Run("replicas", "local"), Run("tiers", "tiers")]


def _launch(lab, numbers, ranks_a_host=1):
    """Restore each run and save two more steps. Returns the step that all restored exactly."""
    lab.launch(numbers, ranks_a_host)
    [by_rank] = lab.run(Job("resume", {"runs": RUNS, "saves": 2}))
    lab.finish()
    assert len(by_rank) == len(numbers) * ranks_a_host
    [step] = {step for found in by_rank for [step] in found.values()}
    return step


def _data_files(lab, number):
    return {path for path in lab.files(number, "replicas") if path.endswith(".safetensors")}


def test_a_host_replaced_then_hosts_reordered_then_fewer_hosts():
    with open_lab() as lab:
        assert _launch(lab, [1, 2, 3]) == 0
        disks = [_data_files(lab, number) for number in (1, 2, 3)]
        files = set.union(*disks)
        assert {sum(path in disk for disk in disks) for path in files} == {2}
        assert all(disk < files for disk in disks)  # so a restore needs the network
        assert _data_files(lab, 4) == set()

        assert _launch(lab, [4, 2, 3]) == 2  # the store's host is replaced by an empty one
        assert _launch(lab, [3, 4, 2]) == 4
        assert _launch(lab, [2, 4], ranks_a_host=2) == 6
        for number in (2, 4):
            assert {path.split("/")[0] for path in _data_files(lab, number)} == {"checkpoint-8"}
