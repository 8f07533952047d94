"""A live model whose library knows how its published files become its tensors."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import NamedTuple

from anyshard.layout import Assembly, Shape


class Conversion(NamedTuple):
    """What a library's own loader would make of a folder's tensors.

    Attributes:
        tensors: By their paths in the module, the tensors as made of the folder's.
        ignored: The folder's keys that the loader passes over in silence.
        other_heads: The folder's keys that belong to another class of the same architecture.
        optional: The paths that a folder need not have.
    """

    tensors: dict[str, Assembly]
    ignored: list[str]
    other_heads: list[str]
    optional: list[str]


class Pretrained(ABC):
    """The transformers model in a module, or the part of it that a pipeline stage has."""

    prefix: str  # of its tensors' paths in the module; empty if it is the module

    @abstractmethod
    def convert(
        self, saved: Mapping[str, Shape], live: Mapping[str, Shape], own: Collection[str]
    ) -> Conversion:
        """Convert a folder's tensors, given by their shapes. It reads and changes nothing.

        `live` has the module's tensors on all ranks, and `own` the paths of this stage. The result
        leaves out the other stages' tensors.

        Raises:
            StateMismatchError: A conversion fails, or computes values.
        """
