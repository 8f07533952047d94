"""Lets loading code work on a checkpoint's tensors without their being in memory.

The code is given hollow tensors. Copying one into a member is only noted, and becomes a read into
the member's memory. Any other use of a hollow tensor, or of a member with a copy noted, first
reads its values.
"""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anyshard.errors import printable
from anyshard.format.dtypes import widens
from anyshard.frameworks.torch import members, private, tensors
from anyshard.frameworks.torch.protocol import memory
from anyshard.frameworks.torch.protocol.model import OpenModel
from anyshard.frameworks.torch.protocol.saving import FLATTENED
from anyshard.frameworks.torch.protocol.undo import UndoLog
from anyshard.layout import Layout
from anyshard.state.frontend.modules import ModuleTensor, OpaqueMember
from anyshard.state.frontend.protocol import SavedStateDict


@dataclass
class _Hollow:
    """A saved tensor that has not been read."""

    key: str
    signature: Hashable
    layout: Layout
    form: Tensor  # like its local tensor, on the meta device
    storage: weakref.ref[Any]


class LazyReads(TorchFunctionMode):
    """Watches every torch call of the loading code.

    Attributes:
        deferred: The members with a copy noted, and the key to copy from.
        sources: For each of those, the keys of all the copies noted. Ties make them several.
        written: The members that the code may have changed.
        kept: The identities of the members that no copy may change.
        readable: The hollow members that the checkpoint has as they were in memory.
    """

    def __init__(self, model: OpenModel, saved: SavedStateDict, undo: UndoLog) -> None:
        super().__init__()
        self._model, self._saved, self._undo = model, saved, undo
        self.deferred: dict[ModuleTensor, str] = {}
        self.sources: dict[ModuleTensor, list[str]] = {}
        self.written: dict[ModuleTensor, None] = {}
        self.kept: set[Hashable] = set()
        self.readable = {member for member in model.hollow if _is_stored_raw(member, saved)}
        self.problems: list[str] = []
        self.filled: set[ModuleTensor] = set()  # hollow parameters that now have values
        self._hollow: dict[int, _Hollow] = {}  # by the storage's identity; likewise:
        self._within: dict[int, list[ModuleTensor]] = defaultdict(list)
        self._members: dict[Hashable, ModuleTensor] = {}  # by signature, or else by identity
        self._temporary: UndoLog | None = None
        self._is_handling = False  # a torch call, whose operators need no second look
        self._storages = []  # so that their identities last
        for member, tensor in model.tensors.items():
            if self._members.setdefault(memory.signature(tensor) or id(tensor), member) is member:
                for part in member.parts if type(member) is OpaqueMember else [member]:
                    for dense in memory.dense_parts(model.tensors.get(part, part.tensor)):
                        self._storages.append(dense.untyped_storage())
                        self._within[id(self._storages[-1])].append(part)
        self._unloaded = {  # the names of other modules' members, which are read later
            at: name
            for name, member in saved.earlier_members().items()
            if isinstance(member.tensor, Tensor) and not tensors.is_opaque(type(member.tensor))
            for dense in memory.dense_parts(member.tensor)
            if (at := id(dense.untyped_storage())) not in self._within
        }

    def member_of(self, tensor: Tensor) -> ModuleTensor | None:
        """The member that a tensor is. Of tied ones, always the same."""
        return self._members.get(memory.signature(tensor) or id(tensor))

    def hollow(self, key: str, tensor: Tensor, layout: Layout) -> Tensor:
        """Make a new tensor stand for the saved one, of which it has the boxes in `layout`."""
        local = tensors.local_tensor(tensor)
        form, storage = torch.empty_like(local, device="meta"), local.untyped_storage()
        table, at = self._hollow, id(storage)
        reference = weakref.ref(storage, lambda _: table.pop(at, None))
        table[at] = _Hollow(key, memory.signature(tensor), layout, form, reference)
        return memory.release(tensor)

    def read(self, keys: Iterable[str] | None = None) -> None:
        """Read the hollow tensors with these keys, or else all that are still referred to."""
        wanted = None if keys is None else set(keys)
        self._read(
            [at for at, h in list(self._hollow.items()) if wanted is None or h.key in wanted]
        )

    def _read(self, storages: list[int]) -> None:
        targets = []
        for hollow in filter(None, (self._hollow.pop(at, None) for at in storages)):
            local = tensors.local_of(memory.allocate(hollow.storage(), hollow.form), hollow.key)
            targets.append((hollow.key, local._replace(layout=hollow.layout)))
        if targets:
            self._saved.read(targets)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A block in which the model's code runs."""
        with self, private.before_each_operator(self._before_operator):
            yield

    @contextmanager
    def _handling(self) -> Iterator[None]:
        before, self._is_handling = self._is_handling, True
        try:
            yield
        finally:
            self._is_handling = before

    def _before_operator(self, name: str, arguments: Any) -> None:
        """Catches what `__torch_function__` does not see: calls from TorchScript and from C++."""
        if not self._is_handling and name not in ("detach", "alias"):
            with self._handling(), private.unobserved():
                self.provide(*memory.tensors_in(arguments))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._handling():
            return self._call(func, args, kwargs)

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is Tensor.copy_ and len(args) > 1 and isinstance(args[1], Tensor):
            if (member := self.member_of(args[0])) and self._copy(member, args[0], args[1]):
                return args[0]
        if memory.needs_values(func):
            self.provide(*memory.tensors_in((args, kwargs)))
        return func(*args, **(kwargs or {}))

    def _copy(self, member: ModuleTensor, target: Tensor, source: Tensor) -> bool:
        """Returns False if the copy is left to torch."""
        if self._temporary is not None:
            return False
        if member.identity in self.kept or self.member_of(source) is member:
            return True
        if type(member) is OpaqueMember:
            if member.value is None:
                return False
            self._undo.keep_sparse(target)
            self.written[member] = None
            members.assign_sparse(target, source)
            return True
        hollow = self._hollow_of(source)
        if hollow is not None and hollow.layout.shape == member.local.layout.shape:
            earlier = self.sources.get(member, []) if member in self.deferred else []
            self.deferred[member], self.sources[member] = hollow.key, [hollow.key, *earlier]
            return True
        dtype = tensors.NAMES.get(source.dtype)
        if dtype and not self._saved.cast and not widens(dtype, member.local.dtype):
            self.problems.append(
                f"{printable(self._saved.name)}/{printable(member.path)} would lose precision "
                f"from {dtype} to {member.local.dtype} (cast=True allows it)"
            )
        self.provide(source)
        self.deferred.pop(member, None)
        if member in self._model.hollow:
            self._allocate(member)
        elif type(target) is not type(source) and tensors.local_tensor(target) is not target:
            if tensors.local_tensor(source) is source:  # a whole tensor, for a sharded one
                self.provide(target)
                memory.copy_into(member.local, source, Layout.whole(tuple(source.shape)))
                return True
        return False

    def _hollow_of(self, tensor: Tensor) -> _Hollow | None:
        for part in memory.dense_parts(tensor):
            hollow = self._hollow.get(id(part.untyped_storage()))
            if hollow is not None and hollow.signature == memory.signature(tensor):
                return hollow
        return None

    def provide(self, *needed: Tensor) -> None:
        """Give tensors their values, and prepare for their being changed."""
        storages = [id(p.untyped_storage()) for t in needed for p in memory.dense_parts(t)]
        self._read(storages)
        for name in filter(None, map(self._unloaded.get, storages)):
            self._unloaded.clear()
            self.problems.append(
                f"the loading code of {printable(self._saved.name)} uses {printable(name)}, which "
                "is not loaded yet at that point. Load the two with a call each; or, if it need "
                f"not see the saved values, put {printable(self._saved.name)} first in the state"
            )
        due = {}
        used = [member for at in storages for member in self._within.get(at, ())]
        for member in used:
            if member in self._model.hollow:
                self._provide_hollow(member)
                continue
            if member not in self.written:
                self._undo.keep(member)
                self.written[member] = None
            if member in self.deferred:
                due[member] = self.deferred.pop(member)
        if due:
            self._saved.read_members(due)
        for member in used:
            if self._temporary is not None and member not in self._model.hollow:
                self._temporary.keep(member)

    @contextmanager
    def reverting(self) -> Iterator[None]:
        """Undo what the block does to the members and to the modules' attributes."""
        self._temporary = log = UndoLog(self._model.modules.values())
        try:
            yield
        finally:
            self._temporary = None
            with self._handling(), private.unobserved():
                log.undo()

    def _allocate(self, member: ModuleTensor) -> Tensor:
        tensor = self._model.tensors[member]
        self.filled.add(member)
        self.written[member] = None
        return memory.allocate(tensor.untyped_storage(), torch.empty_like(tensor, device="meta"))

    def _provide_hollow(self, member: ModuleTensor) -> None:
        if member not in self.deferred:
            if member in self.filled:
                return
            if member not in self.readable:
                raise RuntimeError(f"{member.path}: {FLATTENED}")
        key = self.deferred.pop(member, member.path)
        self._saved.read([(key, tensors.local_of(self._allocate(member), key))])


def _is_stored_raw(member: ModuleTensor, saved: SavedStateDict) -> bool:
    found = saved.tensors.get(member.path) if saved.is_raw else None
    form = member.local.dtype, member.local.layout.shape
    return found is not None and (found.dtype, found.shape) == form
