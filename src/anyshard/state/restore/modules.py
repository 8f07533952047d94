"""Matches saved entries to the members of live modules."""

from anyshard.engine.read.plan import ReadRequest
from anyshard.errors import printable
from anyshard.format.dtypes import widens
from anyshard.format.names import join
from anyshard.state.options import Only, selector
from anyshard.state.restore.objects import plan_object
from anyshard.state.restore.plan import RestorePlan
from anyshard.state.tree import StateTree


def plan_members(plan: RestorePlan, tree: StateTree, only: Only) -> None:
    """Plan to fill the tensors of all modules, each once however many names it has."""
    select, saved = selector(only), plan.saved
    for names in tree.names.values():
        if present := [name for name in names if name in saved]:
            _plan_member(plan, tree, names, present)
        else:
            plan.missing += [name for name in names if select(name, tree.members[names[0]])]


def plan_module(plan: RestorePlan, tree: StateTree, name: str) -> None:
    """Plan what a module needs besides its members."""
    for view in tree.modules[name]:
        plan.after_read.append(view.loaded)
        for path, stateful in view.objects.items():
            plan_object(plan, join(name, path), stateful)


def _plan_member(plan: RestorePlan, tree: StateTree, names: list[str], present: list[str]) -> None:
    """One tensor of a module, with all its `names` and those that the checkpoint has too."""
    saved, member = plan.saved, tree.members[names[0]]
    stored = {saved.use(name): name for name in reversed(present)}
    name = present[0]
    rank = _whose_copy(plan, name, member.is_parameter)
    master = next(filter(None, map(saved.master_of, present)), None)
    if member.master is not None:
        plan.fill(master or name, member.master, None if master else rank)
    # The masters have what a narrower model lost; a master takes what a wider one would lose.
    dtype, source = member.local.dtype, name
    if master and dtype != saved.entry(name).dtype and widens(saved.entry(master).dtype, dtype):
        source, rank = master, None
    kept = member.master is not None and widens(saved.entry(name).dtype, member.master.dtype)
    plan.fill(source, member.local, rank, lossless=kept)
    plan.touched.update(names)
    if len(stored) > 1:
        if len({saved.entry(n).shape for n in present}) > 1:
            plan.problems.append(f"{printable(name)} is tied to a tensor of another shape")
        ranks = {old: _whose_copy(plan, new, member.is_parameter) for old, new in stored.items()}
        plan.ties.append((member.local, [ReadRequest(n, [], r) for n, r in ranks.items()]))


def _whose_copy(plan: RestorePlan, name: str, is_parameter: bool) -> int | None:
    ranks = plan.saved.entry(name).ranks
    if ranks is None or is_parameter or plan.saved.is_mine(name):
        return plan.saved.whose_copy(name)
    plan.warn("buffers that differed between ranks take the lowest rank's copy", name)
    return ranks[0]
