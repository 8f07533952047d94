"""Evaluators in processes of their own follow a job that keeps one checkpoint."""

import os
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest

import anyshard
from anyshard.storage import open_store

# After each checkpoint it prints the step. It reads slowly, so that the job overtakes it.
EVALUATOR = """
import sys, time, anyshard, numpy as np
from anyshard.storage import open_store
root, last, pause = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
print(flush=True)
for path in anyshard.follow(root, timeout=120):
    step, arrays = int(path.rpartition("-")[2]), anyshard.open(path)
    assert (arrays["a"] == step).all()
    time.sleep(pause * (step % 3))
    assert (arrays["b"] == step).all()
    anyshard.load(path, state := {"a": np.zeros(1000, int), "b": np.zeros(1000, int)})
    assert (state["a"] == step).all()
    open_store(path).touch("eval.json")
    print(step, flush=True)
    if step == last:
        break
"""

# Its first worker leaves the loop as any program does. The second outlives it.
HOLDER = """
import os, sys, anyshard
paths = anyshard.follow(sys.argv[1])
next(paths)
if (worker := os.fork()) == 0:
    if "://" in sys.argv[1]:  # the client's threads are not in this process to be stopped
        paths.close()
        os._exit(0)
    sys.exit()
os.waitpid(worker, 0)
if sys.argv[2] == "exit":
    sys.exit()
if os.fork():
    print(flush=True)
sys.stdin.read()
os._exit(0)
"""


@pytest.fixture(params=["disk", pytest.param("s3", marks=[pytest.mark.s3, pytest.mark.slow])])
def place(request, tmp_path):
    return request.getfixturevalue("server").url() if request.param == "s3" else f"{tmp_path}/run"


@contextmanager
def started(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def save(run, step):
    run.save(step, {"a": np.full(1000, step), "b": np.full(1000, step)}).result()


def holds_in(root):
    return [name for name in open_store(root).list() if name.startswith(".anyshard-hold")]


@pytest.mark.slow
def test_two_evaluators_follow_a_job_that_keeps_one_checkpoint(place):
    last = 30 if "://" in place else 200
    with (
        started(EVALUATOR, place, last, 0) as quick,
        started(EVALUATOR, place, last, 0.05) as slow,
        anyshard.Checkpointer(place, keep=1) as run,
    ):
        seen = {quick: [], slow: []}
        for step in range(1, last + 1):
            save(run, step)
            if step % 10 == 1:  # so that they take part, however busy this machine is
                for process, steps in seen.items():
                    while step not in steps:
                        steps.append(int(process.stdout.readline()))
        for process, steps in seen.items():
            steps += map(int, process.stdout.read().split())
            assert process.wait(60) == 0
            assert steps == sorted(set(steps)) and steps[-1] == last
        save(run, last + 1)
        assert run.steps() == [last + 1] and not holds_in(place)
    root = open_store(place)
    for step in {*seen[quick], *seen[slow]}:
        assert "eval.json" in root.list(f"checkpoint-{step}")


def test_a_killed_follower_holds_nothing_although_its_worker_lives(place):
    with anyshard.Checkpointer(place, keep=1) as run:
        save(run, 1)
        with started(HOLDER, place, "stay") as holder:
            save(run, 2)
            assert run.steps() == [1, 2]
            holder.kill()
            os.waitid(os.P_PID, holder.pid, os.WEXITED | os.WNOWAIT)  # it stays as a zombie
            save(run, 3)
            assert run.steps() == [3] and not holds_in(place)


def test_a_follower_that_exits_inside_its_loop_leaves_no_file(place):
    with anyshard.Checkpointer(place) as run:
        save(run, 1)
    subprocess.run([sys.executable, "-c", HOLDER, place, "exit"], check=True, timeout=120)
    assert not holds_in(place)


@pytest.mark.slow
def test_without_a_follower_pruning_costs_one_more_listing(server, proxy, monkeypatch):
    def requests_of_a_save():
        with anyshard.Checkpointer(server.url(), keep=1) as run:
            for step in (1, 2, 3):
                proxy.requests.clear()
                save(run, step)
        return len(proxy.requests) - proxy.count("anyshard-lock")  # a lease is renewed by time

    with_holds = requests_of_a_save()
    monkeypatch.setattr("anyshard.engine.commit.folder.is_held", lambda _: False)
    assert with_holds == requests_of_a_save() + 1
