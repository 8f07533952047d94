"""The view of a module."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anyshard.engine.shards import LocalShard
from anyshard.errors import CheckpointError
from anyshard.layout import Layout, Shape
from anyshard.state.frontend.export import Export
from anyshard.state.frontend.objects import Stateful
from anyshard.state.frontend.pretrained import Pretrained
from anyshard.state.frontend.protocol import Metadata, ModuleCode


@dataclass(slots=True, eq=False)
class ModuleTensor:
    """A parameter or a buffer of a module, under one of its names: a *member* of the module."""

    path: str  # dotted, as in an unwrapped and unsharded model
    identity: Hashable  # equal for tied names; how optimizers refer to it
    tensor: Any  # the framework's object, as an optimizer would be given it
    local: LocalShard  # this rank's shard of its values
    is_parameter: bool
    trainable: bool = False
    declared: Layout | None = None  # what `declare` said; already part of `local.layout`
    volatile: bool = False  # a forward or backward pass may change or move it
    master: LocalShard | None = None  # a wider copy that an optimizer updates in its place
    owner: Any = None  # the module that holds it


class OpaqueMember(ModuleTensor):
    """A member whose values are not one dense tensor. Its `local` has only a shape and a dtype.

    Attributes:
        parts: The dense tensors that it is made of, such as a quantized weight's codes and scales.
        value: Gets and sets it as a whole, if its size may change, as a sparse tensor's does.
        refusal: Why it can be neither saved nor loaded. That matters only if it is selected.
        materialize: Gives a lazy module's tensor a shape and memory. Returns what undoes that.
    """

    parts: Sequence[ModuleTensor] = ()
    value: Stateful | None = None
    refusal: CheckpointError | None = None
    materialize: Callable[[Shape], Callable[[], None]] | None = None


class ModuleView(ABC):
    """A module's state on this rank. A load writes into the members' memory, in place."""

    members: list[ModuleTensor]
    objects: dict[str, Stateful]  # state besides tensors, by dotted path
    labels: set[str]  # the kinds of parallelism; only ever shown to people
    code: ModuleCode | None = None  # None if direct access does what its own methods would
    is_plain = False  # a save runs none of its code, and its fingerprint tells of any change
    needs_loader = False  # in this load, that code decides what it gets
    metadata: Mapping[str, Metadata] = {}  # by a submodule's path, unless that is version 1
    # Members that a checkpoint may lack if their module had an older version than this there.
    added_in: Mapping[str, int] = {}

    def export(self) -> Export:
        """Called for the one module whose weights go into the model files."""
        return Export()

    def export_saved(self, saved: Sequence[ModuleTensor]) -> Export:
        """The same, for the tensors that the module's own saving code has given."""
        return self.export()

    def pretrained(self) -> Pretrained | None:
        """The transformers model in it. Called when a Hugging Face folder is loaded."""
        return None

    @abstractmethod
    def loaded(self) -> None:
        """Collective under some parallelisms: update all that derives from the loaded members."""
