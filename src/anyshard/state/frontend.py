"""What a framework's front end provides."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from anyshard.engine.shards import LocalShard, StagingEvents
from anyshard.format.values import Packed
from anyshard.layout import Layout, Shape
from anyshard.ranks.communicator import Communicator

Category = Literal["tensor", "module", "optimizer", "scheduler", "generator"]


@dataclass(slots=True, eq=False)
class ModuleTensor:
    """A parameter or a buffer of a module, under one of its names."""

    path: str  # dotted, as in an unwrapped and unsharded model
    identity: Hashable  # equal for tied names; how optimizers refer to it
    tensor: Any
    local: LocalShard
    is_parameter: bool
    trainable: bool
    declared: Layout | None = None  # what `declare` said; already part of `local.layout`
    volatile: bool = False  # a forward or backward pass may change or move it
    master: LocalShard | None = None  # a wider copy that an optimizer updates in its place
    owner: Any = None  # the module that holds it


class Generator(NamedTuple):
    get: Callable[[], Any]  # a plain value
    set: Callable[[Any], object]
    seed: Callable[[int], object]


class Stateful(NamedTuple):
    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]


@dataclass
class Export:
    """How a module appears to the library that it comes from."""

    key: Callable[[str], str | None] = lambda path: path  # None: keep it out of the model files
    tied: Mapping[str, str] | None = None  # ties that the reader makes itself; None: any tie
    files: Mapping[str, bytes] = field(default_factory=dict)
    requires: frozenset[str] = frozenset()  # `files` are written only if all these keys are
    single_file: str | None = None
    format_tag: str = "pt"  # the `format` that it expects in a safetensors header


class ModuleView(ABC):
    members: list[ModuleTensor]
    objects: dict[str, Stateful]  # state besides tensors, by dotted path
    labels: set[str]  # the kinds of parallelism, for people

    def export(self) -> Export:
        return Export()

    @abstractmethod
    def loaded(self) -> None:
        """The members' memory has been written to."""


class ParamGroup(NamedTuple):
    settings: dict[str, Any]
    parameters: list[Hashable]  # identities, also of those whose state another rank keeps


class Allocation(NamedTuple):
    """Room for one tensor of optimizer state. `value` is what `install` gets back."""

    value: Any
    local: LocalShard | None  # None: this rank keeps no part of it


class OptimizerView(ABC):
    algorithm: str  # optimizers with the same one can take each other's state
    label: str = ""
    extra: Stateful | None = None  # state that belongs to no parameter
    engine: Stateful | None = None  # plain values, such as a loss scale, that other layouts lack

    def adopt(self, members: Mapping[Hashable, ModuleTensor]) -> None:  # noqa: B027
        """Set `master` on the members, given by identity, that this optimizer has masters of."""

    def keeps(self, member: ModuleTensor) -> bool:
        """Whether this rank has anything to do with the parameter's state."""
        return True

    def shard(self, member: ModuleTensor) -> Any:
        """A plain value that tells this rank's part of the parameter from others. None: all of it.

        State of unknown layout returns only to a rank that gives the same answer.
        """
        layout = member.local.layout
        if layout.is_whole:
            return None
        return [list(layout.local_shape), *([list(b.offset), list(b.shape)] for b in layout.boxes)]

    @abstractmethod
    def groups(self) -> list[ParamGroup]: ...

    @abstractmethod
    def state(self, member: ModuleTensor) -> Mapping[str, Any]:
        """A parameter's state on this rank: a `LocalShard` for each tensor of known layout."""

    @abstractmethod
    def allocate(
        self, member: ModuleTensor, field: str, dtype: str, shape: Shape, own: bool
    ) -> Allocation | None:
        """Room for a saved tensor, changing nothing yet. None if this layout cannot take it.

        `shape` is global, unless `own` says that this rank saved the tensor for this very shard.
        """

    @abstractmethod
    def install(
        self,
        states: Mapping[ModuleTensor, dict[str, Any]],
        settings: Sequence[dict[str, Any] | None],
    ) -> None:
        """Replace these parameters' whole state, and update each group's settings."""

    def after_step(self, callback: Callable[[], None]) -> Callable[[], None] | None:
        """Call back after each step, if that can be done. Returns the function that stops it."""
        return None

    @abstractmethod
    def wait_for_save(self, events: StagingEvents) -> None:
        """A save still needs the state: make whatever would change it wait at the events."""


class SchedulerView(NamedTuple):
    scheduler: Stateful
    groups: list[ParamGroup]
    per_group: frozenset[str]  # keys of the lists, at any depth, that have an item for each group


class Framework(ABC):
    name: str

    @abstractmethod
    def category(self, kind: type) -> Category | None:
        """What instances of a class are to us, if anything."""

    @abstractmethod
    def local(self, tensor: Any, name: str) -> LocalShard:
        """A tensor's own memory, to read or to write. `name` is for errors."""

    @abstractmethod
    def empty(self, dtype: str, shape: Shape, origin: str, like: Any = None) -> Any:
        """A new tensor: where `like` is and sharded like it if given, else as `origin` says."""

    @abstractmethod
    def generator(self, value: Any) -> Generator: ...

    @abstractmethod
    def generators(self) -> dict[str, Generator]:
        """The global ones."""

    def origin(self, tensor: Any) -> str:
        """Starts with the framework's name, and is the same on all ranks."""
        return self.name

    def is_dense(self, tensor: Any) -> bool:
        """Whether `local` applies. Other tensors go through `pack`."""
        return True

    def version(self, tensor: Any) -> Hashable:
        """Changes when the tensor does, as far as that can be known."""
        return None

    def written(self, tensor: Any) -> None:  # noqa: B027
        """The tensor's memory was changed behind the framework's back."""

    def check_object(self, value: Any, name: str) -> None:  # noqa: B027
        """Raise if an object has `state_dict`, but that would not restore it."""

    def pack(self, value: Any) -> Packed | None:
        """One of the framework's objects as plain values and dense tensors."""
        return None

    def unpack(self, packed: Packed) -> Any:
        raise ValueError(f"unknown kind {packed.kind}")

    def module(self, value: Any, name: str) -> ModuleView:
        raise NotImplementedError

    def optimizer(self, value: Any) -> OptimizerView:
        raise NotImplementedError

    def scheduler(self, value: Any) -> SchedulerView:
        raise NotImplementedError

    def offload(self, optimizer: Any, to: str | os.PathLike[str], master_weights: bool) -> None:
        raise NotImplementedError

    def reload(self, optimizer: Any) -> None:
        raise NotImplementedError

    def identity(self, tensor: Any) -> Hashable:
        return id(tensor)

    def communicator(self, group: Any) -> Communicator | None:
        """None if the framework's distributed package is not in use."""
        return None

    def all_gather(self, value: Any, group: Any) -> tuple[int, list[Any]]:
        """This rank's place in the user's group, and every member's value."""
        return 0, [value]
