"""Keeps the workers of a load that has failed from writing to the live state afterwards.

A worker that is stuck in a read cannot be stopped, only left behind. So nothing is ever read
straight into live memory: bytes arrive in a worker's own buffer, and are copied on through a gate,
which the load closes as it ends. Only the copy is inside the gate, so closing waits for no storage.
"""

import math
import threading
import time
from functools import partial

from anyshard.errors import CheckpointError
from anyshard.ranks.team import Team

_POLL_SECONDS = 0.005
_PATIENCE = 0.04  # of the timeout: a stalled load has used up to 0.95 of it

_stuck: set["WriteGate"] = set()  # closed with a copy inside, as on a device that hangs


class WriteGate:
    """Surrounds each write to live memory, on any thread: `with gate: ...`."""

    def __init__(self) -> None:
        self._closed = False
        self._writers: set[int] = set()  # also, for a moment, those that are being refused

    @property
    def is_stuck(self) -> bool:
        """Whether it was closed on a write that has not been seen to end."""
        return self in _stuck

    def __enter__(self) -> None:
        # In this order, and `close` in the opposite one, so that one always sees the other.
        self._writers.add(threading.get_ident())
        if self._closed:
            self.__exit__()
            raise CheckpointError("the load has ended")

    def __exit__(self, *_: object) -> None:
        self._writers.discard(threading.get_ident())

    def close(self, timeout: float) -> bool:
        """Refuse new writes, and wait for those under way. False if one does not end."""
        self._closed = True
        self.__exit__()  # Ctrl-C may have struck this very thread on its way in or out
        _stuck.add(self)
        return self._drain(max(timeout * _PATIENCE, 1))

    def _drain(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._writers:
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        _stuck.discard(self)
        return True


def wait_for_earlier_loads(team: Team) -> None:
    """A copy that a device has begun cannot be recalled, so no later load may overtake it."""
    for gate in list(_stuck):
        drain = partial(gate._drain, math.inf)
        team.call(drain, "waiting for a copy to a device that an earlier load began")
