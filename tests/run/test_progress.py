"""A load shows progress only if it is long, on a terminal, and on rank 0."""

import io
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import anyshard
from anyshard.engine.read.plan import LoadPlan
from anyshard.run import progress


class Stderr(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal, self.is_full = is_terminal, threading.Event()

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        if "4.0/4.0 MB" in text:
            self.is_full.set()
        return super().write(text)


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Gives what a load has printed. One that `lasts` is held up until its bar is full."""
    anyshard.save(tmp_path / "[red]model", {"x": np.ones(500_000)})
    for name, value in {"TERM": "xterm", "COLUMNS": "120", "FORCE_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)

    def load(is_terminal, lasts=False):
        stderr, run = Stderr(is_terminal), LoadPlan.run

        def slowly(plan, *args):
            run(plan, *args)
            assert not lasts or plan.nbytes < 4e6 or stderr.is_full.wait(60)

        monkeypatch.setattr(LoadPlan, "run", slowly)
        monkeypatch.setattr(sys, "stderr", stderr)
        anyshard.load(tmp_path / "[red]model", state := {"x": np.zeros(500_000)})
        assert state["x"].all()
        return stderr.getvalue()

    return load


def test_a_long_load_shows_its_bytes_and_then_erases_them(load, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    shown = load(is_terminal=True, lasts=True)
    for thread in threading.enumerate():
        if thread.name == "anyshard-progress":
            thread.join(60)
    assert "loading [red]model" in shown and sys.stderr.getvalue().endswith("\x1b[2K")


def test_a_short_load_shows_nothing(load, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 600)
    assert load(is_terminal=True) == ""


def test_a_pipe_and_the_other_ranks_get_no_bar(load, monkeypatch):
    monkeypatch.setattr(progress, "_LoadBar", lambda *_: pytest.fail("a bar was made"))
    assert load(is_terminal=False) == ""
    monkeypatch.setattr(sys, "stderr", Stderr(is_terminal=True))
    with progress.showing_progress(SimpleNamespace(rank=1, size=2), "run", None):
        pass
