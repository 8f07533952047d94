"""Our names and records for the optimizer and the scheduler of one of Paddle's trainers."""

from collections.abc import Collection, Mapping
from typing import Any

from anyshard.format import adam
from anyshard.format.names import GROUP, SCHEDULE
from anyshard.format.records import GroupRecord, ScheduleRecord, record_name
from anyshard.interop.files import number, required
from anyshard.interop.formats.paddlenlp.files import FIELDS
from anyshard.interop.source import ForeignSource

_ALGORITHMS = {adam.FIRST_MOMENT: "Adam", "velocity": "Momentum"}


def field_name(key: str) -> str:
    """Our name for a key such as "moment1_0". Paddle counts up if it makes a name twice."""
    stem, _, count = key.rpartition("_")
    return FIELDS.get(f"{stem}_0", stem) if stem and count.isdecimal() else key


def add_group(
    source: ForeignSource, owner: str, states: Mapping[str, Collection[str]], settings: Any
) -> None:
    """One group for all. `states` has the saved keys of each parameter's state, by its name."""
    fields = (field_name(key) for keys in states.values() for key in keys)
    algorithm = next(filter(None, map(_ALGORITHMS.get, fields)), None)
    record = GroupRecord(algorithm=algorithm, params=sorted(states), settings=settings)
    source.add_value(record_name(owner, GROUP, label="0"), record.to_value())


def add_schedule(source: ForeignSource, owner: str, state: Any) -> None:
    record = ScheduleRecord(groups=[[]], state=state)
    source.add_value(record_name(owner, SCHEDULE, label="0"), record.to_value())


def settings(arguments: dict[str, Any], schedule: object) -> dict[str, Any]:
    """The optimizer's, as far as the training arguments and the scheduler's state give them."""
    found: dict[str, Any] = {}
    if "adam_beta1" in arguments:
        keys = ("adam_beta1", "adam_beta2", "adam_epsilon")
        beta1, beta2, eps = (number(float, required(arguments, key)) for key in keys)
        found |= {"betas": (beta1, beta2), "eps": eps}
    if schedule is not None:
        rate = number(float, required(schedule, "last_lr"))
        found |= {"lr": rate, "base_lr": rate, "schedule": schedule}
    return found
