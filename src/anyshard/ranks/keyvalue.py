"""Messages of any length in the key-value store, under the name of a session."""

from collections.abc import Sequence

from anyshard.ranks.communicator import Communicator

_PART_BYTES = 4 << 20  # torch's TCPStore refuses values over 8 MiB


class KeyValueClient:
    """One team's keys. They start with a fresh session name, since the store can outlive a job.

    A long message is stored in parts: `name`, `name+1`, `name+2`... The first part starts with the
    number of parts and is written last, so a message that exists is complete.
    """

    def __init__(self, comm: Communicator) -> None:
        self.session = ""
        self._comm = comm
        self._later_parts: dict[str, list[str]] = {}  # keys, by the name of a posted message

    def post(self, name: str, data: bytes) -> None:
        rest = self._later_parts[name] = self._parts(name, count=-(-len(data) // _PART_BYTES))
        for i, key in enumerate(rest, 1):
            self._comm.put(key, data[i * _PART_BYTES : (i + 1) * _PART_BYTES])
        self._comm.put(self._key(name), (len(rest) + 1).to_bytes(2, "big") + data[:_PART_BYTES])

    def read(self, names: Sequence[str]) -> list[bytes]:
        """The messages, all of which must exist. Short ones cost one store call together."""
        messages = []
        for name, first in zip(names, self._comm.get([self._key(n) for n in names]), strict=True):
            rest = self._parts(name, count=int.from_bytes(first[:2], "big"))
            messages.append(b"".join([first[2:], *self._comm.get(rest)]) if rest else first[2:])
        return messages

    def has(self, name: str) -> bool:
        return self._comm.has(self._key(name))

    def count(self, name: str, amount: int = 0) -> int:
        """Add to a counter, and return its value."""
        return self._comm.add(self._key(name), amount)

    def erase(self, *names: str) -> None:
        """Delete counters, and messages that this client has posted, or that are short."""
        for name in names:
            for key in (self._key(name), *self._later_parts.pop(name, ())):
                self._comm.delete(key)

    def _key(self, name: str) -> str:
        return f"{self.session}/{name}"

    def _parts(self, name: str, count: int) -> list[str]:
        """The keys of a message's parts after the first."""
        return [self._key(f"{name}+{i}") for i in range(1, count)]
