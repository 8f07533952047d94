"""A committed checkpoint of instances, a long list and a compressed sparse tensor.

`python tests/compat/test_instance_specimen.py FOLDER` writes another.
"""

import enum
import io
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch

import anyshard


class Phase(enum.Enum):
    WARMUP = 0
    DECAY = 1


class Score(NamedTuple):
    step: int
    loss: torch.Tensor


@dataclass
class Progress:
    phase: Phase
    best: Score


class Settings(dict):
    pass


def build(n):
    settings = Settings(lr=n)
    settings.lr, settings.source = settings["lr"], f"file {n}"
    return {
        "progress": Progress(Phase(n), Score(n, torch.tensor(n / 2))),
        "settings": settings,
        "names": SimpleNamespace(n=n),
        "stream": io.BytesIO(b"ab" * n),
        "long": [torch.tensor(n), *[n] * 300],
        "sparse": (torch.eye(2) * n).to_sparse_csr(),
    }


def test_the_specimen_loads():
    anyshard.load(Path(__file__).parent / "instances", state := build(0))
    assert state["progress"] == Progress(Phase.DECAY, Score(1, torch.tensor(0.5)))
    assert (state["settings"], vars(state["settings"])) == (
        {"lr": 1},
        {"lr": 1, "source": "file 1"},
    )
    assert (state["names"].n, state["stream"].read(), state["long"]) == (1, b"ab", [1] * 301)
    assert torch.equal(state["sparse"].to_dense(), torch.eye(2))


if __name__ == "__main__":
    anyshard.save(sys.argv[1], build(1))
