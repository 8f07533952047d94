"""What the index makes of the names in a checkpoint."""

import pytest

from anyshard.engine.read.index import EntryIndex, NameTree
from anyshard.engine.read.source import Entry
from anyshard.format.names import GROUP, SCHEDULE

TENSOR, VALUE = Entry("float32", (2,)), Entry("value", ())
ENTRIES = {
    "model/embed": TENSOR,
    "model/head": TENSOR._replace(alias="model/embed"),
    "model/mean": TENSOR._replace(ranks=[1, 3]),
    "model/mean2": TENSOR._replace(alias="model/mean"),
    "master/model/embed": TENSOR,
    "master/plan": TENSOR,
    "all/0/@group/a": VALUE,
    "all/0/@extra/a": VALUE,
    "all/0/@engine": VALUE,
    "all/0/model/embed/exp_avg": TENSOR,
    "all/0/model/embed/factors/0": TENSOR,
    "all/0/model/unsaved/step": TENSOR,
    "all/01/model/embed/exp_avg": TENSOR,
    "scheduler/@schedule/a": VALUE,
}
INDEX = EntryIndex(ENTRIES)


def test_a_tie_stands_for_what_is_stored():
    assert [INDEX.tied_to(name) for name in ("model/head", "model/embed")] == ["model/embed", None]
    assert INDEX.stored_name("model/head") == INDEX.stored_name("model/embed") == "model/embed"
    assert (INDEX.ranks("model/mean2"), INDEX.lowest_rank("model/mean2")) == ([1, 3], 1)
    assert (INDEX.ranks("model/head"), INDEX.lowest_rank("model/head")) == (None, None)


def test_masters_and_their_weights():
    assert INDEX.master_of("model/embed") == INDEX.master_of("model/head") == "master/model/embed"
    assert INDEX.master_of("model/mean") is None
    masters = {name: weight for name in ENTRIES if (weight := INDEX.weight_of(name))}
    assert masters == {"master/model/embed": "model/embed"}


def test_records_and_their_owners():
    assert INDEX.records(GROUP) == {"all/0/@group/a": "all/0"}
    assert INDEX.records(SCHEDULE, "scheduler") == {"scheduler/@schedule/a": "scheduler"}
    assert INDEX.records(SCHEDULE, "all/0") == {}


@pytest.mark.parametrize(
    ("name", "optimizer", "field"),
    [
        ("all/0/model/embed/exp_avg", "all/0", ("model/embed", "exp_avg")),
        ("all/0/model/embed/factors/0", "all/0", ("model/embed", "factors/0")),
        ("all/0/model/unsaved/step", "all/0", ("model/unsaved", "step")),
        ("all/0/@group/a", "all/0", None),
        ("all/0/@extra/a", "all/0", None),
        ("all/0/@engine", "all/0", None),
        ("all/01/model/embed/exp_avg", None, None),
        ("model/embed", None, None),
    ],
)
def test_whose_optimizer_state(name, optimizer, field):
    assert INDEX.optimizer_of(name) == optimizer
    assert INDEX.state_field(name) == (field and (optimizer, *field))


def test_the_names_are_gone_through_once():
    class Counting(dict):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

    index = EntryIndex(entries := Counting(ENTRIES))
    for name in ENTRIES:
        index.optimizer_of(name), index.master_of(name), index.records(GROUP)
    assert entries.passes == 1


def test_names_as_a_tree():
    tree = NameTree(["a/x/1", "a/y", "a/x", "a/x/0", "ab"])
    assert tree.children("a") == ["a/x", "a/y"]
    assert list(tree.below("a")) == ["a/x", "a/x/1", "a/x/0", "a/y"]
    assert list(tree.below("ab")) == ["ab"]
    assert not tree.children("b")
