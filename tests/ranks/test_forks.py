"""Children that ranks fork while they have connections. They exit through the interpreter."""

import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, sys
import torch, torch.distributed as dist, anyshard
import torch.testing._internal.distributed.fake_pg  # as NCCL, it has no gloo of its own

def save_and_load(value):
    model = torch.nn.Linear(8, 4, bias=False)
    anyshard.declare(model, weight=anyshard.Split(0))
    model.weight.data.fill_(value + rank)
    anyshard.save(f"{sys.argv[1]}/saved", {"model": model}, timeout=100)
    model.weight.data.zero_()
    anyshard.load(f"{sys.argv[1]}/saved", {"model": model}, share_reads=True, timeout=100)
    assert model.weight.unique().tolist() == [value + rank]

def fork(work):
    if not (pid := os.fork()):
        signal.alarm(200)
        work()
        sys.exit()
    return pid

def main(number):
    global rank
    rank, store = number, dist.FileStore(f"{sys.argv[1]}/store", 2)
    dist.init_process_group("fake", store=store, rank=rank, world_size=2)
    save_and_load(1)
    for work in (lambda: None, lambda: save_and_load(3)):
        assert os.waitpid(fork(work), 0)[1] == 0
        save_and_load(5)

anyshard.save(f"{sys.argv[1]}/imports", {"x": torch.ones(1)})
ranks = [fork(lambda: main(number)) for number in range(2)]
assert [os.waitpid(pid, 0)[1] for pid in ranks] == [0, 0]
"""


@pytest.mark.slow
def test_a_child_may_exit_or_save_and_its_parent_goes_on(tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    done = subprocess.run(command, capture_output=True, timeout=500)
    assert done.returncode == 0, done.stderr.decode()
