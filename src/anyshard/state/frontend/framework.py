"""A front end's entry point."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, Literal, TypeVar

from anyshard.engine.shards import LocalShard
from anyshard.format.values import Packed
from anyshard.layout import Shape
from anyshard.ranks.communicator import Communicator
from anyshard.state.frontend.fingerprint import Fingerprint
from anyshard.state.frontend.modules import ModuleView
from anyshard.state.frontend.objects import Generator
from anyshard.state.frontend.optimizers import (
    OptimizerView,
    SchedulerView,
)

Category = Literal["tensor", "module", "optimizer", "scheduler", "generator"]
T = TypeVar("T")


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Remember the answer for each class. Every save asks about every module and tensor."""
    return lru_cache(maxsize=4096)(function)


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

    def recognises(self, kind: type) -> bool:
        """Whether it knows a class by its methods, though it derives from none of its own."""
        return False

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

    def packs(self, kind: type) -> bool:
        """Whether `pack` knows this subclass of a built-in type, so that it is not the user's."""
        return False

    def unpack(self, packed: Packed) -> Any:
        """Undo `pack`."""
        raise ValueError(f"unknown kind {packed.kind}")

    def module(self, value: Any, name: str) -> ModuleView:
        """A view of the module that has this name in the state.

        Making it may have effects: a sharded module drops its gathered weights, and an offloaded
        optimizer allocates masters that it lacks.
        """
        raise NotImplementedError

    def fingerprint(self, module: Any, name: str, is_exported: bool) -> Fingerprint | None:
        """A module's fingerprint, or None if it has to be described at each save.

        It stands for the description only if the module's view `is_plain`, and it has the same
        effects as making that view. With `is_exported`, it also covers the view's `export`.
        """
        return None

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
