"""Messages between ranks, through the key-value store: posting, waiting, and giving up."""

import logging
import secrets
import time
from collections.abc import Callable, Sequence

from anyshard.errors import CheckpointError
from anyshard.ranks.communicator import Communicator
from anyshard.ranks.watchdog import Stalled, Watchdog

log = logging.getLogger("anyshard")

_OPEN = "open"
_PATIENCE_SECONDS = 60
_PART_BYTES = 4 << 20  # torch's TCPStore refuses values over 8 MiB


class KeyValueClient:
    """One team's keys. They carry a fresh session name, since the store can outlive a job."""

    def __init__(self, comm: Communicator, watch: Watchdog) -> None:
        self.comm = comm
        self.session = ""
        self._watch = watch
        self._reported = self._beat = 0
        self._next_look = 0.0
        self._parts: dict[str, int] = {}

    def key(self, name: str) -> str:
        return f"{self.session}/{name}"

    def post(self, name: str, data: bytes) -> None:
        count = max(1, -(-len(data) // _PART_BYTES))
        for i in range(1, count):
            self.comm.put(self.key(f"{name}+{i}"), data[i * _PART_BYTES : (i + 1) * _PART_BYTES])
        self.comm.put(self.key(name), count.to_bytes(2, "big") + data[:_PART_BYTES])
        if count > 1:
            self._parts[name] = count

    def read(self, names: Sequence[str]) -> list[bytes]:
        messages = []
        for name, first in zip(names, self.comm.get([self.key(n) for n in names]), strict=True):
            rest = [self.key(f"{name}+{i}") for i in range(1, int.from_bytes(first[:2], "big"))]
            if rest:
                self._parts[name] = len(rest) + 1
            messages.append(b"".join([first[2:], *(self.comm.get(rest) if rest else ())]))
        return messages

    def has(self, name: str) -> bool:
        return self.comm.has(self.key(name))

    def count(self, name: str, amount: int = 0) -> int:
        return self.comm.add(self.key(name), amount)

    def erase(self, *names: str) -> None:
        for name in names:
            self.comm.delete(self.key(name))
            for i in range(1, self._parts.pop(name, 0)):
                self.comm.delete(self.key(f"{name}+{i}"))

    def open_session(self) -> None:
        self.session = secrets.token_hex(6)
        self.comm.put(_OPEN, self.session.encode())

    def close_session(self) -> None:
        """Called before the first result is posted, so an open session never has one."""
        self.comm.put(_OPEN, b"-")

    def offered_session(self) -> str | None:
        offer = self.comm.get([_OPEN])[0].decode() if self.comm.has(_OPEN) else "-"
        return None if offer == "-" else offer

    def abort(self, reason: str) -> None:
        if self.session and not self.has("abort"):
            self.post("abort", reason.encode())

    def peers_moved(self) -> bool:
        """Share our progress and learn of theirs. Raises if a rank has given up."""
        now = time.monotonic()
        if now < self._next_look:
            return False
        self._next_look = now + min(self._watch.timeout / 50, 0.25 + self.comm.size / 1000)
        if self.has("abort"):
            raise CheckpointError(self.read(["abort"])[0].decode())
        mine, self._reported = int(self._watch.ticks != self._reported), self._watch.ticks
        before, self._beat = self._beat, self.count("progress", mine)
        return self._beat > before + mine

    def wait(self, ready: Callable[[], bool], joined: bool = True) -> None:
        """Poll, since a blocking wait would hold the store's client against the training's use."""
        began = since = time.monotonic()
        longest = 0.01 + self.comm.size / 20_000
        quiet = True
        while not ready():
            now = time.monotonic()
            if joined and self.peers_moved():
                since = now
            elif now - since > self._watch.timeout * 0.95:
                raise Stalled("waiting for other ranks")
            elif quiet and now - since > _PATIENCE_SECONDS:
                quiet = False
                log.warning(
                    "rank %d is still waiting for other ranks. Every rank must make the same calls",
                    self.comm.rank,
                )
            time.sleep(min(longest, 0.0001 + (now - began) / 20))
