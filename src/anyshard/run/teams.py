"""Forms the team that a call acts for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from anyshard.ranks.team import Team
from anyshard.run.checks import check_seconds
from anyshard.state import registry


def form_team(group: Any, timeout: float) -> Team:
    return Team(registry.communicator(group), check_seconds("timeout", timeout))


@contextmanager
def operation(team: Team, task: str) -> Iterator[None]:
    """One whole call: after it, any rank may exit without stranding the others."""
    try:
        with team.together(task):
            yield
    finally:
        team.settle()
