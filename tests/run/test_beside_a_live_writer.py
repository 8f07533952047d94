"""Real processes read a root in every way, while another saves there as fast as it can."""

import shutil
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import pytest
import torch.distributed as dist
from typer.testing import CliRunner

import anyshard
from anyshard.cli.commands import app
from support import ranks

WRITER = """
import itertools, sys, time, anyshard, numpy as np
with anyshard.Checkpointer(sys.argv[1], keep=1) as run:
    for step in itertools.count(1):
        state = {f"w{i}": np.full(50_000, step) for i in range(8)}
        run.save(step, state | {"step": step}).result()
        if step == 1:
            print(flush=True)
        time.sleep(0.05)
"""


def outcome_of(read):
    """What `read` makes of its result, or else what it was told."""
    try:
        return read()
    except anyshard.CheckpointError as error:
        return told(str(error))


def told(text):
    words = ("damaged", "incomplete", "missing", "removed or replaced", "no checkpoint")
    return next((word for word in words if word in text), text)


def judged(state, report=None):
    if report is not None and (report.skipped or report.path is None):
        return "damaged" if report.skipped else "fresh"
    steps = {int(number) for value in state.values() for number in (np.min(value), np.max(value))}
    if dist.is_initialized():
        dist.all_gather_object(everyone := [None] * dist.get_world_size(), steps)
        steps = set().union(*everyone)
    return "whole" if len(steps) == 1 else "mixed"


def count_outcomes(root, kinds, tries):
    state = {f"w{i}": np.zeros(50_000, int) for i in range(8)} | {"step": 0}

    def restore():
        with anyshard.Checkpointer(root) as run:
            return judged(state, run.restore(state))

    def open_late():
        arrays = anyshard.open(root)
        time.sleep(0.05)
        return judged({"w0": arrays["w0"]})

    def command(*args):
        shutil.rmtree(f"{root}-out", ignore_errors=True)
        result = CliRunner().invoke(app, args)
        if result.exit_code == 0 and "missing" not in result.output:
            return "whole"
        return "whole" if "different: 9 of 9" in result.output else told(result.output)

    readers = {
        "load": lambda: judged(state, anyshard.load(root, state)),
        "restore": restore,
        "open": open_late,
        "open, all arrays": lambda: judged(dict(anyshard.open(root))),
        "inspect": lambda: command("inspect", root, "--stats"),
        "verify": lambda: command("verify", root),
        "diff": lambda: command("diff", root, root),
        "convert": lambda: command("convert", root, f"{root}-out"),
    }
    return Counter((kind, outcome_of(readers[kind])) for _ in range(tries) for kind in kinds)


ALONE = ["load", "restore", "open", "open, all arrays", "inspect", "verify", "diff", "convert"]


def beside_a_writer(root, tries):
    """How often each reader had each outcome."""
    with subprocess.Popen([sys.executable, "-c", WRITER, root], stdout=subprocess.PIPE) as writer:
        try:
            assert writer.stdout.readline()
            counts = count_outcomes(root, ALONE, tries)
            together = ranks.run(2, count_outcomes, root, ["load", "restore"], tries)
            assert together[0] == together[1] and writer.poll() is None
        finally:
            writer.kill()
    return counts + Counter({(f"{kind} on 2 ranks", o): n for (kind, o), n in together[0].items()})


@pytest.mark.slow
def test_no_reader_is_told_of_damage_or_gets_a_mixture(tmp_path):
    counts = beside_a_writer(str(tmp_path / "run"), tries=40)
    # A slow reader may be overtaken every time, and a mapping that has given an array stays put.
    assert {outcome for _, outcome in counts} <= {"whole", "removed or replaced"}, counts
    assert any(outcome == "whole" for _, outcome in counts)
