"""Plans to fill one member of a module from an entry."""

from anyshard.engine.read.plan import ReadRequest
from anyshard.errors import printable
from anyshard.format.dtypes import widens
from anyshard.state.frontend.modules import ModuleTensor
from anyshard.state.restore.plan import RestorePlan


def plan_member(
    plan: RestorePlan, member: ModuleTensor, present: list[str], master: str | None
) -> None:
    """`present` are the entries for it, which must be equal. `master` is that of its master."""
    saved = plan.saved
    name = present[0]
    rank = whose_copy(plan, name, member.is_parameter)
    if master is None and member.master is None and present == [name]:  # nearly all members
        plan.fill(name, member.local, rank)
        return
    stored = {saved.use(name): name for name in reversed(present)}
    if member.master is not None:
        plan.fill(master or name, member.master, None if master else rank)
    # The masters have what a narrower model lost; a master takes what a wider one would lose.
    dtype, source = member.local.dtype, name
    if master and dtype != saved.entry(name).dtype:
        # With a master of its own, a weight is that master rounded once, as after a step.
        if member.master is not None or widens(saved.entry(master).dtype, dtype):
            source, rank = master, None
    kept = member.master is not None and widens(saved.entry(name).dtype, member.master.dtype)
    plan.fill(source, member.local, rank, lossless=kept)
    if len(stored) > 1:
        if len({saved.entry(n).shape for n in present}) > 1:
            plan.problems.append(f"{printable(name)} is tied to a tensor of another shape")
        ranks = {old: whose_copy(plan, new, member.is_parameter) for old, new in stored.items()}
        plan.ties.append((member.local, [ReadRequest(n, [], r) for n, r in ranks.items()]))


def master_among(plan: RestorePlan, names: list[str]) -> str | None:
    """The entry with the master of the member that has these names."""
    return next(filter(None, map(plan.saved.master_of, names)), None)


def whose_copy(plan: RestorePlan, name: str, is_parameter: bool) -> int | None:
    ranks = plan.saved.entry(name).ranks
    if ranks is None:
        return None
    if is_parameter or plan.saved.is_mine(name):
        return plan.saved.whose_copy(name)
    plan.warn("buffers that differed between ranks take the lowest rank's copy", name)
    return ranks[0]
