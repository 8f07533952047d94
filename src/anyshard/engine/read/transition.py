"""Lets callers and subclasses that do not pass the team yet keep working. To be deleted."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from anyshard.ranks.team import Team

F = TypeVar("F", bound=Callable[..., Any])


def team_of(holder: Any) -> Team:
    holder = getattr(holder, "_source", holder)
    return getattr(getattr(holder, "files", holder), "team", None) or Team()


def optional_team(method: F) -> F:
    takes_team = "team" in inspect.signature(method).parameters

    @wraps(method)
    def call(self: Any, *args: Any) -> Any:
        if not args or not isinstance(args[0], Team):
            args = (team_of(self), *args)
        return method(self, *(args if takes_team else args[1:]))

    return call  # type: ignore[return-value]


def optional_first_team(function: F) -> F:
    @wraps(function)
    def call(*args: Any) -> Any:
        return function(*args) if isinstance(args[0], Team) else function(team_of(args[0]), *args)

    return call  # type: ignore[return-value]


def kept_team(init: F) -> F:
    @wraps(init)
    def call(self: Any, *args: Any, **kwargs: Any) -> None:
        if args and isinstance(args[0], Team):
            self.team, args = args[0], args[1:]
        init(self, *args, **kwargs)

    return call  # type: ignore[return-value]
