"""The protocol between `state/` and the front ends, of which there is one for each framework.

`state/` turns a user's state dict into named shards and back, and imports no framework. It asks
a value's `Framework` what the value is, and gets a *view* of it: a `ModuleView`, an
`OptimizerView` or a `SchedulerView`. A view hides wrappers and parallelism. It names tensors as
an unwrapped, unsharded model would, and says which boxes of them this rank holds.

Views are made afresh for each save and each load. Nothing here communicates with other ranks
unless its docstring says "Collective". `Any` stands for a framework's own object, or for whatever
the user keeps in one.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeVar

from anyshard.engine.shards import LocalShard, StagingEvents
from anyshard.format.values import Packed
from anyshard.layout import Layout, Shape
from anyshard.ranks.communicator import Communicator

Category = Literal["tensor", "module", "optimizer", "scheduler", "generator"]
T = TypeVar("T")


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Remember the answer for each class. Every save asks about every module and tensor."""
    return lru_cache(maxsize=4096)(function)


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


class Generator(NamedTuple):
    """Access to a random number generator, whose state is given and taken as a plain value."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]


class Stateful(NamedTuple):
    """A pair of functions that stands in for an object with these two methods."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]


@dataclass
class Export:
    """What a module's own library, such as transformers, needs to open the checkpoint's folder.

    Attributes:
        key: A member's name in the model files, given its path. None keeps it out of them.
        tied: The ties that the library restores itself, from a path to the path that is stored.
            Other ties are written under both names. None stores every tie once.
        files: Files to put beside the model files, such as `config.json`.
        requires: `files` are written only if the model files have all these keys.
        single_file: The name of the one model file, for a library that reads no index.
        format_tag: The `format` that the library expects in a safetensors header.
    """

    key: Callable[[str], str | None] = lambda path: path
    tied: Mapping[str, str] | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)
    requires: frozenset[str] = frozenset()
    single_file: str | None = None
    format_tag: str = "pt"


class ModuleView(ABC):
    """A module's state on this rank. A load writes into the members' memory, in place."""

    members: list[ModuleTensor]
    objects: dict[str, Stateful]  # state besides tensors, by dotted path
    labels: set[str]  # the kinds of parallelism; only ever shown to people

    def export(self) -> Export:
        """Called for the one module whose weights go into the model files."""
        return Export()

    @abstractmethod
    def loaded(self) -> None:
        """Collective under some parallelisms: update all that derives from the loaded members."""


class ParamGroup(NamedTuple):
    """One of an optimizer's parameter groups. A tensor in no module has its `id` as identity."""

    settings: dict[str, Any]  # such as the learning rate
    parameters: list[Hashable]  # identities, also of those whose state another rank keeps


class Allocation(NamedTuple):
    """Memory for one tensor of optimizer state. A load fills `local`, and installs `value`."""

    value: Any
    local: LocalShard


LoadedStates = Mapping[ModuleTensor, dict[str, Any]]  # each parameter's state, by field
LoadedSettings = Sequence[dict[str, Any] | None]  # for each group; None leaves it as it is


class OptimizerView(ABC):
    """An optimizer's state by parameter, however the optimizer itself arranges it.

    A parameter's state has *fields*, such as `step` and `exp_avg`. A save calls `state` for each
    parameter, and then `wait_for_save`. A load calls `allocate` for each saved tensor, and fills
    the memory only when everything has been checked. It then hands the result to `install`.
    """

    algorithm: str  # optimizers with the same one can take each other's state
    label: str = ""  # its kind of parallelism; only ever shown to people
    extra: Stateful | None = None  # state that belongs to no parameter
    engine: Stateful | None = None  # plain values, such as a loss scale, that other layouts lack

    def adopt(self, members: Mapping[Hashable, ModuleTensor]) -> None:  # noqa: B027
        """Set `master` on the members, given by identity, that this optimizer has masters of."""

    def keeps(self, member: ModuleTensor) -> bool:
        """Whether this rank saves and loads any of the parameter's state."""
        return True

    def shard(self, member: ModuleTensor) -> object:
        """A plain value that tells this rank's shard of the parameter from others. None if whole.

        It is saved with state that cannot be resharded, which then loads only into a rank that
        gives the same answer.
        """
        layout = member.local.layout
        if layout.is_whole:
            return None
        return [list(layout.local_shape), *([list(b.offset), list(b.shape)] for b in layout.boxes)]

    @abstractmethod
    def groups(self) -> list[ParamGroup]:
        """The groups as the user made them, with the model's parameters and not flat buffers."""

    @abstractmethod
    def state(self, member: ModuleTensor) -> Mapping[str, Any]:
        """A parameter's fields on this rank: a `LocalShard` for each tensor of known layout."""

    @abstractmethod
    def allocate(
        self, member: ModuleTensor, field: str, dtype: str, shape: Shape, own: bool
    ) -> Allocation | None:
        """Memory for a saved tensor, changing nothing yet. None if this layout cannot take it.

        `shape` is global, unless `own` says that this rank saved the tensor for this very shard.
        """

    @abstractmethod
    def install(self, states: LoadedStates, settings: LoadedSettings) -> None:
        """Replace these parameters' whole state, and update each group's settings."""

    def after_step(self, callback: Callable[[], None]) -> Callable[[], None] | None:
        """Call back after each step. Returns the function that stops it, or None if it cannot."""
        return None

    @abstractmethod
    def wait_for_save(self, events: StagingEvents) -> None:
        """A save still needs the state: make whatever would change it wait for the events."""


class SchedulerView(NamedTuple):
    """A learning rate scheduler, with what it takes to match its lists to groups by name."""

    scheduler: Stateful
    groups: list[ParamGroup]  # its optimizer's
    per_group: frozenset[str]  # keys of the lists, at any depth, that have an item for each group


class Framework(ABC):
    """A front end: everything that anyshard asks of a framework. `registry` finds the right one.

    `module`, `optimizer`, `scheduler` and `generator` are called only with values that `category`
    has put in that category, so a framework that has none need not implement them.
    """

    name: str  # as it is imported, and as checkpoints record it
    libraries: frozenset[str] = frozenset()  # packages built on it whose classes it also knows

    @abstractmethod
    def category(self, kind: type) -> Category | None:
        """What instances of a class are, or None if they get no special treatment."""

    @abstractmethod
    def local(self, tensor: Any, name: str) -> LocalShard:
        """This rank's shard of a tensor: its own memory, to read or write. `name` is for errors."""

    @abstractmethod
    def empty(self, dtype: str, shape: Shape, origin: str, like: Any = None) -> Any:
        """A new tensor: placed and sharded as `like` is if that is given, else as `origin` says."""

    @abstractmethod
    def generator(self, value: Any) -> Generator:
        """Access to one of the framework's random number generators."""

    @abstractmethod
    def generators(self) -> dict[str, Generator]:
        """The global generators that `RNG()` stands for, by the name that each is saved under."""

    def origin(self, tensor: Any) -> str:
        """Where `empty` should rebuild a tensor. Starts with `name`, and is alike on all ranks."""
        return self.name

    def is_dense(self, tensor: Any) -> bool:
        """Whether `local` applies. Other tensors go through `pack`."""
        return True

    def version(self, tensor: Any) -> Hashable:
        """A value that changes when the tensor does, as far as that can be known."""
        return None

    def written(self, tensor: Any) -> None:  # noqa: B027
        """Tell the framework that a load has changed the tensor's memory behind its back."""

    def check_object(self, value: Any, name: str) -> None:  # noqa: B027
        """Raise if an object has `state_dict`, but that would not restore it."""

    def pack(self, value: Any) -> Packed | None:
        """An object such as a dtype as plain values and dense tensors. None if it is unknown."""
        return None

    def unpack(self, packed: Packed) -> Any:
        """Undo `pack`."""
        raise ValueError(f"unknown kind {packed.kind}")

    def module(self, value: Any, name: str) -> ModuleView:
        """A view of the module that has this name in the state.

        Making it may have effects: a sharded module drops its gathered weights, and an offloaded
        optimizer allocates masters that it lacks.
        """
        raise NotImplementedError

    def optimizer(self, value: Any) -> OptimizerView:
        """A view of an optimizer. Call it after `module`, for all modules in the state.

        A module may be an engine that has taken the optimizer over, which the optimizer itself
        does not know.
        """
        raise NotImplementedError

    def scheduler(self, value: Any) -> SchedulerView:
        """A view of a scheduler. Like `optimizer`, it must follow the modules' views."""
        raise NotImplementedError

    def offload(self, optimizer: Any, to: str | os.PathLike[str], master_weights: bool) -> None:
        """The framework's half of `anyshard.offload`."""
        raise NotImplementedError

    def reload(self, optimizer: Any) -> None:
        """The framework's half of `anyshard.reload`."""
        raise NotImplementedError

    def communicator(self, group: Any) -> Communicator | None:
        """A way to reach the group's ranks, or None if the framework runs in one process."""
        return None

    def all_gather(self, value: Any, group: Any) -> tuple[int, list[Any]]:
        """Collective over the user's group: this rank's index in it, and every member's value."""
        return 0, [value]
