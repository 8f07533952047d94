"""Stand-ins for the processes of a job: greenlets that each run the library as one rank.

Their store calls go to a real `TCPStore` on loopback, over one connection. Three things differ from
real ranks: bulk data moves in memory; a rank that waits sleeps until a key that it has looked at
changes, where a real one would poll; and what all ranks compute alike is computed once.
"""

import socket
import sys
import threading
import time
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import gevent
import greenlet
import torch.distributed as dist
from gevent.event import Event
from gevent.lock import Semaphore

from anyshard.engine.read.fetch import Fetcher
from anyshard.ranks import deadline, rounds, routing, watchdog
from anyshard.ranks.communicator import GroupCache
from anyshard.state import registry
from scaling import job
from support import counting
from support.counted_ranks import Place

ADDRESS = bytes(191)  # as long as what gloo tells a peer
PATIENCE = 600  # seconds between two looks of a rank that nothing has woken
READERS = 64  # ranks that read at one time, since all share the descriptors of one process


class Cluster:
    """What the stand-ins share. It patches the process, which must be one of its own."""

    def __init__(self, world, folder):
        self.world, self.folder = world, folder
        self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self.watchers = defaultdict(set)  # by key: the ranks to wake when it changes
        self.sent, self.expected = defaultdict(list), {}  # messages that lack their other end
        self._rows = {}  # the bundles of the ranks that have come, and the event that all have
        self._arrived, self._all_here = 0, Event()
        self._patch()

    def run(self, function):
        """Call `function(stand_in, folder)` on each rank. Returns each one's `phases`."""

        def run_as(rank):
            greenlet.getcurrent().stand_in = rank
            function(rank, self.folder)

        ranks = [StandIn(self, rank) for rank in range(self.world)]
        gevent.get_hub().SYSTEM_ERROR = BaseException  # stop at the first, not after thousands
        gevent.joinall([gevent.spawn(run_as, rank) for rank in ranks], raise_error=True)
        return [rank.phases for rank in ranks]

    def barrier(self):
        all_here, self._arrived = self._all_here, self._arrived + 1
        if self._arrived == self.world:
            self._arrived, self._all_here = 0, Event()
            all_here.set()
        all_here.wait()

    def wake(self, key):
        for rank in self.watchers.pop(key, ()):
            rank.woken.set()

    def _along_row(self, send, step, bundles, row):
        """The first of the two hops in a large job. Once a row has connected, it takes a short cut.

        Its messages would take most of the simulation's time, and no figure depends on them.
        """
        rank = current()
        if not rank.transport.peers.issuperset(row):
            return send(step, bundles, row)
        if row not in self._rows:
            self._rows[row] = {}, Event()
        everyones, all_here = self._rows[row]
        everyones[rank.rank] = bundles
        if len(everyones) == len(row):
            del self._rows[row]
            all_here.set()
        all_here.wait()
        return {mate: everyones[mate][rank.rank] for mate in row}

    def _patch(self):
        start = threading.Thread.start

        def start_for_rank(thread):
            run, rank = thread.run, current()

            def run_as_rank():
                greenlet.getcurrent().stand_in = rank
                run()

            thread.run = run_as_rank
            start(thread)

        read, turns = Fetcher._read, Semaphore(READERS)

        def read_in_turn(*args, **kwargs):
            with turns:
                return read(*args, **kwargs)

        threading.Thread.start, Fetcher._read = start_for_rank, read_in_turn
        registry.communicator = lambda group: current()
        socket.gethostname = lambda: current().host()[0]
        rounds.time = SimpleNamespace(monotonic=time.monotonic, sleep=lambda s: current().pause(s))
        rounds.POLL_SECONDS = watchdog.POLL_SECONDS = deadline.POLL_SECONDS = PATIENCE
        routing.send_unannounced = partial(self._along_row, routing.send_unannounced)
        counting.count_store_calls(StandIn, lambda: current().counts)
        counting.count_transfers(MemoryTransport, lambda: current().counts)
        counting.count_file_calls(self.folder, lambda: current().counts)


def current():
    """The stand-in whose code is running. Outside of them all, a dummy."""
    return getattr(greenlet.getcurrent(), "stand_in", _NOBODY)


_NOBODY = SimpleNamespace(counts=counting.Counts())


class StandIn:
    """One rank, and its `Communicator`. `phases` has its `Counts`, by name."""

    connects_in_background = True

    def __init__(self, cluster, rank):
        self.rank, self.size = rank, cluster.world
        self.place = Place(rank, cluster.world, job.PER_HOST)
        # Only rank 0, which is timed, hands its store calls to another thread.
        inline = SimpleNamespace(call=lambda task, *_: task())
        self.cache = GroupCache(deadline.StoreThread() if rank == 0 else inline)
        self.phases, self.counts = {}, counting.Counts()
        self.woken, self.transport = Event(), None
        self._cluster, self._store = cluster, cluster.store

    def put(self, key, value):
        self._store.set(key, value)
        self.woken.set()  # it has yet to look for the answer
        self._cluster.wake(key)

    def has(self, key):
        self._cluster.watchers[key].add(self)
        return self._store.check([key])

    def get(self, keys):
        return self._store.multi_get(list(keys)) if keys else []

    def add(self, key, amount):
        if amount:
            self._cluster.wake(key)
        else:
            self._cluster.watchers[key].add(self)
        return self._store.add(key, amount)

    def delete(self, key):
        self._store.delete_key(key)

    def host(self):
        return f"host-{self.place.host}", "127.0.0.1"

    def listen(self, name, address):
        self.transport = MemoryTransport(self._cluster, name, self.rank)
        return self.transport

    def pause(self, seconds):
        self.woken.wait(PATIENCE)
        self.woken.clear()

    @contextmanager
    def phase(self, name):
        """Collective: count what happens inside, on any thread."""
        self._cluster.barrier()
        self.counts = self.phases[name] = counting.Counts()
        yield
        self.counts = counting.Counts()
        self._cluster.barrier()
        if self.rank == 0:
            print(f"{self.size} stand-ins: {name} done", file=sys.stderr)

    @contextmanager
    def blocked(self):
        """Rank 0 enters last. It is timed while its own code runs, store calls included."""
        if self.rank != 0:
            yield
            return
        gevent.idle()
        n, since = self.counts.n, time.perf_counter()

        def on_switch(event, greenlets):
            nonlocal since
            now = time.perf_counter()
            if getattr(greenlets[0], "stand_in", None) is self:
                n["seconds while blocked"] += now - since
            since = now

        greenlet.settrace(on_switch)
        yield
        greenlet.settrace(None)
        on_switch(None, [greenlet.getcurrent()])
        n.update({f"{what} while blocked": n[what] for what in ("rounds", "store calls")})


class MemoryTransport:
    """A `Transport` within this process. A send ends at once, as if into a socket's buffer."""

    def __init__(self, cluster, name, rank):
        self._sent, self._expected = cluster.sent, cluster.expected
        self._name, self._rank, self.peers = name, rank, {rank}

    def connect(self, peer, swap, timeout):
        swap(ADDRESS)
        self.peers.add(peer)

    def send(self, peer, data):
        link = self._name, self._rank, peer
        if link in self._expected:
            into, arrived = self._expected.pop(link)
            into.data[:] = data.data
            arrived.set()
        else:
            self._sent[link].append(data.tobytes())
        return _ended

    def receive(self, peer, into):
        link = self._name, peer, self._rank
        if waiting := self._sent[link]:
            into.data[:] = waiting.pop(0)
            return _ended
        self._expected[link] = into, (arrived := Event())
        return arrived.wait

    def abort(self):
        pass  # an error ends the whole process


def _ended():
    pass
