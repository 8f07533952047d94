"""Forms the team that a call acts for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from anyshard.ranks.team import Team
from anyshard.run.checks import check_seconds
from anyshard.state import registry


def form_team(group: Any = None, timeout: float = 600) -> Team:
    return Team(registry.communicator(group), check_seconds("timeout", timeout))


@contextmanager
def operation(team: Team, task: str) -> Iterator[None]:
    """Collective: one whole call. After it, any rank may exit without stranding the others."""
    try:
        with team.together(task):
            yield
    finally:
        team.end_call()


def side_team(group: Any, timeout: float, task: str) -> Team:
    """Collective: a team for a background thread. It meets now, while all ranks are here."""
    team = form_team(group, timeout)
    team.task = task
    team.barrier()
    team.end_call()
    return team
