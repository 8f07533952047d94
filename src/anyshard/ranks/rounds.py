"""The round protocol: how ranks meet through the key-value store.

In round `n`, every other rank posts a message and counts itself in. Rank 0 waits for the count,
reduces the messages, and posts the result, for which the others poll.

    open                   the session that rank 0 offers during its first round, or "-"
    SESSION/n/RANK         a rank's message; rank 0's is empty, and only shows that it came
    SESSION/n/count        how many of the other ranks have posted
    SESSION/n/result       the reduced message
    SESSION/n/body         its body, when only some ranks are to read that
    SESSION/n/asked        a rank has asked for round `n`
    SESSION/n/seen         how many ranks have read the result, after a call's last round
    SESSION/n/mail/RANK    how many direct messages a rank has, with each under `/1`, `/2`...
    SESSION/progress       grows while any rank works, which extends the others' timeout
    SESSION/abort          why a rank gave up
"""

import secrets
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from msgspec import msgpack

from anyshard.errors import CheckpointError, log
from anyshard.ranks.communicator import Communicator, Transport
from anyshard.ranks.keyvalue import KeyValueClient
from anyshard.ranks.watchdog import POLL_SECONDS, Stalled, Watchdog

_OFFER, _NO_OFFER = "open", b"-"
_WARN_AFTER_SECONDS = 60


class Message(NamedTuple):
    """What a rank brings to a round, and what it takes away: a body or an error."""

    task: str  # the call that the rank is in
    body: bytes = b""
    error: tuple[int, str] | None = None  # a number for its class, and its text


class Rounds:
    """One rank's side of the protocol. `Team` decides what the messages and the failures mean.

    Every wait raises `Stalled` when no rank has made progress for the timeout, and
    `CheckpointError` when a rank has given up. The store's own errors pass through.
    """

    def __init__(self, comm: Communicator, watchdog: Watchdog) -> None:
        self._comm, self._watchdog = comm, watchdog
        self._keys = KeyValueClient(comm)
        self._number = 0  # of the current round, or else the last
        self._reported_ticks = self._progress = 0
        self._next_look = 0.0

    def lead(
        self, reducer: Callable[[list[Message]], Message], to: Collection[int] | None
    ) -> Message:
        """Collective: rank 0's part in a round. `reducer` gets the other ranks' messages."""
        self._number += 1
        keys, n, first = self._keys, self._number, not self._keys.session
        if first:
            keys.session = secrets.token_hex(6)
            self._comm.put(_OFFER, keys.session.encode())
        keys.post(f"{n}/0", b"")
        try:
            self._wait(lambda: keys.count(f"{n}/count") >= self._comm.size - 1)
        finally:
            if first:  # before the result is posted, so that an offered session never has one
                self._comm.put(_OFFER, _NO_OFFER)
        names = [f"{n}/{rank}" for rank in range(1, self._comm.size)]
        result = reducer([msgpack.decode(data, type=Message) for data in keys.read(names)])
        if to is not None:
            keys.post(f"{n}/body", result.body)
        for_all = result if to is None else result._replace(body=b"")
        keys.post(f"{n}/result", msgpack.encode(for_all))
        keys.erase(f"{n}/0", f"{n}/count", f"{n - 1}/result", f"{n - 1}/body", *names)
        return result

    def follow(self, mine: Message, to: Collection[int] | None) -> Message:
        """Collective: another rank's part in a round. Outside `to`, the result has no body."""
        self._number += 1
        keys, n = self._keys, self._number

        def arrive() -> None:
            keys.post(f"{n}/{self._comm.rank}", msgpack.encode(mine))
            keys.count(f"{n}/count", 1)

        def admitted() -> bool:
            # The offer may be a killed job's, so we take up each one until one gives a result.
            offer = self._comm.get([_OFFER])[0] if self._comm.has(_OFFER) else _NO_OFFER
            if keys.session and keys.has(f"{n}/result"):
                return True
            if offer not in (_NO_OFFER, keys.session.encode()):
                keys.session = offer.decode()
                arrive()
            return False

        if keys.session:
            arrive()
            self._wait(lambda: keys.has(f"{n}/result"))
        else:
            self._wait(admitted, joined=False)
        result = msgpack.decode(keys.read([f"{n}/result"])[0], type=Message)
        # After an error there may be no body: a rank 0 that failed did not know of `to`.
        if result.error is None and to is not None and self._comm.rank in to:
            return result._replace(body=keys.read([f"{n}/body"])[0])
        return result

    def end_call(self) -> None:
        """Collective: rank 0 waits until all have read the last result, and deletes it."""
        keys, n = self._keys, self._number
        if keys.session:
            self._number += 1
            keys.count(f"{n}/seen", 1)
            if self._comm.rank == 0:
                self._wait(lambda: keys.count(f"{n}/seen") >= self._comm.size)
                keys.erase(f"{n}/seen", f"{n}/result", f"{n}/body", "progress")

    def requested(self, asking: bool) -> bool:
        """Whether any rank has asked for the next round. With `asking`, this one does."""
        name = f"{self._number + 1}/asked"
        if asking:
            self._keys.post(name, b"")
        return asking or self._keys.has(name)

    def send(self, peer: int, data: bytes) -> None:
        """Post a direct message, which the peer can `receive` after the next round."""
        inbox = f"{self._number}/mail/{peer}"
        self._keys.post(f"{inbox}/{self._keys.count(inbox, 1)}", data)

    def receive(self) -> list[bytes]:
        """Take the direct messages that were sent to this rank before the last round."""
        inbox = f"{self._number - 1}/mail/{self._comm.rank}"
        names = [f"{inbox}/{i + 1}" for i in range(self._keys.count(inbox))]
        received = self._keys.read(names)
        self._keys.erase(inbox, *names)
        return received

    def connect(self) -> Transport:
        """Collective: open a transport. A round must have given the session its name."""
        return self._comm.connect(self._keys.session, self._watchdog.timeout)

    def abort(self, reason: str) -> None:
        """Tell the other ranks to give up. An earlier reason stays."""
        if self._keys.session and not self._keys.has("abort"):
            self._keys.post("abort", reason.encode())

    def abort_reason(self) -> str | None:
        """Why a rank has given up, if one has."""
        aborted = self._keys.session and self._keys.has("abort")
        return self._keys.read(["abort"])[0].decode() if aborted else None

    def absent(self) -> list[int] | None:
        """The ranks that have no message in the current round. None before we have a session."""
        if not self._keys.session:
            return None
        return [r for r in range(self._comm.size) if not self._keys.has(f"{self._number}/{r}")]

    def peers_moved(self) -> bool:
        """Share our progress, and say whether another rank has made any since the last look."""
        now = time.monotonic()
        if now < self._next_look:
            return False
        pause = POLL_SECONDS + self._comm.size / 1000  # more ranks put more load on the store
        self._next_look = now + min(self._watchdog.timeout / 50, pause)
        if self._keys.has("abort"):
            raise CheckpointError(self._keys.read(["abort"])[0].decode())
        ticks = self._watchdog.ticks
        ours = 0 if ticks == self._reported_ticks else 1
        self._reported_ticks = ticks
        before, self._progress = self._progress, self._keys.count("progress", ours)
        return self._progress > before + ours

    def _wait(self, ready: Callable[[], bool], joined: bool = True) -> None:
        """Poll, since a blocking wait would hold the store's client against the training's use.

        Until we have `joined`, the session may be a killed job's, whose abort means nothing.
        """
        began = since = time.monotonic()
        longest_pause = 0.01 + self._comm.size / 20_000
        warned = False
        while not ready():
            now = time.monotonic()
            if joined and self.peers_moved():
                since = now
            elif now - since > self._watchdog.timeout * 0.95:
                raise Stalled("waiting for other ranks")
            elif not warned and now - since > _WARN_AFTER_SECONDS:
                warned = True
                log.warning(
                    "rank %d is still waiting for other ranks. Every rank must make the same calls",
                    self._comm.rank,
                )
            time.sleep(min(longest_pause, 0.0001 + (now - began) / 20))
