"""Plans the load of an object that has `state_dict` and `load_state_dict`."""

from collections.abc import Callable

from anyshard.errors import printable
from anyshard.state.frontend.objects import Stateful
from anyshard.state.restore.plan import RestorePlan, Thunk
from anyshard.state.restore.streams import counts_per_rank, holds_position, is_iterable_dataset
from anyshard.state.tree import StateTree

_DIVIDE = "load_rank_state_dicts"
# Of the integrations' loaders: takes the saved states, and says why they cannot be loaded.
_REFUSAL = "_anyshard_refusal"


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
        _ask(plan, name, target, states)
        plan.load_objects.append(lambda: divide([state() for state in states]))
    elif hasattr(type(target), _REFUSAL):
        state = plan.rebuild(name)
        _ask(plan, name, target, [state])
        plan.load_objects.append(lambda: target.load_state_dict(state()))
    else:
        live = target.state_dict()
        if not saved.same_world and not _can_move(plan, name, target, live):
            return
        state = plan.rebuild(name, live)
        plan.touched.add(name)
        plan.load_objects.append(lambda: target.load_state_dict(state()))
    if name in saved and saved.same_world:
        # What only other ranks' states contained is not this rank's to account for.
        saved.pass_over(name)


def _ask(plan: RestorePlan, name: str, target: object, states: list[Thunk]) -> None:
    """Note an object's own refusal. It sees the states' plain values; their tensors are unread."""
    refusal = getattr(type(target), _REFUSAL, None)  # a wrapper's `__getattr__` would give it too
    if refusal is not None and not plan.problems:
        if reason := refusal(target, [state() for state in states], plan.saved.same_world):
            plan.problems.append(f"{printable(name)} {reason}")


def _can_move(plan: RestorePlan, name: str, target: object, live: object) -> bool:
    """Whether to give a state to another number of ranks. If not, the problem is noted."""
    saved = plan.saved
    if counts_per_rank(target, live) or holds_position(saved, name):
        plan.problems.append(
            f"{printable(name)} counts the batches of one of {saved.source.world_size} ranks, so "
            "here it would skip some samples and repeat others (resume on as many ranks; leave it "
            f"out of the state to start it over; give it {_DIVIDE}(states) to divide what is "
            "left; or use anyshard.Sampler on a data set with indices)"
        )
        return False
    if is_iterable_dataset(target) and saved.is_mine(name):
        plan.warn(
            "the number of ranks changed, and every rank gets one saved position. If that counts "
            f"a rank's own samples, some are now skipped or repeated; {_DIVIDE} decides it for",
            name,
        )
    return True
