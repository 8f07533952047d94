"""Reads a path in one process, and starts over if a root's writer removes what is being read."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from anyshard.engine.read.removal import ATTEMPTS, noticing_removal
from anyshard.engine.read.source import Source
from anyshard.errors import RemovedError
from anyshard.ranks.team import Team
from anyshard.run.sources import Candidate, newest, resolve
from anyshard.storage import Location

T = TypeVar("T")


def try_newest(team: Team, location: Location, read: Callable[[Candidate], T]) -> T:
    """`read` what the path stands for. For a root, start over whenever that has been removed."""
    attempts = ATTEMPTS
    while True:
        with team.together("open"):
            found = resolve(team, location)
        try:
            candidate = newest(found)
            return read(candidate._replace(open=partial(_open_checked, candidate)))
        except RemovedError:
            attempts -= 1
            if not attempts or not any(candidate.token for candidate in found):
                raise


def _open_checked(candidate: Candidate) -> Source:
    source = candidate.open()
    source.check_whole()
    return source


def read_newest(location: Location, work: Callable[[Source], T]) -> T:
    """`work` on the checkpoint that a path stands for. It must be safe to repeat after an error."""
    team = Team()

    def read(candidate: Candidate) -> T:
        with team.together("open"):
            source = candidate.open()
        with noticing_removal(team, source.path, source.is_gone):
            return work(source)

    return try_newest(team, location, read)
