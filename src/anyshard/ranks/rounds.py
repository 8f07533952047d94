"""The round protocol: how ranks meet through the key-value store.

The ranks form a tree. Every 64th is the parent of the 63 after it, and rank 0 is also the parent of
the other parents. In a round, a rank waits for its children's messages, posts them with its own,
and counts itself in. Rank 0 reduces all messages and posts the result, for which the others poll.

Each rank deletes what it has posted. Names are used again, because Paddle's store cannot forget
one: `p` is the round's number modulo 2, and a finished team's session goes to a later team.

    open                   the session that rank 0 offers during its first round, or "-"
    SESSION/p/RANK         the messages of a rank and its children; rank 0's only shows that it came
    SESSION/count/RANK     how many of a rank's children have posted
    SESSION/p/result       the reduced message
    SESSION/p/body         its body, when only some ranks are to read that
    SESSION/p/asked        a rank has asked for the round
    SESSION/seen           how many ranks have read the result, after a call's last round
    SESSION/pair/A/B       the address at which rank A waits for rank B
    SESSION/progress       grows while any rank works, which extends the others' timeout
    SESSION/abort          why a rank gave up
"""

import secrets
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec import msgpack

from anyshard.errors import CheckpointError, log
from anyshard.ranks.clock import awake
from anyshard.ranks.communicator import Communicator
from anyshard.ranks.keyvalue import KeyValueClient
from anyshard.ranks.network import Unreachable
from anyshard.ranks.watchdog import POLL_SECONDS, Stalled, Watchdog

T = TypeVar("T")

FAN_IN = 64
LEAST_STORE_SECONDS = 1.0  # the store gets this long to answer, however short the timeout
_OFFER, _NO_OFFER = "open", b"-"
_WARN_AFTER_SECONDS = 60
_FINISHED = 1 << 32  # added to `seen` by a rank that will not use the session again


class Message(NamedTuple):
    """What a rank brings to a round, and what it takes away: a body or an error."""

    task: str  # the call that the rank is in
    body: bytes = b""
    error: tuple[int, str] | None = None  # a number for its class, and its text


_MESSAGES = msgpack.Decoder(list[Message])


def children_of(rank: int, size: int) -> list[int]:
    if rank % FAN_IN:
        return []
    parents = range(FAN_IN, size, FAN_IN) if rank == 0 else ()
    return [*range(rank + 1, min(rank + FAN_IN, size)), *parents]


class Rounds:
    """One rank's side of the protocol. `Team` decides what the messages and the failures mean.

    Every wait raises `Stalled` when no rank has made progress for the timeout, `Unreachable` when
    the store has not answered, and `CheckpointError` when a rank has given up. The store's own
    errors pass through.
    """

    def __init__(self, comm: Communicator, watchdog: Watchdog, session: str = "") -> None:
        """Without a `session` that all ranks know, the first round gives one."""
        self.comm, self._watchdog = comm, watchdog
        self._keys = KeyValueClient(comm)
        self._keys.session, self._joined = session, bool(session)
        self._children = children_of(comm.rank, comm.size)
        self.number = 0  # of the current round, or else the last
        self._ended = 0  # the last round of the last call
        self._mine: Message | None = None  # until the round's result has come
        self._to: Collection[int] | None = None
        self._posted = self._finished = False
        self._result_keys: list[str] = []  # on rank 0
        self._reported_ticks = self._progress = 0
        self._next_look = 0.0

    def lead(
        self, reducer: Callable[[list[Message]], Message], to: Collection[int] | None
    ) -> Message:
        """Collective: rank 0's part in a round. `reducer` gets the other ranks' messages."""
        self.number += 1
        self._call(self._open_round)
        messages = None
        try:
            messages = self._wait(self._collect)
        finally:
            if not self._joined:  # before the result is posted, so an offered session has none
                self._call(partial(self.comm.put, _OFFER, _NO_OFFER), last=messages is None)
                self._joined = True
        result = reducer(messages)
        self._call(partial(self._announce, result, to))
        return result

    def follow(self, mine: Message, to: Collection[int] | None) -> Message:
        """Collective: another rank's part in a round. Outside `to`, the result has no body."""
        self.arrive(mine, to)
        try:
            return self._wait(self.advance)
        except CheckpointError:
            # Since our last look, the result may have come, and only then a rank have given up.
            if self._posted and self._watchdog.failure is None:
                with suppress(Exception):
                    if (result := self._call(self.advance, last=True)) is not None:
                        return result
            raise

    def arrive(self, mine: Message, to: Collection[int] | None) -> None:
        """On a rank other than 0: begin a round, which `advance` then takes to its end."""
        self.number += 1
        self._mine, self._to, self._posted = mine, to, False

    def advance(self) -> Message | None:
        """Do what can be done in the round without waiting. Returns the result once it is there."""
        keys, rank = self._keys, self.comm.rank
        if not self._joined:
            # The offer may be a killed job's, so we take up each one until one gives a result.
            offer = self.comm.get([_OFFER])[0] if self.comm.has(_OFFER) else _NO_OFFER
            if self._posted and keys.has(self._name("result")):
                return self._take_result()
            if self._watchdog.failure is not None:  # by now the offer may be a later call's
                return None
            if offer not in (_NO_OFFER, keys.session.encode()):
                keys.session, self._posted = offer.decode(), False
        elif self._posted and keys.has(self._name("result")):
            return self._take_result()
        if keys.session and not self._posted and (theirs := self._collect()) is not None:
            keys.post(self._name(rank), msgpack.encode([self._mine, *theirs]))
            keys.count(f"count/{rank - rank % FAN_IN if rank % FAN_IN else 0}", 1)
            self._posted = True
        return None

    def end_call(self, finished: bool) -> None:
        """Collective: rank 0 waits until all have read the last result, and deletes it.

        `finished` says that this rank will not use the session again.
        """
        keys, size = self._keys, self.comm.size
        if self._ended == self.number:
            return
        self._ended = self.number

        def leave() -> None:
            keys.count("seen", 1 + _FINISHED * finished)
            self._finished = finished

        self._call(leave)
        if self.comm.rank == 0:
            seen = self._wait(lambda: n if (n := keys.count("seen")) % _FINISHED >= size else None)
            self._call(partial(keys.erase, "seen", "progress", *self._result_keys))
            self._result_keys = []
            if seen // _FINISHED == size:
                self.comm.cache.sessions.append(keys.session)

    def branch(self, watchdog: Watchdog) -> "Rounds":
        """Rounds of their own for another thread. All ranks ask after the same round."""
        assert self._joined
        return Rounds(self.comm, watchdog, f"{self._keys.session}.{self.number}")

    def requested(self, asking: bool) -> bool:
        """Whether any rank has asked for the next round. With `asking`, this one does."""
        name = f"{(self.number + 1) % 2}/asked"
        if asking:
            self._call(partial(self._keys.post, name, b""))
        return asking or self._call(partial(self._keys.has, name))

    def swap(self, peer: int, mine: bytes) -> bytes:
        """On a worker: give a peer that does the same a short message, and return its own."""
        keys, theirs = self._keys, f"pair/{peer}/{self.comm.rank}"

        def take() -> bytes:
            message = keys.read([theirs])[0]
            keys.erase(theirs)
            return message

        self._call(partial(keys.post, f"pair/{self.comm.rank}/{peer}", mine))
        began = time.monotonic()
        with self._watchdog.waiting_for(peer):
            while not self._call(partial(keys.has, theirs)):
                self._pause(began, crowd=self.comm.size)
        return self._call(take)

    def abort(self, reason: str) -> None:
        """Tell the other ranks to give up. An earlier reason stays."""

        def post() -> None:
            # Once we have finished with the session, it may be another team's.
            if self._keys.session and not self._finished and not self._keys.has("abort"):
                self._keys.post("abort", reason.encode())
                self._keys.has("abort")  # a post gets no answer, and must arrive before we hang up

        self._call(post, last=True)

    def abort_reason(self) -> str | None:
        """Why a rank has given up, if one has."""
        return self._call(self._read_abort, last=True)

    def absent(self) -> list[int] | None:
        """The ranks that hold up the current round. None before we have a session."""

        def missing(ranks: list[int]) -> list[int]:
            return [rank for rank in ranks if not self._keys.has(self._name(rank))]

        def find() -> list[int]:
            found = missing([0])
            for rank in missing(children_of(0, self.comm.size)):
                found += missing(children_of(rank, self.comm.size)) or [rank]
            return found

        return self._call(find, last=True) if self._keys.session else None

    def peers_moved(self) -> bool:
        """Share our progress, and say whether another rank has made any since the last look."""
        now = time.monotonic()
        if now < self._next_look or not self._keys.session:
            return False
        pause = POLL_SECONDS + self.comm.size / 1000  # more ranks put more load on the store
        self._next_look = now + min(self._watchdog.timeout / 50, pause)
        ticks = self._watchdog.ticks
        ours = 0 if ticks == self._reported_ticks else 1

        def look() -> int:
            if (reason := self._read_abort()) is not None:
                raise CheckpointError(reason)
            return self._keys.count("progress", ours)

        self._reported_ticks = ticks
        before, self._progress = self._progress, self._call(look)
        return self._progress > before + ours

    def _name(self, what: object) -> str:
        return f"{self.number % 2}/{what}"

    def _open_round(self) -> None:
        if not self._joined:
            free = self.comm.cache.sessions
            self._keys.session = free.pop() if free else secrets.token_hex(6)
            self.comm.put(_OFFER, self._keys.session.encode())
        self._keys.post(self._name(0), b"")

    def _collect(self) -> list[Message] | None:
        """The messages of all ranks below this one, in rank order, once they are there."""
        if not self._children:
            return []
        keys, counter = self._keys, f"count/{self.comm.rank}"
        if keys.count(counter) < len(self._children):
            return None
        names = [self._name(child) for child in self._children]
        # An offer may be a killed job's, whose ranks are in the count too.
        if self.comm.rank and not self._joined and not all(map(keys.has, names)):
            return None
        keys.erase(counter)
        return [message for bundle in keys.read(names) for message in _MESSAGES.decode(bundle)]

    def _announce(self, result: Message, to: Collection[int] | None) -> None:
        keys = self._keys
        keys.erase(self._name("asked"), *self._result_keys)  # before any rank gets further
        self._result_keys = [self._name("result")]
        if to is not None:
            self._result_keys.append(self._name("body"))
            keys.post(self._name("body"), result.body)
            result = result._replace(body=b"")
        keys.post(self._name("result"), msgpack.encode(result))
        keys.erase(self._name(0))

    def _take_result(self) -> Message:
        keys = self._keys
        result = msgpack.decode(keys.read([self._name("result")])[0], type=Message)
        # After an error there may be no body: a rank 0 that failed did not know of `to`.
        if result.error is None and self._to is not None and self.comm.rank in self._to:
            result = result._replace(body=keys.read([self._name("body")])[0])
        keys.erase(self._name(self.comm.rank))
        self._joined, self._mine = True, None
        return result

    def _read_abort(self) -> str | None:
        aborted = self._keys.session and self._keys.has("abort")
        return self._keys.read(["abort"])[0].decode() if aborted else None

    def _call(self, task: Callable[[], T], last: bool = False) -> T:
        """Use the store. The `last` calls of a team that is giving up get only a little time."""
        watchdog = self._watchdog

        def limit() -> float:
            if not last and watchdog.failure is not None:
                raise watchdog.failure
            return max(watchdog.timeout * (0.05 if last else 0.9), LEAST_STORE_SECONDS)

        try:
            return self.comm.cache.thread.call(task, limit)
        except TimeoutError:
            timeout = watchdog.timeout
            raise Unreachable(
                f"had no answer from the key-value store within the timeout of {timeout:g} s. "
                "The store's host, usually that of rank 0, is frozen, cut off, or out of file "
                "descriptors, or this host is cut off. Restart the job"
            ) from None

    def _wait(self, look: Callable[[], T | None]) -> T:
        """Poll, since a blocking wait would hold the one connection against the other teams."""
        began, since = time.monotonic(), awake()
        rank, size = self.comm.rank, self.comm.size
        share = 0.9 + 0.05 * rank / size  # so that the first to give up finds the cause for all
        spent, self._watchdog.spent = self._watchdog.spent, 0
        warned = False
        while (found := self._call(look)) is None:
            now = awake()
            # Until we have joined, the session may be a killed job's, whose abort means nothing.
            if (self._joined or rank == 0) and self.peers_moved():
                since = now
            elif now - since > self._watchdog.timeout * share - spent:
                raise Stalled("waiting for other ranks")
            elif not warned and now - since > _WARN_AFTER_SECONDS:
                warned = True
                log.warning(
                    "rank %d is still waiting for other ranks. Every rank must make the same calls",
                    rank,
                )
            collecting = bool(self._children) and not self._posted
            self._pause(began, crowd=1 + size // FAN_IN if collecting else size)
        return found

    @staticmethod
    def _pause(began: float, crowd: int) -> None:
        """Sleep between polls: longer as the wait goes on, and the more ranks poll alike."""
        waited = time.monotonic() - began
        time.sleep(min(0.01 + crowd / 20_000, 0.0001 + crowd / 50_000 + waited / 20))
