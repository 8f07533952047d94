"""Counts what a rank asks of the key-value store, the transport and the file system.

The counting is done where anyshard calls out, so it is the same for real ranks and for the
stand-ins of benchmarks/scale.py. It patches the process for good: use it only in one of its own.
"""

import builtins
import functools
import os
import time
from collections import Counter
from dataclasses import dataclass, field

from anyshard.ranks.team import Team

# Ranks look at these while they wait, so how often depends on timing.
_POLLED_KEYS = ("open", "progress")


@dataclass
class Counts:
    """What one rank did in one phase of a job. `n` has these counts:

    rounds          of all the rank's teams
    store calls     all but polls
    polls           calls that only ask whether something has happened yet
    bytes written   to the store, other than to connect, and all `bytes read` from it
    connects        new connections to peers, and the `reads to connect` and `bytes to connect`
    messages        that it sent over those, and the `bytes sent`
    file calls      opens and stats, but for those of a listing
    listed          entries that listings gave, and `listed stats` of them
    """

    n: Counter = field(default_factory=Counter)
    peers: set = field(default_factory=set)  # the ranks that it connected to
    opened: set = field(default_factory=set)  # the files that it read
    named: set = field(default_factory=set)  # the paths of its file calls
    sizes: list = field(default_factory=list)  # (time, key, its bytes or None once deleted)
    connecting: bool = False


def total(ranks, name):
    return sum(counts.n[name] for counts in ranks)


def most(ranks, name):
    return max(counts.n[name] for counts in ranks)


def most_held(ranks):
    """The most bytes, of keys and values, that these ranks had in the store at once."""
    sizes, held, peak = {}, 0, 0
    for _, key, size in sorted((e for c in ranks for e in c.sizes), key=lambda event: event[0]):
        held -= sizes.pop(key, 0)
        if size is not None:
            sizes[key] = len(key) + size
            held += sizes[key]
        peak = max(peak, held)
    return peak


def _wrap(owner, name):
    """A decorator that replaces `owner.name`. The function gets the original first."""

    def replace(function):
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*args, **kwargs):
            return function(original, *args, **kwargs)

        setattr(owner, name, replacement)

    return replace


def count_store_calls(communicator, current):
    """Patch a `Communicator` class. `current()` gives the calling rank's `Counts`."""

    def note(key, is_poll=False):
        counts = current()
        is_poll = is_poll or key.endswith(_POLLED_KEYS)
        counts.n["polls" if is_poll else "store calls"] += 1
        return counts, is_poll

    @_wrap(communicator, "put")
    def _(put, self, key, value):
        counts, _ = note(key)
        counts.n["bytes to connect" if counts.connecting else "bytes written"] += len(value)
        counts.sizes.append((time.monotonic(), key, len(value)))
        put(self, key, value)

    @_wrap(communicator, "has")
    def _(has, self, key):
        note(key, is_poll=True)
        return has(self, key)

    @_wrap(communicator, "get")
    def _(get, self, keys):
        values = get(self, keys)
        if keys:
            counts, is_poll = note(keys[0])
            if not is_poll:
                counts.n["bytes read"] += sum(map(len, values))
                counts.n["reads to connect"] += len(keys) * counts.connecting
        return values

    @_wrap(communicator, "add")
    def _(add, self, key, amount):
        note(key, is_poll=amount == 0)
        return add(self, key, amount)

    @_wrap(communicator, "delete")
    def _(delete, self, key):
        counts, _ = note(key)
        counts.sizes.append((time.monotonic(), key, None))
        delete(self, key)

    @_wrap(Team, "_meet")
    def _(meet, self, *args, **kwargs):
        current().n["rounds"] += self.size > 1
        return meet(self, *args, **kwargs)


def count_transfers(transport, current):
    """Patch a `Transport` class."""

    @_wrap(transport, "connect")
    def _(connect, self, peer, *args):
        counts = current()
        counts.n["connects"] += 1
        counts.peers.add(peer)
        counts.connecting = True
        try:
            connect(self, peer, *args)
        finally:
            counts.connecting = False

    @_wrap(transport, "send")
    def _(send, self, peer, data):
        n = current().n
        n["messages"] += 1
        n["bytes sent"] += len(data)
        return send(self, peer, data)


def count_file_calls(folder, current):
    """Patch `os` and `open`. Calls count if they are about `folder`, or what is above or in it."""
    inside = f"{folder}/"

    def note(path):
        if not isinstance(path, int):  # else it is a descriptor
            path = os.fsdecode(path)
            if not (path.startswith((inside, "/proc/self/fd/")) or inside.startswith(path)):
                return
            current().named.add(path)
        current().n["file calls"] += 1

    def counted(call, path, *args, **kwargs):
        note(path)
        return call(path, *args, **kwargs)

    for name in ("stat", "lstat", "fstat", "readlink", "access"):
        _wrap(os, name)(counted)
    _wrap(builtins, "open")(counted)

    @_wrap(os, "open")
    def _(open_, path, flags, *args, **kwargs):
        fd = counted(open_, path, flags, *args, **kwargs)
        if os.fsdecode(path).startswith(inside) and flags & os.O_ACCMODE == os.O_RDONLY:
            current().opened.add(path)
        return fd

    @_wrap(os, "scandir")
    def _(scandir, path="."):
        if isinstance(path, int) or not os.fsdecode(path).startswith(inside):
            return scandir(path)
        note(path)
        return _Listing(scandir(path), current())


class _Listing:
    """Stands for what `os.scandir` returns."""

    def __init__(self, entries, counts):
        self._entries, self._counts = entries, counts

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._entries.close()

    def __iter__(self):
        for entry in self._entries:
            self._counts.n["listed"] += 1
            yield _Entry(entry, self._counts)


class _Entry:
    """Stands for an `os.DirEntry`, whose `stat` is a call to the file system."""

    def __init__(self, entry, counts):
        self._entry, self._counts = entry, counts

    def __getattr__(self, name):
        return getattr(self._entry, name)

    def stat(self, **options):
        self._counts.n["listed stats"] += 1
        return self._entry.stat(**options)
