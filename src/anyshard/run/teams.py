"""Forms the team that a call acts for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from anyshard.engine.team import Team
from anyshard.frameworks import registry


def check_seconds(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ValueError(f"`{name}` must be a positive number of seconds, not {value!r}")
    return min(value, 10**8)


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
