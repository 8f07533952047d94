"""How a parallelism divides an optimizer's state: what each module of this package reports."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from anyshard.frameworks.paddle import private
from anyshard.layout import Layout, Shape


class Slot(NamedTuple):
    """Where this rank's optimizer keeps the state of one of the model's parameters.

    Attributes:
        stepped: The tensor that the optimizer updates: the parameter, a slice of it, or a buffer
            that it is fused into. Its name is the key of the state, and its shape the state's.
        layout: Which of the parameter's elements lie in `stepped`, from `at` on. None if `stepped`
            is the parameter.
        at: Where they begin in a flat buffer that holds other parameters too. None if it does not.
    """

    stepped: Any
    layout: Layout | None = None
    at: int | None = None

    def region(self, tensor: Any) -> Any:
        """This parameter's part of a tensor that is shaped like `stepped`, as a view."""
        if self.at is None or self.layout is None:
            return tensor
        return private.run_of(tensor, self.at, self.at + self.layout.local_shape[0])


class Sharding(NamedTuple):
    """An optimizer's parameters as the user gave them, and which of their state this rank keeps.

    Attributes:
        label: The kind of sharding, for people.
        groups: The model's parameters in each group, those of other ranks included.
        slots: For each parameter that this rank keeps any state of, by the parameter's `id`.
        unsupported: The feature to refuse the optimizer by. Its masters are still described.
    """

    label: str
    groups: list[list[Any]]
    slots: Mapping[int, Slot]
    unsupported: str | None = None

    def stepped(self) -> list[Any]:
        """Each tensor that this rank updates, once."""
        return list({id(slot.stepped): slot.stepped for slot in self.slots.values()}.values())


def whole_slots(parameters: list[Any]) -> dict[int, Slot]:
    """The slots of parameters that the optimizer updates themselves."""
    return {id(parameter): Slot(parameter) for parameter in parameters}


def flat_layout(parameter: Any, start: int, length: int) -> Layout:
    """A range of the flattened parameter. What lies past its end is padding."""
    return _flat(tuple(parameter.shape), int(start), int(length))  # Paddle has NumPy's integers


@lru_cache(maxsize=4096)
def _flat(shape: Shape, start: int, length: int) -> Layout:
    return Layout.flat(shape, start, length)


def stand_in(parameter: Any, values: Any, name: str) -> Any:
    """A slice of the parameter, under the name that the optimizer knows it by."""
    alias = values.detach()
    alias.name, alias.stop_gradient = name, parameter.stop_gradient
    return alias
