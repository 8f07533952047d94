"""Daemon threads that use a team, and are stopped before the interpreter exits.

A program need not close what has started them. But if a call to the key-value store returned while
the interpreter exits, that would abort the process.
"""

import atexit
import threading
from weakref import WeakKeyDictionary

from anyshard.ranks.team import Team

_teams: WeakKeyDictionary[threading.Thread, tuple[Team, str]] = WeakKeyDictionary()


def stop_at_exit(thread: threading.Thread, team: Team, reason: str) -> None:
    """If the thread still runs at the exit, break its team for this reason, and wait for it."""
    _teams[thread] = team, reason


@atexit.register
def _stop_all() -> None:
    for thread, (team, reason) in list(_teams.items()):
        if thread.is_alive():  # it is not in a forked child, which must leave the team alone
            team.abort(reason)
            thread.join()
