"""Runs a function on ranks that are threads of this process, and makes ranks fail, stall or die.

    results = threads.run(3, lambda team: team.all_gather(team.rank, int))

To inject a fault, make the `Job` first. Every call that a rank makes to the key-value store or
the transport is a numbered point, and so is every call to an object wrapped by `Job.watched`:

    job = threads.Job(3, faults=[Fault(rank=1, action="kill", at=5, noticed_by=[0, 2])])
    outcomes = job.outcomes(function)  # for each rank a result, an exception, or DEAD
"""

import threading
import time
from collections.abc import Collection
from dataclasses import dataclass
from unittest import mock

from anyshard.ranks import rounds, watchdog
from anyshard.ranks.team import Team
from support.inprocess import Hub, InProcessCommunicator

PATIENT = 60  # a team's timeout, in seconds, that no test expects to reach
SHORT = 0.05  # the timeout of a rank that is to notice a fault; it may also fire without cause
DEAD = "dead"  # the outcome of a rank that was killed

# Calls whose results are watched too, and under which name.
_CHILDREN = {"kv.listen": "transport", "store.child": "store", "store.create": "store.writer"}
_CANNOT_FAIL = ("transport.abort", "store.child", "store.writer.close")


class Killed(BaseException):
    """Unwinds a killed rank's threads. Each later point raises it too, so they do no more."""


@dataclass
class Fault:
    """What happens to `rank` at the call number `at`, from 0, of the calls that match.

    "fail" raises `OSError` from that call, and "fail on" from all matching calls from then on.
    "stall" blocks that call until `Job.release`, or the job's end. "kill" ends the rank as if its
    host had been lost: the call has no effect, nor has any later one, and nobody is told.

    The ranks in `noticed_by` get the SHORT timeout when the fault strikes. Until then no timeout
    can fire, so the fault is reached however loaded the machine is.
    """

    rank: int
    action: str
    at: int = 0
    on: str = ""  # the start of a call's name: "kv.put", "transport", or that of a watched object
    noticed_by: Collection[int] = ()
    first_argument: str | None = None  # if given, only calls with it match
    seen: int = 0

    def matches(self, rank, name, arguments):
        if rank != self.rank or not name.startswith(self.on):
            return False
        return self.first_argument is None or arguments[:1] == (self.first_argument,)

    @property
    def struck(self):
        return self.seen > self.at


class Job:
    """`size` ranks that share a key-value store. `calls` lists their (rank, name, arguments).

    `hosts` names each rank's host. By default they are on one.
    """

    def __init__(self, size, faults=(), hub=None, hosts=None):
        self.size, self.faults, self.hub = size, faults, hub or Hub()
        self.calls, self.dead = [], set()
        self._lock, self._released = threading.Lock(), threading.Event()
        self._transports = []
        self.communicators = [
            self.watched(InProcessCommunicator(self.hub, rank, size, host), rank, "kv")
            for rank, host in enumerate(hosts or [0] * size)
        ]
        self.teams = [Team(comm, PATIENT) for comm in self.communicators]

    def watched(self, target, rank, name):
        """`target`, with a point called "`name`.METHOD" before each call of a method."""
        return _Watched(self, target, rank, name)

    def point(self, rank, name, arguments=()):
        """Count a call, and let the faults that are due strike."""
        actions = set()
        with self._lock:
            if rank in self.dead:
                raise Killed
            self.calls.append((rank, name, arguments))
            for fault in self.faults:
                if fault.matches(rank, name, arguments):
                    if fault.seen == fault.at or (fault.struck and fault.action == "fail on"):
                        actions.add(fault.action)
                        for other in fault.noticed_by:
                            self.teams[other].watchdog.timeout = SHORT
                    fault.seen += 1
            if "kill" in actions:
                self.dead.add(rank)
                raise Killed
        if "stall" in actions:
            self._released.wait()
        elif actions:
            raise OSError(f"injected into {name} on rank {rank}")

    def release(self):
        """Let stalled calls go on."""
        self._released.set()

    @mock.patch.object(rounds, "POLL_SECONDS", 0.01)
    @mock.patch.object(watchdog, "POLL_SECONDS", 0.01)
    def outcomes(self, function, deadline=2 * PATIENT):
        """What `function(team)` returned or raised on each rank. Fails if a rank hangs.

        When this returns, stalled calls have been released, and all the job's threads have ended.
        """
        outcomes, others = [None] * self.size, set(threading.enumerate())

        def main(rank):
            try:
                outcomes[rank] = function(self.teams[rank])
            except BaseException as error:
                outcomes[rank] = error

        ranks = [threading.Thread(target=main, args=(r,), daemon=True) for r in range(self.size)]
        end = time.monotonic() + deadline
        # Unless a call to the key-value store is to stall, a slow one must not be taken for that.
        stalls = any(f.action == "stall" and "kv".startswith(f.on[:2]) for f in self.faults)
        try:
            with mock.patch.object(rounds, "LEAST_STORE_SECONDS", SHORT if stalls else PATIENT):
                for thread in ranks:
                    thread.start()
                _join(ranks, end)
        finally:
            self.release()
        for transport in self._transports:  # as the end of the processes would
            transport.abort()
        _join([t for t in set(threading.enumerate()) - others if t.name == "anyshard-worker"], end)
        return [DEAD if rank in self.dead else outcome for rank, outcome in enumerate(outcomes)]

    def results(self, function):
        """What `function(team)` returned on each rank. Raises the lowest rank's error, if any."""
        outcomes = self.outcomes(function)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return outcomes


def run(size, function):
    """Each rank's result of `function(team)`, without faults. An error ends all ranks at once."""

    def together(team):
        with team.together("test"):
            return function(team)

    return Job(size).results(together)


def _join(threads, end):
    for thread in threads:
        thread.join(max(0, end - time.monotonic()))
        assert not thread.is_alive(), "a rank hangs"


class _Watched:
    def __init__(self, job, target, rank, name):
        self._job, self._target, self._rank, self._name = job, target, rank, name

    def __getattr__(self, attribute):
        member = getattr(self._target, attribute)
        if not callable(member):
            return member

        def call(*args, **kwargs):
            name = f"{self._name}.{attribute}"
            if name not in _CANNOT_FAIL:
                self._job.point(self._rank, name, args)
            elif name == "transport.abort" and self._rank in self._job.dead:
                raise Killed
            result = member(*args, **kwargs)
            if name == "kv.listen":
                self._job._transports.append(result)
            if name in _CHILDREN:
                return self._job.watched(result, self._rank, _CHILDREN[name])
            return result

        return call
