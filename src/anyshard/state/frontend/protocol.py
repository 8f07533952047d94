"""How a module's own saving and loading code takes part in a save or a load.

A module without such code is read and written directly, and none of this applies to it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from anyshard.engine.shards import LocalShard
from anyshard.layout import Shape

if TYPE_CHECKING:
    from anyshard.state.frontend.modules import ModuleTensor

Metadata = dict[str, Any]  # of one submodule, such as its version


class StateDict(NamedTuple):
    """What a module's saving code gave, as far as `only` selects it."""

    tensors: list[ModuleTensor]  # the members that it left as they are, then its own tensors
    values: dict[str, object]  # all else, by key
    metadata: dict[str, Metadata]  # by the submodule's path
    transformed: bool  # a member's key has another tensor than the member


class SavedTensor(NamedTuple):
    """A tensor in a checkpoint."""

    dtype: str
    shape: Shape
    origin: str


class SavedStateDict(ABC):
    """What a checkpoint has of one module. The methods that read may be called at any time.

    Attributes:
        name: The module's name in the state.
        entries: The entry name of each key.
        tensors: Those of the keys that are tensors.
        is_raw: The writer stored the members as they were in memory, and ran no saving code.
        may_be_transformed: Saving code may have changed a tensor and kept its key.
        has_masters: The checkpoint has master weights.
        strict: The load's option. Likewise `cast`.
        is_shared: Other stages or ranks may take the keys that this module does not.
    """

    name: str
    entries: Mapping[str, str]
    tensors: Mapping[str, SavedTensor]
    is_raw: bool
    may_be_transformed: bool
    has_masters: bool
    strict: bool
    cast: bool
    is_shared: bool

    @abstractmethod
    def selects(self, member: ModuleTensor) -> bool:
        """False if `only` lets the checkpoint lack the member."""

    @abstractmethod
    def earlier_members(self) -> dict[str, ModuleTensor]:
        """By name, those that this load will fill in the modules before this one in the state."""

    @abstractmethod
    def metadata(self, *paths: str) -> Metadata | None:
        """That of a submodule, under the first path that has any. None if none is recorded."""

    @abstractmethod
    def read_values(
        self, live: Mapping[str, object], all_live: Callable[[], Mapping[str, object]]
    ) -> dict[str, Any]:
        """All that is not in `tensors`.

        `live` has values whose classes and sharding to follow. `all_live` is called for more of
        them only if those do not suffice.
        """

    @abstractmethod
    def read(self, targets: Sequence[tuple[str, LocalShard]]) -> None:
        """Read the tensors with these keys."""

    @abstractmethod
    def read_members(self, keys: Mapping[ModuleTensor, str]) -> None:
        """Fill members now, each from the tensor with its key."""


@dataclass
class LoadOutcome:
    """What a module's loading code made of a checkpoint.

    Attributes:
        deferred: The members that it would fill with a saved tensor as it is, and that tensor's
            key. They have not been written to.
        tied: For a deferred member, all the keys that would fill it, which must be equal.
        written: The members that it has written to, or may have.
        copy_out: Copies a written member into other memory, such as its master.
        finish: To call once the deferred members have been read.
        missing: Keys that it wanted. Likewise `unexpected`, which it did not take.
        tolerated: Keys that it did not load, but that are no reason to refuse the load.
    """

    deferred: dict[ModuleTensor, str] = field(default_factory=dict)
    tied: Mapping[ModuleTensor, list[str]] = field(default_factory=dict)
    written: Collection[ModuleTensor] = ()
    copy_out: Callable[[ModuleTensor, LocalShard], None] = lambda member, into: None
    finish: Callable[[], None] = lambda: None
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    tolerated: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


class Loader(ABC):
    """One run of a module's loading code."""

    @abstractmethod
    def run(self) -> LoadOutcome:
        """Run the code. Where it only copies a saved tensor into a member, nothing is read yet."""

    @property
    @abstractmethod
    def can_undo(self) -> bool:
        """False once the code has changed more memory than is worth keeping a copy of."""

    @abstractmethod
    def undo(self) -> None:
        """Put the module's tensors and attributes back, as far as `can_undo` says."""


class ModuleCode(ABC):
    """The overrides and hooks with which a module, or any within it, saves and loads itself.

    Attributes:
        saves: There is saving code.
        only_post_hooks: All the code comes after a load, so it cannot change what is loaded.
    """

    saves: bool
    only_post_hooks: bool

    @abstractmethod
    def state_dict(self, select: Callable[[ModuleTensor], bool]) -> StateDict:
        """Run the saving code. Raises if what it gives could never be loaded."""

    @abstractmethod
    def loader(self, saved: SavedStateDict) -> Loader:
        """Runs nothing yet."""

    @abstractmethod
    def run_post_hooks(self) -> None:
        """In place of a `loader`, if `only_post_hooks`: the members have been loaded directly."""
