"""Matches saved entries to the members of live modules."""

from contextlib import ExitStack

from anyshard.format.names import CUSTOM_STATE, join, without_custom_state
from anyshard.state.frontend.modules import OpaqueMember
from anyshard.state.options import Only, selector
from anyshard.state.restore.members import master_among, plan_member
from anyshard.state.restore.objects import plan_object
from anyshard.state.restore.plan import RestorePlan
from anyshard.state.restore.state_dicts import saved_metadata, saved_with_masters
from anyshard.state.restore.view import CheckpointView
from anyshard.state.tree import StateTree


def materialize_lazy(tree: StateTree, saved: CheckpointView, on_failure: ExitStack) -> bool:
    """Give lazy modules' tensors their saved shapes. If there were any, `tree` is out of date."""
    found = False
    for names in tree.names.values():
        member = tree.members[names[0]]
        if type(member) is OpaqueMember and member.materialize is not None:
            if name := next((name for name in names if name in saved), None):
                _, shape = saved.form(name, saved.nearest_copy(name))
                saved.require_stored(name)
                on_failure.callback(member.materialize(shape))
                found = True
    return found


def plan_members(plan: RestorePlan, tree: StateTree, only: Only) -> None:
    """Plan to fill the tensors of all modules, each once however many names it has."""
    select, saved = selector(only), plan.saved
    has_masters = saved_with_masters(saved)
    views = [(name, view) for name, stages in tree.modules.items() for view in stages]
    coded = [(name, view) for name, view in views if view.needs_loader]
    elsewhere = {join(name, m.path): m for name, view in coded for m in view.members}
    for name, member in elsewhere.items():  # `run_loaders` plans for these
        if type(member) is OpaqueMember and member.refusal is not None:
            if select(name, member) or name in saved:
                raise member.refusal
    for names in tree.names.values():
        if elsewhere and not (names := [name for name in names if name not in elsewhere]):
            continue
        member = tree.members[names[0]]
        if type(member) is OpaqueMember:
            _plan_opaque(plan, member, names, any(select(name, member) for name in names))
        elif present := [name for name in names if name in saved]:
            master = master_among(plan, present) if has_masters else None
            plan_member(plan, member, present, master)
            plan.touched.update(names)
        else:
            wanted = (name for name in names if select(name, member))
            plan.missing += [name for name in wanted if not _added_since(plan, tree, name)]


def plan_module(plan: RestorePlan, tree: StateTree, name: str) -> None:
    """Plan what a module needs besides its members."""
    for view in tree.modules[name]:
        plan.after_read.append(view.loaded)
        if view.needs_loader:
            continue
        for path, stateful in view.objects.items():
            plan_object(plan, join(name, path), stateful)
        if view.code is not None:
            plan.load_objects.append(view.code.run_post_hooks)
    if plan.saved.source.modules is None and not any(view.code for view in tree.modules[name]):
        _report_released_state(plan, name)


def _plan_opaque(plan: RestorePlan, member: OpaqueMember, names: list[str], wanted: bool) -> None:
    present = [name for name in names if name in plan.saved]
    if member.refusal is not None:
        if wanted or present:
            raise member.refusal
    elif member.value is not None:
        if present:
            for name in present[1:]:
                plan.saved.pass_over(name)
            plan_object(plan, present[0], member.value)
        elif wanted:
            plan.missing += names
    for part in member.parts:
        own = [name + part.path.removeprefix(member.path) for name in names]
        if present := [name for name in own if name in plan.saved]:
            plan_member(plan, part, present, master_among(plan, present))
            plan.touched.update(own)
        elif wanted:
            plan.missing += own


def _added_since(plan: RestorePlan, tree: StateTree, name: str) -> bool:
    """Whether a member is newer than the version of its module that the checkpoint has."""
    prefix, path = name.rpartition("/")[0], tree.members[name].path
    for view in tree.modules[prefix]:
        if path in view.added_in:
            saved = saved_metadata(plan.saved, prefix)(path.rpartition(".")[0])
            if saved is None:
                return plan.saved.source.manifest is None
            return bool(saved.get("version", 0) < view.added_in[path])
    return False


def _report_released_state(plan: RestorePlan, name: str) -> None:
    """No code here takes what saving code once added, so report that under its own keys."""
    for entry in plan.saved.names.children(name):
        if entry.endswith(CUSTOM_STATE):
            plan.saved.pass_over(entry)
            plan.unexpected += map(without_custom_state, plan.saved.names.children(entry))
