"""Records keep the stored form of the first release, and accept whatever that accepted."""

import pytest

from anyshard import CorruptCheckpointError
from anyshard.format import values
from anyshard.format.names import GROUP, SCHEDULE, join
from anyshard.format.records import (
    GroupRecord,
    ScheduleRecord,
    empty_group_name,
    record_kind,
    record_name,
)
from anyshard.format.schema import digest


def test_a_group_is_stored_with_sorted_names_and_their_order():
    record = GroupRecord.of(["m/b", "m/c", "m/a"], {"lr": 0.5}, algorithm="Adam", position=0)
    assert values.encode(record.to_value(), "") == (
        b'{"dict":[["algorithm","Adam"],["params",["m/a","m/b","m/c"]],'
        b'["settings",{"dict":[["lr",0.5]]}],["position",0],["order",[1,2,0]]]}'
    )


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (GroupRecord, {"params": [], "settings": {}}),
        (GroupRecord, {"params": [], "settings": {}, "position": 0, "order": []}),
        (GroupRecord, {"algorithm": None, "params": ["m/a"], "settings": {"betas": (0.9, 0.99)}}),
        (GroupRecord, {"algorithm": 3, "params": [], "settings": {}, "position": "first"}),
        (ScheduleRecord, {"groups": [["m/a"], []], "state": {"last_epoch": 3}}),
    ],
)
def test_a_stored_record_comes_back_key_for_key(kind, value):
    for stored in (value, value | {"from a later release": 1}):
        assert list(kind.from_value(stored, "name", "path").to_value().items()) == [*value.items()]


@pytest.mark.parametrize("kind", [GroupRecord, ScheduleRecord])
@pytest.mark.parametrize(
    "value",
    [
        None,
        [],
        {"params": [], "groups": []},
        {"params": (), "settings": {}, "groups": (), "state": {}},
        {"params": [], "settings": [], "groups": [], "state": []},
    ],
)
def test_anything_else_is_damage(kind, value):
    with pytest.raises(CorruptCheckpointError, match="o/@group/0 in run is not a record"):
        kind.from_value(value, "o/@group/0", "run")


def test_a_name_depends_on_the_set_of_parameters():
    assert record_name("o", GROUP, ["m/b", "m/a"]) == "o/@group/" + digest(b"m/a\0m/b")
    assert record_name("s", SCHEDULE, label="0") == "s/@schedule/0"
    assert empty_group_name("o", 3) == "o/@group/empty-0003"


def test_records_are_told_by_their_place_and_not_by_a_substring():
    assert record_kind("all/0/@group/1f") == ("all/0", GROUP)
    assert record_kind("s/@schedule/1f") == ("s", SCHEDULE)
    for name in ("o", "o/@group", "o/@group/1f/lr", "o/@groups/1f", join("o", GROUP) + "/1f"):
        assert record_kind(name) is None
