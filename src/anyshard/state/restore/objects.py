"""Plans the load of an object that has `state_dict` and `load_state_dict`."""

from collections.abc import Callable

from anyshard.errors import printable
from anyshard.state.frontend.objects import Stateful
from anyshard.state.restore.plan import RestorePlan
from anyshard.state.tree import StateTree

_DIVIDE = "load_rank_state_dicts"


def reshardable_objects(tree: StateTree) -> list[str]:
    """The names of the objects that can take every saved rank's state, and divide it anew."""
    return [name for name, target in tree.objects if hasattr(target, _DIVIDE)]


def plan_object(plan: RestorePlan, name: str, target: Stateful) -> None:
    saved = plan.saved
    divide: Callable[[list[object]], object] | None = getattr(target, _DIVIDE, None)
    if name not in saved:
        plan.missing.append(name)
    elif divide is not None and not saved.same_world:
        ranks = saved.entry(name).ranks or range(saved.source.world_size)
        states = [plan.rebuild(name, as_rank=rank) for rank in ranks]
        plan.load_objects.append(lambda: divide([state() for state in states]))
    elif not saved.same_world and _counts_batches(target):
        plan.problems.append(
            f"{printable(name)} counts the batches of one of {saved.source.world_size} ranks "
            "(resume on as many ranks, leave it out of the state, or use anyshard.Sampler)"
        )
    else:
        state = plan.rebuild(name, target.state_dict())
        plan.touched.add(name)
        plan.load_objects.append(lambda: target.load_state_dict(state()))
    if name in saved and saved.same_world:
        # What only other ranks' states contained is not this rank's to account for.
        saved.pass_over(name)


def _counts_batches(loader: object) -> bool:
    """torchdata's state is alike on all ranks, yet means other samples on another number."""
    return any(kind.__module__.startswith("torchdata.") for kind in type(loader).__mro__)
