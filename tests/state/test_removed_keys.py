"""A load reports, and warns of, each key that it removes from a plain value."""

import dataclasses
import enum
from argparse import Namespace
from collections import OrderedDict, UserDict, defaultdict
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import anyshard
from support import ranks


class Settings(dict):
    pass


Kind = enum.Enum("Kind", "cosine linear")


@dataclasses.dataclass
class Config:
    options: object
    kind: Kind = Kind.linear


def load_over(folder, saved, live):
    anyshard.save(folder, {"cfg": saved})
    state = {"cfg": live}
    return anyshard.load(folder, state), state["cfg"]


@pytest.mark.parametrize(
    "make", [dict, OrderedDict, partial(defaultdict, int), Settings, Namespace, SimpleNamespace]
)
@pytest.mark.parametrize(
    ("wrap", "path"),
    [
        (lambda x: x, "cfg"),
        (lambda x: {"train": x}, "cfg/train"),
        (lambda x: Namespace(train=x), "cfg/train"),
        (lambda x: [0, (x,)], "cfg/1/0"),
        (Config, "cfg/options"),
    ],
)
def test_a_new_key_is_reported(tmp_path, caplog, make, wrap, path):
    report, result = load_over(tmp_path, wrap(make(steps=10)), wrap(make(steps=20, new=True)))
    assert result == wrap(make(steps=10))
    assert (report.removed, report.missing) == ([f"{path}/new"], [])
    assert f"and so removes: {path}/new. To keep" in caplog.text


@pytest.mark.parametrize(
    ("saved", "live", "removed"),
    [
        ({"a": 1}, UserDict(a=2, new=3), ["cfg/new"]),
        ({"a": 1}, Namespace(a=2, new=3), ["cfg/new"]),
        ({1: 0.1}, {1: 0.1, 2: 0.2}, ["cfg/@2"]),
        ({"sub": {}, "best": np.ones(2)}, {"sub": {"new": 1}, "best": None}, ["cfg/sub/new"]),
        ({"a": 1, "old": 2}, {"a": 3}, []),
        ([{"loss": 1}], [{"loss": 2}, {"loss": 3}], []),
        (Config({}, Kind.cosine), Config({}), []),
    ],
)
def test_only_keys_that_go_are_reported(tmp_path, caplog, saved, live, removed):
    assert load_over(tmp_path, saved, live)[0].removed == removed
    assert ("removes" in caplog.text) == bool(removed)


def test_an_object_answers_for_its_own_keys(tmp_path, caplog):
    class Tracker:
        def __init__(self, **seen):
            self.seen = seen

        def state_dict(self):
            return {"seen": self.seen}

        def load_state_dict(self, state):
            self.seen = state["seen"]

    report, tracker = load_over(tmp_path, Tracker(a=1), Tracker(b=2))
    assert (tracker.seen, report.removed, caplog.text) == ({"a": 1}, [], "")


def restore_with_own_key(root):
    import torch.distributed as dist

    with anyshard.Checkpointer(root) as checkpoints:
        checkpoints.save(1, {"cfg": {"steps": 1}})
        return checkpoints.restore({"cfg": {"steps": 2, f"of{dist.get_rank()}": 0}}).removed


def test_all_ranks_get_the_same_report(tmp_path):
    assert ranks.run(2, restore_with_own_key, tmp_path) == [["cfg/of0", "cfg/of1"]] * 2
