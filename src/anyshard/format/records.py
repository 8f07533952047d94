"""Records: the values that describe an optimizer's parameter group or a scheduler.

A record is stored as a plain dict, under `<owner>/@group/<id>` or `<owner>/@schedule/<id>`.
"""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import msgspec

from anyshard.errors import CorruptCheckpointError, printable
from anyshard.format.names import GROUP, SCHEDULE
from anyshard.format.schema import digest

Settings = dict[str, Any]  # a group's hyperparameters, as its optimizer names them
# Where an optimizer's saved state came from:
#   attributes   the optimizer's own attributes, with no regard to its `state_dict`
#   state dict   its `state_dict`, which had the usual keys and showed the live state as it was
#   custom       a `state_dict` that may have changed the state, or arranged it in another way
#   imported     a state dict in another tool's file
SavedFrom = Literal["attributes", "state dict", "custom", "imported"]

METADATA = "@metadata"  # what the values of optimizer state do not tell, such as strides
# Ends the stored algorithm of "custom" state, so that an older reader refuses it.
_CUSTOM = " (custom state dict)"
# The algorithm of an imported state dict that is not arranged as torch's are.
UNUSUAL = "an optimizer with its own load_state_dict"
_TYPICAL = {"Adam": {"amsgrad", "betas", "maximize"}, "SGD": {"nesterov", "dampening", "maximize"}}


def algorithm_of(settings: Iterable[str]) -> str:
    """The algorithm of PyTorch's that has these settings. Empty if they do not tell."""
    return next((name for name, keys in _TYPICAL.items() if keys.issubset(settings)), "")


class Record(msgspec.Struct, frozen=True):
    """How either kind of record becomes its stored dict, and comes back from it."""

    # A load depends only on these fields, so the others are taken as they come.
    _REQUIRED: ClassVar[dict[str, type]]
    _LEFT_OUT: ClassVar[dict[str, object]] = {}  # fields that are not stored if they equal this

    @classmethod
    def from_value(cls, value: object, name: str, path: str) -> Self:
        """Check the decoded value of the entry `name` in the checkpoint at `path`."""
        stored = value if isinstance(value, dict) else {}
        if not all(isinstance(stored.get(key), kind) for key, kind in cls._REQUIRED.items()):
            raise CorruptCheckpointError(f"{printable(name)} in {printable(path)} is not a record")
        return cls(**{key: stored[key] for key in stored.keys() & cls.__struct_fields__})

    def to_value(self) -> dict[str, Any]:
        """The dict that is stored."""
        fields = msgspec.structs.asdict(self).items()
        return {k: v for k, v in fields if k not in self._LEFT_OUT or v != self._LEFT_OUT[k]}


class GroupRecord(Record, frozen=True, kw_only=True):
    """One parameter group of an optimizer.

    Attributes:
        algorithm: Optimizers with the same one can take each other's state. If it is unknown, it is
            empty, which is left out of the stored value, or None, which is stored.
        params: The entry names of the group's parameters, sorted.
        settings: The learning rate and the other hyperparameters.
        position: The group's place in its optimizer. This and `order` serve only for exporting to
            formats that go by position, and are None if unknown.
        order: The group's parameters in their original order, as indices into `params`.
        kernel: How the step was computed, such as `fused`. It too serves only for exporting.
        saved_from: Where the state came from. "attributes" is left out of the stored value.
    """

    _REQUIRED: ClassVar = {"params": list, "settings": dict}
    _LEFT_OUT: ClassVar = {
        "algorithm": "",
        "position": None,
        "order": None,
        "kernel": None,
        "saved_from": "attributes",
    }

    algorithm: str | None = ""
    params: list[str]
    settings: Settings
    position: int | None = None
    order: list[int] | None = None
    kernel: Settings | None = None
    saved_from: SavedFrom = "attributes"

    @classmethod
    def from_value(cls, value: object, name: str, path: str) -> Self:
        record = super().from_value(value, name, path)
        if record.saved_from == "custom":
            algorithm = str(record.algorithm).removesuffix(_CUSTOM)
            return msgspec.structs.replace(record, algorithm=algorithm)
        return record

    def to_value(self) -> dict[str, Any]:
        value = super().to_value()
        if self.saved_from == "custom":
            value["algorithm"] = f"{self.algorithm}{_CUSTOM}"
        return value

    @staticmethod
    def of(
        parameters: Sequence[str],
        settings: Settings,
        *,
        algorithm: str,
        position: int,
        saved_from: SavedFrom = "attributes",
    ) -> "GroupRecord":
        """The record of a group whose `parameters` are given in the optimizer's own order."""
        params = sorted(parameters)
        place = {name: i for i, name in enumerate(params)}
        order = [place[name] for name in parameters]
        return GroupRecord(
            algorithm=algorithm,
            params=params,
            settings=settings,
            position=position,
            order=order,
            saved_from=saved_from,
        )


class ScheduleRecord(Record, frozen=True, kw_only=True):
    """One scheduler.

    Attributes:
        groups: For each group of its optimizer, the parameters' sorted names. A tied parameter is
            there under all its names.
        state: The scheduler's `state_dict()`.
        number: How many schedulers of the same parameters come before it in a list of them.
        pace: How many steps Accelerate had it take for each of the optimizer's. None if Accelerate
            had not prepared it, or if that is unknown.
        arguments: With `pace`, the integers that were bound to its functions, such as lengths.
    """

    _REQUIRED: ClassVar = {"groups": list, "state": dict}
    _LEFT_OUT: ClassVar = {"number": 0, "pace": None, "arguments": []}

    groups: list[list[str]]
    state: dict[str, Any]
    number: int = 0
    pace: int | None = None
    arguments: list[int] = []

    @property
    def params(self) -> list[str]:
        return [name for group in self.groups for name in group]

    def name(self, owner: str) -> str:
        first = record_name(owner, SCHEDULE, self.params)
        return f"{first}-{self.number:04d}" if self.number else first


class RecordKind(NamedTuple):
    """What a record's name says: the optimizer or scheduler, and `GROUP` or `SCHEDULE`."""

    owner: str
    kind: str


def record_name(owner: str, kind: str, parameters: Iterable[str] = (), *, label: str = "") -> str:
    """The name of what `owner` stores about a set of parameters.

    Ranks that describe the same parameters arrive at the same name, and others do not. A `label`
    takes the place of the parameters' hash.
    """
    label = label or digest("\0".join(sorted(parameters)).encode())
    return f"{owner}/{kind}/{label}"


def empty_group_name(owner: str, number: int) -> str:
    """Groups without parameters are numbered from 0."""
    return record_name(owner, GROUP, label=f"empty-{number:04d}")


def record_kind(name: str) -> RecordKind | None:
    """None if this is not the name of a record."""
    owner, _, kind = name.rpartition("/")[0].rpartition("/")
    return RecordKind(owner, kind) if kind in (GROUP, SCHEDULE) else None
