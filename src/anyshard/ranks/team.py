"""The ranks acting as one: they decide together, fail together, and never wait for ever.

All ranks go through the same numbered rounds. A rank that fails brings its error to the next round
in place of its answer, so everyone raises the same error and the team stays usable. A timeout
breaks the team for good.
"""

import threading
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, NoReturn, TypeVar
from weakref import WeakSet, proxy

import numpy as np
from msgspec import msgpack

from anyshard.errors import CheckpointError, some
from anyshard.format.dtypes import Array
from anyshard.ranks.communicator import Communicator
from anyshard.ranks.failures import decode_error, encode_error, lost_touch
from anyshard.ranks.hosts import NewSet, Standing, choose_set, lowest_on_host, neighbours
from anyshard.ranks.rounds import Message, Rounds
from anyshard.ranks.routing import (
    Messages,
    join_table,
    possible_peers,
    route,
    send_unannounced,
    table_column,
    table_row,
)
from anyshard.ranks.transport import Connections
from anyshard.ranks.watchdog import Stalled, Watchdog

if TYPE_CHECKING:
    from typing_extensions import TypeForm  # `type[T]` that also admits None and unions

T = TypeVar("T")
R = TypeVar("R")


class Team:
    """The ranks of one call, as one of them sees it. Without a communicator, it is alone.

    Every rank must call the collective methods in the same order. Values travel as msgpack, and
    `kind` is the type that they are decoded to and checked against. A team is used by one thread
    at a time, besides the workers that `run` starts.

    Attributes:
        task: The call in progress, such as "save(step=3)". It appears in errors, and ranks that
            meet with different tasks are refused.
        watchdog: Counts this rank's progress. Its `failure` is set once the team is broken.
        must_connect_ahead: Whether to call `connect_ahead` before an `exchange` beside training.
    """

    def __init__(
        self, comm: Communicator | None = None, timeout: float = 600, *, one_call: bool = False
    ) -> None:
        """With `one_call`, `end_call` also closes the team."""
        self.rank, self.size = (0, 1) if comm is None else (comm.rank, comm.size)
        self.watchdog = Watchdog(timeout)
        self.task = ""
        # The only strong reference, so that no traceback keeps the connections open after `close`.
        self._comm = comm
        self._rounds = Rounds(proxy(comm), self.watchdog) if comm and comm.size > 1 else None
        self._one_call, self._aborting = one_call, threading.Lock()
        self._connections: Connections | None = None  # from `connect` to the end of the call
        self.rounds_met = 0
        self.must_connect_ahead = self.size > 1 and bool(comm and not comm.connects_in_background)
        self._raised_on_all_ranks: WeakSet[Exception] = WeakSet()

    @contextmanager
    def together(self, task: str | None = None, meet_at_end: bool = True) -> Iterator[None]:
        """Collective: a block that succeeds on all ranks, or raises the same error on all of them.

        Without `meet_at_end`, ranks leave at once, and learn of a late error in their next round.
        """
        self.task = task or self.task
        try:
            yield
        except Exception as error:
            shared = any(error is known for known in self._raised_on_all_ranks)
            if self.watchdog.failure is None and not shared:
                self._meet(self._failed(error), cause=error)
            raise
        except BaseException as error:
            self._interrupted(error)
            raise
        if meet_at_end:
            self.barrier()

    def barrier(self) -> None:
        """Collective: wait for all ranks."""
        self._meet(Message(self.task))

    def all_reduce(
        self,
        value: T,
        kind: "TypeForm[T]",
        reducer: Callable[[list[T]], R],
        result: "TypeForm[R]",
        to: Collection[int] | None = None,
    ) -> R:
        """Collective: rank 0 reduces all ranks' values, in rank order, and all get the result.

        An error in `reducer` is raised on all ranks. If `to` is given, the other ranks get None.
        """
        decoder = msgpack.Decoder(kind)

        def reduce(bodies: list[bytes]) -> bytes:
            return msgpack.encode(reducer([decoder.decode(body) for body in bodies]))

        body = self._meet(Message(self.task, msgpack.encode(value)), reduce, to)
        return msgpack.decode(body, type=result) if body else None  # type: ignore[return-value]

    def broadcast(self, make: Callable[[], T], kind: "TypeForm[T]") -> T:
        """Collective: rank 0 calls `make` once all ranks have arrived, and all get the result."""
        return self.all_reduce(None, None, lambda _: make(), kind)

    def any(self, flag: bool) -> bool:
        """Collective: whether the flag is set on any rank."""
        return self.all_reduce(flag, bool, any, bool)

    def all_gather(
        self, value: T, kind: "TypeForm[T]", to: Collection[int] | None = None
    ) -> list[T]:
        """Collective: every rank's value, in rank order. Ranks outside `to` get none."""
        return self.all_reduce(value, kind, list, list[kind], to) or []  # type: ignore[valid-type]

    def all_gather_compressed(
        self, value: T, kind: "TypeForm[T]", to: Collection[int] | None = None
    ) -> list[T]:
        """Collective: `all_gather` of values that are much alike, which spares the store."""
        data = self.all_reduce(
            value, kind, lambda all_: zlib.compress(msgpack.encode(all_)), bytes, to
        )
        return msgpack.decode(zlib.decompress(data), type=list[kind]) if data else []  # type: ignore[valid-type]

    def all_gather_dicts(
        self, mine: dict[str, T], kind: "TypeForm[T]", to: Collection[int] | None = None
    ) -> dict[str, T]:
        """Collective: the union of the ranks' dicts. For a shared key, the last rank wins."""
        dicts: TypeForm[dict[str, T]] = dict[str, kind]  # type: ignore[valid-type]
        return self.all_reduce(mine, dicts, _union, dicts, to) or {}

    def all_gather_unique(
        self,
        keys: Collection[str],
        make: Callable[[str], T],
        kind: "TypeForm[T]",
        to: Collection[int] | None = None,
    ) -> dict[str, T]:
        """Collective: one value for each key that any rank has, made by the first that has it.

        This takes two rounds, but what many ranks have in common is made and sent only once.
        """
        makers = self.all_reduce(list(keys), list[str], _first_ranks, dict[str, int])
        mine = {key: make(key) for key, rank in makers.items() if rank == self.rank}
        return self.all_gather_dicts(mine, kind, to)

    def all_to_all(self, values: dict[int, T], kind: "TypeForm[T]") -> dict[int, T]:
        """Collective: send each value to its rank alone. Returns what came, by sender in order.

        One round tells who sends to whom, and the values then go through `exchange`.
        """
        if self.size == 1:
            return values
        outgoing = {peer: _encoded(value) for peer, value in values.items()}
        came = {self.rank: outgoing.pop(self.rank)} if self.rank in outgoing else {}
        table = self.all_reduce(table_row(outgoing, self.size), bytes, join_table, bytes)
        if table:
            senders = table_column(table, self.rank, self.size)
            self.connect()
            with self.abort_on_error():
                deliver = partial(send_unannounced, self.exchange, outgoing, senders)
                came |= self.call(deliver, "exchanging data with other ranks")
        decoder = msgpack.Decoder(kind)
        return {peer: decoder.decode(came[peer].data) for peer in sorted(came)}

    def round_requested(self, asking: bool) -> bool:
        """Whether any rank has asked for the next round, as `asking` does. Waits for nobody."""
        with self.abort_on_error():
            rounds = self._require_rounds()
            return asking if rounds is None else rounds.requested(asking)

    def end_call(self) -> None:
        """Collective: end a call, so that any rank may exit. Only an interrupt is raised.

        Rank 0, which may host the key-value store, waits until all have read the last result.
        """
        with self._aborting:  # a worker may still be telling the others why it has given up
            rounds = self._rounds
        if rounds is not None and self.watchdog.failure is None:
            if self._connections is not None:
                rounds.comm.cache.idle.append(self._connections)
                self._connections = None
            try:
                rounds.end_call(finished=self._one_call)
            except Stalled:  # break now, or the next call would wait out a second timeout
                self.abort(f"after {self.task}, a rank {self._stalled()}: it died or stalled")
            except CheckpointError as error:  # the outcome is decided, whatever has happened now
                self.abort(str(error))
            except Exception as error:
                self.abort(f"after {self.task}, {lost_touch(self.rank, error)}")
            except BaseException as error:
                self._interrupted(error)
                raise
        if self._one_call:
            self.close()

    def close(self) -> None:
        """Let go of the group's connections, which close once the process group has gone too."""
        if self._rounds is not None:
            self.watchdog.failure = self.watchdog.failure or CheckpointError("the call has ended")
            self._comm = self._rounds = self._connections = None

    def branch(self, task: str) -> "Team":
        """A team for a background thread. It takes no round, but all ranks ask after the same."""
        team = Team(self._comm, self.watchdog.timeout)
        team.task, team.watchdog.failure = task, self.watchdog.failure
        team._rounds = self._rounds and self._rounds.branch(team.watchdog)
        return team

    def connect(self, needed: bool = True) -> None:
        """Collective: take a set of connections for this call, if any rank has `needed` set.

        Only the first time in a call takes a round. The group's last set is used again, unless
        another call has it now.
        """
        if (rounds := self._require_rounds()) is None or self._connections is not None:
            return
        comm, idle = rounds.comm, None
        host = self.call(comm.host, "looking up the store's host")
        with suppress(IndexError):
            idle = comm.cache.idle.pop()
        try:
            mine = Standing(idle.name if idle else None, host, needed)
            chosen = self.all_reduce(mine, Standing, choose_set, NewSet | bool)
            if chosen is True:
                self._connections, idle = idle, None
            elif chosen:
                if idle is not None:  # some rank has lost its part
                    idle.transport.abort()
                idle = None
                with self.abort_on_error():
                    transport = comm.listen(chosen.name, chosen.address(host[1]))
                self._connections = Connections(chosen.name, chosen.hosts, self.rank, transport)
        finally:
            if idle is not None:
                comm.cache.idle.append(idle)

    def connect_ahead(self) -> None:
        """Collective: make now every connection that `exchange` could need."""
        self.connect()
        rounds, connections = self._require_rounds(), self._connections
        assert rounds is not None and connections is not None
        peers = possible_peers(self.rank, connections.hosts)
        with self.abort_on_error():
            self.call(partial(connections.connect, rounds.swap, self.watchdog, peers), "connecting")
        self.must_connect_ahead = False

    def hosts(self) -> list[int]:
        """Collective: for each rank, the lowest rank on its host. It needs no connections."""
        if (rounds := self._require_rounds()) is None:
            return [0]
        host = self.call(rounds.comm.host, "looking up the store's host")
        return self.all_reduce(host, tuple[str, str], lowest_on_host, list[int])

    def check_hosts(self, needed: bool) -> None:
        """Collective: if any rank has `needed` set, raise unless each host reaches the next."""
        self.connect(needed)
        if self._connections is None:
            return
        peers = neighbours(self.rank, self._connections.hosts)
        outgoing, incoming = ({peer: np.zeros(1, np.uint8) for peer in peers} for _ in range(2))
        self.call(partial(self.exchange, outgoing, incoming), "connecting to the other hosts")

    def exchange(self, outgoing: Messages, incoming: Messages) -> None:
        """On a worker, after `connect`: send flat arrays of bytes, and receive into others.

        All ranks call it equally often, and each knows the sizes of what it will get. It waits for
        as long as any rank makes progress.
        """
        rounds, connections = self._rounds, self._connections
        with self.abort_on_error():
            self.watchdog.tick()
            if rounds is not None and connections is not None:
                step = partial(connections.transfer, rounds.swap, self.watchdog)
                route(step, self.rank, connections.hosts, outgoing, incoming)
                return
            assert {*outgoing, *incoming} <= {self.rank}, "the team has not connected"
            if incoming:
                incoming[self.rank][:] = outgoing[self.rank]

    def run(self, tasks: Sequence[Callable[[], T]], activity: str) -> list[T]:
        """Run anything that could stall, such as all use of storage, on watched threads.

        The tasks run side by side, and must `watchdog.tick` as they go if they take long. If they
        stall, the team breaks with an error that ends in "while <activity>".
        """

        def peers_moved() -> bool:
            with self.abort_on_error():
                rounds = self._require_rounds()
                return rounds is not None and rounds.peers_moved()

        self.watchdog.tick(activity)
        try:
            return self.watchdog.run(tasks, peers_moved)
        except Stalled as stall:
            self._break(f"rank {self.rank} {self._stalled()} while {stall}")

    def call(self, task: Callable[[], T], activity: str) -> T:
        """`run` one task."""
        return self.run([task], activity)[0]

    def abort(self, reason: str) -> CheckpointError:
        """Break the team, and tell the others why. Returns the error that first broke it."""
        with self._aborting:
            if self.watchdog.failure is None:
                self.watchdog.failure = CheckpointError(reason)
                rounds, connections = self._rounds, self._connections
                if rounds is not None:
                    with suppress(Exception):  # the key-value store may be what failed
                        rounds.abort(reason)
                if connections is not None:
                    connections.transport.abort()
                self.close()
            return self.watchdog.failure

    @contextmanager
    def abort_on_error(self) -> Iterator[None]:
        """A block in which peers wait for our messages or transfers: an error breaks the team.

        It cannot be brought to the next round, because the peers would never get there.
        """
        try:
            yield
        except Exception as error:
            if self.watchdog.failure is not None:
                raise self.watchdog.failure from None
            with suppress(Exception):  # a peer that gave up knows the cause better than we do
                if self._rounds is not None and (reason := self._rounds.abort_reason()) is not None:
                    self.abort(reason)
            if isinstance(error, Stalled):
                self._break(self._absence())
            self._break(lost_touch(self.rank, error))
        except BaseException as error:
            self._interrupted(error)
            raise

    def _interrupted(self, error: BaseException) -> None:
        self.abort(f"rank {self.rank} was interrupted by {type(error).__name__}")

    def _require_rounds(self) -> Rounds | None:
        """None if this rank is alone. Raises if the team is broken or closed."""
        rounds = self._rounds  # first: another thread may be closing the team
        if self.watchdog.failure is not None:
            raise self.watchdog.failure
        return rounds

    def _break(self, reason: str) -> NoReturn:
        raise self.abort(f"{self.task} failed: {reason}")

    def _stalled(self) -> str:
        return f"made no progress within the timeout of {self.watchdog.timeout:g} s"

    def _absence(self) -> str:
        """Why a round timed out, naming the absent ranks if the key-value store can tell."""
        who = "rank 0 or another rank"
        with suppress(Exception):
            if self._rounds is not None and (absent := self._rounds.absent()) is not None:
                who = f"rank {some(absent)}" if absent else "rank 0"
        return (
            f"{who} {self._stalled()}: it died, stalled, or did not make this call. "
            "Every rank must make the same calls in the same order"
        )

    def _failed(self, error: Exception) -> Message:
        """The message that makes all ranks raise `error`, as one of our own classes."""
        where = f" on rank {self.rank}" if self.size > 1 else ""
        return Message(self.task, error=encode_error(error, f"{self.task} failed{where}"))

    def _meet(
        self,
        mine: Message,
        reduce: Callable[[list[bytes]], bytes] = lambda _: b"",
        to: Collection[int] | None = None,
        cause: Exception | None = None,
    ) -> bytes:
        """Collective: one round. Returns the reduced body, or raises the lowest rank's error."""

        def combine(theirs: list[Message]) -> Message:
            try:
                for rank, message in enumerate([mine, *theirs]):
                    if message.error is not None:
                        return message
                    if message.task != self.task:
                        raise CheckpointError(
                            f"the ranks made different calls: {self.task} on rank 0, but "
                            f"{message.task} on rank {rank}. Every rank must pass the same step"
                        )
                return Message(self.task, reduce([message.body for message in [mine, *theirs]]))
            except Exception as error:
                return self._failed(error)

        self.watchdog.tick()
        self.rounds_met += 1
        if (rounds := self._require_rounds()) is None:
            result = combine([])
        else:
            with self.abort_on_error():
                result = rounds.lead(combine, to) if self.rank == 0 else rounds.follow(mine, to)
        if result.error is None:
            return result.body if to is None or self.rank in to else b""
        self._raised_on_all_ranks.add(error := decode_error(*result.error))
        # One of our own errors is replaced by this copy, so the copy takes over its cause.
        raise error from (cause.__cause__ if isinstance(cause, CheckpointError) else cause)


def _encoded(value: object) -> Array:
    return np.frombuffer(bytearray(msgpack.encode(value)), np.uint8)  # torch wants it writable


def _union(dicts: list[dict[str, T]]) -> dict[str, T]:
    return {key: value for part in dicts for key, value in part.items()}


def _first_ranks(keys_by_rank: list[list[str]]) -> dict[str, int]:
    """For each key, the lowest rank that has it."""
    first: dict[str, int] = {}
    for rank, keys in enumerate(keys_by_rank):
        for key in keys:
            first.setdefault(key, rank)
    return first
