"""Dataclasses, enums, named tuples, namespaces and subclasses of the built-in types."""

import argparse
import collections
import dataclasses
import enum
import functools
import importlib
import io
import sys
from dataclasses import dataclass, field, make_dataclass
from types import SimpleNamespace
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pytest
import torch
from torch import nn

import anyshard
from support.oracle import assert_same
from support.shell import cli, report


class Phase(enum.Enum):
    WARMUP = enum.auto()
    DECAY = enum.auto()


class Split(str, enum.Enum):  # noqa: UP042
    TRAIN = "train/a"
    TEST = "test"


class Mode(enum.IntFlag):
    READ = 1
    WRITE = 2


class Score(NamedTuple):
    step: int = 0
    loss: object = 0.0


@dataclass(frozen=True, slots=True)
class Schedule:
    phase: Phase = Phase.WARMUP
    peak: float = 0.0


@dataclass
class Progress:
    step: int = 0
    schedule: Schedule = Schedule()
    best: Score | None = None
    history: list[Score] = field(default_factory=list)
    tokens: int = field(default=0, init=False)

    def __post_init__(self):
        self.step *= 2
        self.derived = self.step + 1

    @functools.cached_property
    def doubled(self):
        return 2 * self.step


T = TypeVar("T")


@dataclass
class Box(Generic[T]):
    item: T


@dataclass
class Clamped:
    rate: float

    @property
    def rate(self):
        return self._rate

    @rate.setter
    def rate(self, value):
        self._rate = max(value, 0)


class Mirror(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Easy(dict):
    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        self[name] = value


class Meters(float):
    pass


class Tagged(list):
    def __init__(self, tag, items=()):
        super().__init__(items)
        self.tag = tag


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def loaded(tmp_path, saved, live, **options):
    anyshard.save(tmp_path, {"x": saved})
    state = {"x": live}
    anyshard.load(tmp_path, state, **options)
    return state["x"]


PAIRS = {
    "enum": (Phase.DECAY, Phase.WARMUP),
    "str enum": (Split.TEST, Split.TRAIN),
    "flags": ([Mode.READ | Mode.WRITE, Mode(0), Mode(9)], [Mode.READ]),
    "keys": ({Split.TRAIN: 1, Schedule(peak=1): {Phase.DECAY}}, {Split.TEST: Schedule()}),
    "frozen": (Schedule(Phase.DECAY, 3), Schedule()),
    "named": (Score(3, (Phase.DECAY, 1)), Score(0, Phase.WARMUP)),
    "namespace": (SimpleNamespace(a=SimpleNamespace(b=[1])), None),
    "arguments": (argparse.Namespace(phase=Phase.DECAY), argparse.Namespace(phase=Phase.WARMUP)),
    "float": (Meters(2.5), Meters(0)),
    "version": (torch.__version__, type(torch.__version__)("0")),
    "list": (Tagged("a", [1, Phase.DECAY]), Tagged("b", [Phase.WARMUP])),
    "generic": (Box[int](3), Box[int](0)),
    "property": (Clamped(3), Clamped(0)),
    "size key": ({torch.Size([2]): 1}, {}),
}


@pytest.mark.parametrize("within_object", [False, True])
@pytest.mark.parametrize("case", PAIRS)
def test_a_value_comes_back_with_its_type(case, within_object, tmp_path, caplog):
    saved, live = PAIRS[case]
    if within_object:
        got = loaded(tmp_path, Holder({"v": saved}), Holder({"v": live})).state["v"]
    else:
        got = loaded(tmp_path, saved, live)
    assert_same(got, saved)
    assert repr(got) == repr(saved)
    assert getattr(got, "tag", None) == getattr(saved, "tag", None)


def test_a_mutable_dataclass_is_loaded_in_place_and_no_constructor_runs(tmp_path, caplog):
    saved = Progress(3, Schedule(Phase.DECAY, 0.1), Score(2, 0.5), [Score(1, 0.7), Score(2, 0.5)])
    saved.tokens, live = 99, Progress()
    history, stale = live.history, live.doubled
    assert loaded(tmp_path, saved, live) is live
    assert_same(dataclasses.astuple(live), dataclasses.astuple(saved))
    assert (live.step, live.derived, live.doubled, stale) == (6, 7, 12, 0)
    assert live.history is history
    assert not caplog.messages


def test_instances_hold_tensors_modules_and_optimizers(tmp_path):
    job = make_dataclass("Job", ["model", "optimizer", "step", "score", "more"], frozen=True)

    def build(seed):
        torch.manual_seed(seed)
        model = nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.randn(2)).sum().backward()
        optimizer.step()
        more = SimpleNamespace(mean=np.full(2, seed), tagged=Tagged(torch.randn(1), [seed]))
        return job(model, optimizer, seed, Score(seed, torch.randn(2)), more)

    saved, live = build(1), build(2)
    got = loaded(tmp_path, saved, live)
    assert (got.step, live.step, got.score.step) == (1, 2, 1)
    assert got.model is live.model and got.score.loss is live.score.loss and got.more is live.more
    assert_same(got.optimizer.state_dict(), saved.optimizer.state_dict())
    assert_same(
        [got.model.weight, got.score, vars(got.more)],
        [saved.model.weight, saved.score, vars(saved.more)],
    )
    assert_same(got.more.tagged.tag, saved.more.tagged.tag)
    assert_same(anyshard.open(tmp_path)["x/score/loss"], saved.score.loss)


def test_a_long_dict_with_a_tensor_has_keys_of_any_type(tmp_path):
    def build(n):
        keys = [*range(300), Phase.DECAY, Split.TEST, Schedule(), torch.Size([1])]
        return dict.fromkeys(keys, n) | {"t": np.full(1, n)}

    assert_same(loaded(tmp_path, build(1), build(0)), build(1))


def test_a_result_of_torch_is_a_named_tuple(tmp_path):
    saved = torch.randn(5).topk(2)
    assert_same(loaded(tmp_path, saved, torch.zeros(5).topk(2)), saved)


def test_dicts_whose_items_are_attributes_stay_so(tmp_path):
    easy = Easy()
    easy.items_seen = [1]
    mirror, easy = loaded(tmp_path, Holder([Mirror(a=[1]), easy]), Holder([Mirror(), Easy()])).state
    assert (mirror, easy) == ({"a": [1]}, {"items_seen": [1]})
    assert vars(mirror) is mirror and easy.items_seen is easy["items_seen"]


def test_a_stream_keeps_its_bytes_and_its_position(tmp_path):
    saved, live = io.BytesIO(b"abcdef"), io.BytesIO(b"a longer text")
    saved.seek(2)
    assert loaded(tmp_path, saved, live) is live
    assert (live.read(), live.getvalue()) == (b"cdef", b"abcdef")
    assert loaded(tmp_path, {"in": [saved]}, None)["in"][0].read() == b"cdef"


def test_an_object_whose_state_starts_empty_shows_classes_by_annotations(tmp_path, caplog):
    class Annotated(Holder):
        best: Schedule | None
        history: "list[Score | Split]"

    saved = {"best": Schedule(Phase.DECAY, 1), "history": [Score(1, torch.ones(2)), Split.TEST]}
    assert_same(loaded(tmp_path, Holder(saved), Annotated()).state, saved)
    assert not caplog.messages


def test_a_checkpoint_cannot_choose_a_class_that_the_state_does_not_show(tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "Schedule", Schedule, raising=False)
    with pytest.raises(anyshard.StateMismatchError, match="shows no such class"):
        loaded(tmp_path, Holder(Schedule()), Holder())
    (live := Holder()).example = Schedule(peak=9)
    anyshard.load(tmp_path, {"x": live})
    assert live.state == Schedule()


def test_pythons_version_comes_back(tmp_path):
    got = loaded(tmp_path, sys.version_info, sys.version_info)
    assert (got, got.minor) == (sys.version_info, sys.version_info.minor)


def test_an_instance_stays_shared_and_stays_in_its_list(tmp_path):
    def build(n):
        one = Box(np.str_(n))
        return {"a": one, "b": {"again": one}, "list": [Box(n)], "tuple": (Box(n),)}

    live = build(0)
    before = [live["a"], live["a"], live["list"][0], live["tuple"][0]]
    assert loaded(tmp_path, build(1), live) == build(1)
    after = [live["a"], live["b"]["again"], live["list"][0], live["tuple"][0]]
    assert list(map(id, after)) == list(map(id, before))
    assert loaded(tmp_path, [Box(1), Box(2)], [Box(0)] * 2) == [Box(1), Box(2)]


def test_a_defaultdict_keeps_the_live_function(tmp_path):
    def build(**items):
        return Holder(Box(collections.defaultdict(lambda: [0], items)))

    got = loaded(tmp_path, build(a=[1]), build()).state.item
    assert (got["a"], got["new"]) == ([1], [0])


def test_a_dict_in_the_place_of_a_dataclass_gets_a_warning(tmp_path, caplog):
    assert loaded(tmp_path, {"item": 1}, Box(0)) == {"item": 1}
    assert "a saved dict takes the place of the live Box: x" in caplog.text


def test_an_annotation_gives_the_class_for_an_empty_field(tmp_path):
    item = make_dataclass("Item", ["n"])
    outer = make_dataclass("Outer", [("items", dict[str, list[item]] | None)])
    saved = outer({"a": [item(1)]})
    assert loaded(tmp_path, saved, outer(None)) == saved


def test_without_its_class_a_subclass_is_its_base(tmp_path, caplog):
    assert_same(loaded(tmp_path, torch.__version__, ""), str(torch.__version__))
    assert not caplog.messages
    mirror, score = loaded(tmp_path, [Mirror(a=1), Score(1, 2)], None)
    assert (type(mirror), mirror, score, score.loss) == (dict, {"a": 1}, (1, 2), 2)
    assert "so a dict stands in: x/0" in caplog.text
    assert "so a named tuple stands in: x/1" in caplog.text


@pytest.mark.parametrize("saved", [Phase.DECAY, Schedule(), Tagged("a")])
def test_without_its_class_anything_else_is_refused_untouched(saved, tmp_path):
    anyshard.save(tmp_path, {"t": torch.ones(1), "x": {"y": [saved]}})
    state = {"t": torch.zeros(1), "x": None}
    words = f"x/y/0 was saved as a .*{type(saved).__name__}, and the state shows no such class"
    with pytest.raises(anyshard.StateMismatchError, match=words):
        anyshard.load(tmp_path, state, strict=False)
    assert state == {"t": 0, "x": None}


def test_a_checkpoint_causes_no_import(tmp_path, monkeypatch):
    (tmp_path / "absent_settings.py").write_text("import enum\nKind = enum.Enum('Kind', 'A B')\n")
    monkeypatch.syspath_prepend(tmp_path)
    anyshard.save(tmp_path / "c", {"x": importlib.import_module("absent_settings").Kind.B})
    del sys.modules["absent_settings"]
    with pytest.raises(anyshard.StateMismatchError, match="shows no such class"):
        anyshard.load(tmp_path / "c", {"x": None})
    moved = enum.Enum("Kind", "B C")
    anyshard.load(tmp_path / "c", state := {"x": moved.C})
    assert state["x"] is moved.B
    assert "absent_settings" not in sys.modules
    with pytest.raises(anyshard.StateMismatchError, match="saved as B, which Kind no longer has"):
        anyshard.load(tmp_path / "c", {"x": enum.Enum("Kind", "C").C})


def test_the_saved_class_wins_if_the_state_shows_it_and_else_the_live_one(tmp_path, caplog):
    cosine, linear = make_dataclass("Cosine", ["n"]), make_dataclass("Linear", ["n"])
    assert loaded(tmp_path, [cosine(1), linear(2)], [linear(0), cosine(0)]) == [
        cosine(1),
        linear(2),
    ]
    assert not caplog.messages
    assert loaded(tmp_path, cosine(1), linear(0)) == linear(1)
    assert "what was saved as a Cosine is now a Linear: x" in caplog.text


@pytest.mark.parametrize("kept", [1, np.ones(1)])
def test_fields_that_came_or_went_are_missing_or_unexpected(kept, tmp_path):
    old, new = make_dataclass("C", ["kept", "gone"]), make_dataclass("C", ["kept", "added"])
    anyshard.save(tmp_path, {"x": {"c": old(kept, 2)}})
    state = {"x": {"c": new(kept * 0, 3)}}
    with pytest.raises(anyshard.StateMismatchError, match=r"lacks x/c/added.*lacks x/c/gone"):
        anyshard.load(tmp_path, state)
    left = anyshard.load(tmp_path, state, strict=False)
    assert (left.missing, left.unexpected) == (["x/c/added"], ["x/c/gone"])
    assert_same(vars(state["x"]["c"]), {"kept": kept, "added": 3})


def test_a_key_that_a_load_removes_is_named(tmp_path, caplog):
    live = {"steps": 20, "inner": SimpleNamespace(a=0, new=True), "flag": True}
    loaded(tmp_path, {"steps": 10, "inner": SimpleNamespace(a=1)}, live)
    assert live == {"steps": 10, "inner": SimpleNamespace(a=1)}
    assert "and so removes: x/flag, x/inner/new" in caplog.text


def test_settings_and_schedulers_hold_instances(tmp_path):
    def build(phase):
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD([{"params": model.parameters(), "phase": phase}])
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        scheduler.schedule = Schedule(phase)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    anyshard.load(anyshard.save(tmp_path, build(Phase.DECAY)), state := build(Phase.WARMUP))
    assert state["optimizer"].param_groups[0]["phase"] is Phase.DECAY
    assert state["scheduler"].schedule == Schedule(Phase.DECAY)


def closed():
    (stream := io.BytesIO()).close()
    return stream


@pytest.mark.parametrize("tensor", [None, np.ones(1)])
@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (Progress(history=[Score(), Score(1, print)]), "x/0/history/1/loss holds a builtins"),
        (SimpleNamespace(a={3: (Phase,)}), "x/0/a/@3/0 is the class Phase"),
        (Box(nn.ReLU), "x/0/item is the class ReLU"),
        (collections.deque([argparse.Namespace(f=closed())]), "x/0/0/f is a closed BytesIO"),
        ({"by": {torch.ones(1): 1}}, "x/0/by has a tensor as a key"),
    ],
)
def test_an_error_names_the_nested_field(bad, words, tensor, tmp_path):
    with pytest.raises(anyshard.CheckpointError, match=words):
        anyshard.save(tmp_path, {"x": [bad, tensor]})


def test_an_instance_that_contains_itself_is_named(tmp_path):
    node = SimpleNamespace(children=[])
    node.children += [SimpleNamespace(parent=node), SimpleNamespace(parent=node)]
    with pytest.raises(anyshard.CheckpointError, match=r"contains itself.*children/0/parent/"):
        anyshard.save(tmp_path, {"x": node})


def test_the_tools_need_no_class(tmp_path):
    for name, phase in (("a", Phase.WARMUP), ("b", Phase.DECAY)):
        state = {"s": Schedule(phase, 1), "n": Score(1, torch.ones(1)), "io": io.BytesIO(b"a")}
        anyshard.save(tmp_path / name, state | {"keys": {Split.TEST: torch.__version__}})
    shown = "Schedule(phase=Phase.DECAY, peak=1)"
    assert shown in str(report("diff", tmp_path / "a", tmp_path / "b", status=1))
    assert "Schedule(" in cli("inspect", tmp_path / "b").stdout
    cli("convert", tmp_path / "b", tmp_path / "b.pt", "--to", "torch")
    assert_same(
        torch.load(tmp_path / "b.pt"),
        {
            "s": {"phase": 2, "peak": 1},
            "n": (1, torch.ones(1)),
            "io": b"a",
            "keys": {"test": str(torch.__version__)},
        },
    )
