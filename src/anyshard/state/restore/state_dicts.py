"""A module's entries as the state dict that its own loading code takes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import takewhile
from operator import methodcaller
from typing import Any, NamedTuple

from anyshard.engine.shards import LocalShard
from anyshard.format import values
from anyshard.format.dtypes import VALUE
from anyshard.format.names import CUSTOM_STATE, join, master_name, unescape
from anyshard.state import registry
from anyshard.state.frontend.modules import ModuleTensor
from anyshard.state.frontend.protocol import Metadata, SavedStateDict, SavedTensor
from anyshard.state.options import Only, selector
from anyshard.state.restore.members import plan_member, whose_copy
from anyshard.state.restore.plan import RestorePlan
from anyshard.state.restore.view import CheckpointView
from anyshard.state.rounding import reproduces
from anyshard.state.tree import StateTree


class Matching(NamedTuple):
    """The load's options that say what must match."""

    only: Only
    strict: bool
    cast: bool
    optional: Collection[str]  # names that the checkpoint may lack


def saved_with_masters(saved: CheckpointView) -> bool:
    return any(map(methodcaller("startswith", master_name("")), saved.old))


def saved_metadata(saved: CheckpointView, prefix: str) -> Callable[..., Metadata | None]:
    """Looks up a submodule's metadata by the paths that it may have, after `rename`."""
    if saved.source.modules is None:
        return lambda *paths: None
    texts = {}
    for name, text in saved.source.modules.items():
        # `rename` is written for the names of tensors, so it is shown one within the submodule.
        for probe in saved.renamed([name + ("@" if name.endswith("/") else ".@")]):
            texts[probe.removesuffix("@").removesuffix(".")] = text

    def metadata(*paths: str) -> Metadata:
        names = (join(prefix, path) for path in paths)
        if (name := next((name for name in names if name in texts), None)) is None:
            return {} if saved.source.manifest is None else {"version": 1}
        found = values.decode(texts[name].encode(), name, unpack=registry.unpack)
        return found if isinstance(found, dict) else {}

    return metadata


class CheckpointStateDict(SavedStateDict):
    """Reads through plans of its own, which it hands to `execute`."""

    def __init__(
        self,
        plan: RestorePlan,
        tree: StateTree,
        name: str,
        matching: Matching,
        *,
        execute: Callable[[RestorePlan], None],
        is_shared: bool,
    ) -> None:
        self._plan, self._tree, self._execute = plan, tree, execute
        self._select = selector(matching.only)
        self.strict, self.cast = matching.strict, matching.cast
        self.name, self.is_shared = name, is_shared
        saved = self._saved = plan.saved
        manifest = saved.source.manifest
        self.is_raw = manifest is not None and saved.source.modules is None
        self.may_be_transformed = manifest is None or manifest.transformed
        self.has_masters = saved_with_masters(saved)
        self._metadata = saved_metadata(saved, name)
        self._read: set[ModuleTensor] = set()
        self.entries = {
            unescape(entry.rpartition("/")[2]): entry
            for entry in saved.names.children(name)
            if entry in saved and (saved.is_mine(entry) or not saved.same_world)
        }
        found = {key: form for key, e in self.entries.items() if (form := self._form(e))}
        # An array among tensors, such as extra state, must come back as an array.
        arrays = {key for key, form in found.items() if form.origin == "numpy"}
        if len(arrays) < len(found):
            for key in arrays:
                if self.entries[key] not in tree.members:
                    del found[key]
        self.tensors = found

    def _form(self, name: str) -> SavedTensor | None:
        entry, saved = self._saved.entry(name), self._saved
        rank = (
            None if entry.ranks is None else saved.rank if saved.is_mine(name) else entry.ranks[0]
        )
        dtype, shape = saved.form(name, rank)
        member = self._tree.members.get(name)
        if member is None or member.local.layout.shape != shape:
            saved.require_stored(name)
        return None if dtype == VALUE else SavedTensor(dtype, shape, entry.origin)

    def _new_plan(self, cast: bool) -> RestorePlan:
        plan = RestorePlan(self._saved, cast, self._plan.classes)
        plan.warnings, plan.missing = self._plan.warnings, self._plan.missing
        plan.unexpected, plan.misshapen = self._plan.unexpected, self._plan.misshapen
        return plan

    def selects(self, member: ModuleTensor) -> bool:
        return self._select(join(self.name, member.path), member)

    def earlier_members(self) -> dict[str, ModuleTensor]:
        modules = takewhile(lambda item: item[0] != self.name, self._tree.modules.items())
        return {
            join(name, member.path): member
            for name, views in modules
            for view in views
            for member in view.members
            if view.needs_loader or join(name, member.path) in self._plan.touched
        }

    def metadata(self, *paths: str) -> Metadata | None:
        return self._metadata(*paths)

    def read_values(
        self, live: Mapping[str, object], all_live: Callable[[], Mapping[str, object]]
    ) -> dict[str, Any]:
        names = {key: entry for key, entry in self.entries.items() if key not in self.tensors}
        plan = self._new_plan(self.cast)
        thunks = {key: plan.rebuild(entry, live.get(key)) for key, entry in names.items()}
        if plan.problems:  # such as a dataclass, whose class only a live value can give
            plan, live = self._new_plan(self.cast), all_live()
            thunks = {key: plan.rebuild(entry, live.get(key)) for key, entry in names.items()}
        if thunks:
            self._execute(plan)
        found = {}
        for key, thunk in thunks.items():
            if self.is_raw and key.endswith(CUSTOM_STATE):
                prefix = key.removesuffix(CUSTOM_STATE)
                found.update({prefix + inner: value for inner, value in thunk().items()})
            else:
                found[key] = thunk()
        return found

    def read(self, targets: Sequence[tuple[str, LocalShard]]) -> None:
        plan = self._new_plan(cast=True)
        for key, local in targets:
            entry = self.entries[key]
            plan.fill(entry, local, whose_copy(plan, entry, is_parameter=False))
        self._execute(plan)

    def read_members(self, keys: Mapping[ModuleTensor, str]) -> None:
        plan = self._new_plan(self.cast)
        self.plan_members(plan, keys, tied={})
        self._read.update(keys)
        self._execute(plan)

    def plan_members(
        self,
        plan: RestorePlan,
        keys: Mapping[ModuleTensor, str],
        tied: Mapping[ModuleTensor, list[str]],
    ) -> None:
        for member, key in keys.items():
            present = [self.entries[own] for own in tied.get(member, [key])]
            plan_member(plan, member, present, self.master_of(member))

    def names_of(self, member: ModuleTensor) -> list[str]:
        return self._tree.names.get(member.identity) or [join(self.name, member.path)]

    def master_of(self, member: ModuleTensor) -> str | None:
        """A master goes by its member's name, whatever key the weight was saved under."""
        for master in map(master_name, self.names_of(member)):
            if master in self._saved and not self._saved.entry(master).ranks:
                return master
        return None

    def plan_master(self, member: ModuleTensor, copy_out: Callable[..., None]) -> None:
        """For a member that loading code has written: the saved master, or else its values."""
        if member.master is None:
            return
        if (master := self.master_of(member)) is not None:
            self._plan.fill(master, member.master, None)
        elif member not in self._read or not reproduces(member.master, member.local):
            self._plan.after_read.insert(0, partial(copy_out, member, member.master))
