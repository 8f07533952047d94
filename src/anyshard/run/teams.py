"""Forms the team that a call acts for."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from anyshard.ranks.team import Team
from anyshard.run.checks import check_seconds
from anyshard.state import registry
from anyshard.state.categories import shard_of
from anyshard.state.tree import build_tree


def form_team(group: Any = None, timeout: float = 600, *, lasting: bool = False) -> Team:
    """A team for one `operation`, or if `lasting` for any number of them."""
    seconds = check_seconds("timeout", timeout)
    return Team(registry.communicator(group), seconds, one_call=not lasting)


@contextmanager
def operation(team: Team, task: str) -> Iterator[None]:
    """Collective: one whole call. After it, any rank may exit without stranding the others."""
    try:
        with team.together(task):
            yield
    finally:
        team.end_call()


@contextmanager
def start_of_call(team: Team, task: str) -> Iterator[None]:
    """Collective: a call's first block, whose error the other ranks get in their next round."""
    try:
        with team.together(task, meet_at_end=False):
            yield
    except BaseException:
        team.end_call()
        raise


def connect_early(team: Team, task: str, needed: bool) -> None:
    """Collective: begin a call by trying the network, if any rank's saves will need it.

    A job whose hosts cannot reach each other then fails at its start, and not at its first save.
    The caller must go on to an `operation`.
    """
    with start_of_call(team, task):
        team.check_hosts(needed)


def has_sharded_weights(state: Mapping[Any, Any], weights: str | None) -> bool:
    """Whether a save will send parts of this rank's weights to others."""
    with suppress(Exception):  # the save or the load will explain
        tree = build_tree({weights: state[weights]})
        shards = [member.local for member in tree.members.values()]
        shards += [shard_of(leaf.value, leaf.name) for leaf in tree.leaves.values()]
        return not all(shard.layout.is_whole for shard in shards)
    return False
