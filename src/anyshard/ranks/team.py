"""The ranks acting as one: they decide together, fail together, and never wait for ever.

All ranks go through the same numbered rounds. A rank that fails brings its error to the next round
in place of its answer, so everyone raises the same error and the team stays usable. A timeout
breaks the team for good.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn, TypeVar

from msgspec import msgpack

from anyshard.errors import (
    CheckpointError,
    CorruptCheckpointError,
    StateMismatchError,
    printable,
    some,
)
from anyshard.ranks.communicator import Communicator, Transport
from anyshard.ranks.keyvalue import KeyValueClient
from anyshard.ranks.watchdog import Stalled, Watchdog

T = TypeVar("T")
R = TypeVar("R")

_ERRORS = (CorruptCheckpointError, StateMismatchError, CheckpointError)


class _Message(NamedTuple):
    task: str
    body: bytes = b""
    error: tuple[int, str] | None = None  # a position in _ERRORS, and the text


class Team:
    """Used by one thread at a time, besides the workers that `run` starts."""

    def __init__(self, comm: Communicator | None = None, timeout: float = 600) -> None:
        alone = comm is None or comm.size == 1
        self.rank, self.size = (0, 1) if comm is None else (comm.rank, comm.size)
        self.watchdog = Watchdog(timeout)
        self.task = ""
        self._board = None if comm is None or alone else KeyValueClient(comm, self.watchdog)
        self._transport: Transport | None = None
        self._round = 0

    @contextmanager
    def together(self, task: str | None = None, meet_at_end: bool = True) -> Iterator[None]:
        """A block that succeeds on all ranks, or raises the same error on all of them.

        Without `meet_at_end`, ranks leave at once, and learn of a late error in their next round.
        """
        self.task = task or self.task
        try:
            yield
        except Exception as error:
            if self.watchdog.failure is None and not hasattr(error, "on_all_ranks"):
                self._meet(_Message(self.task, error=self._describe(error)), cause=error)
            raise
        except BaseException as error:
            self.give_up(f"rank {self.rank} was interrupted by {type(error).__name__}")
            raise
        if meet_at_end:
            self.barrier()

    def all_reduce(
        self,
        value: T,
        kind: Any,
        judge: Callable[[list[T]], R],
        result: Any,
        to: Collection[int] | None = None,
    ) -> R:
        """Rank 0 judges all ranks' values. Ranks outside `to` are not sent the result."""
        reader = msgpack.Decoder(kind)

        def reduce(bodies: list[bytes]) -> bytes:
            return msgpack.encode(judge([reader.decode(body) for body in bodies]))

        body = self._meet(_Message(self.task, msgpack.encode(value)), reduce, to)
        decided: R = msgpack.decode(body, type=result) if body else None  # type: ignore[assignment]
        return decided

    def all_gather(self, value: T, kind: Any, to: Collection[int] | None = None) -> list[T]:
        return self.all_reduce(value, kind, list, list[kind], to) or []

    def any(self, flag: bool) -> bool:
        return self.all_reduce(flag, bool, any, bool)

    def barrier(self) -> None:
        self._meet(_Message(self.task))

    def summoned(self, asking: bool) -> bool:
        """Whether any rank has asked for the next round. Waits for nobody."""
        board, name = self._board, f"{self._round + 1}/asked"
        if board is None:
            return asking
        with self._or_break():
            if asking:
                board.post(name, b"")
            return asking or board.has(name)

    def all_gather_unique(
        self,
        keys: Collection[str],
        make: Callable[[str], T],
        kind: Any,
        to: Collection[int] | None = None,
    ) -> dict[str, T]:
        """One value for each key that any rank has, made by the first rank that has it."""

        def firsts(all_keys: list[list[str]]) -> dict[str, int]:
            owners: dict[str, int] = {}
            for rank, theirs in enumerate(all_keys):
                for key in theirs:
                    owners.setdefault(key, rank)
            return owners

        owners = self.all_reduce(list(keys), list[str], firsts, dict[str, int])
        return self.all_gather_dicts(
            {k: make(k) for k, rank in owners.items() if rank == self.rank}, kind, to
        )

    def all_gather_dicts(
        self, mine: dict[str, T], kind: Any, to: Collection[int] | None = None
    ) -> dict[str, T]:
        def union(parts: list[dict[str, T]]) -> dict[str, T]:
            return {key: value for part in parts for key, value in part.items()}

        return self.all_reduce(mine, dict[str, kind], union, dict[str, kind], to) or {}

    def all_to_all(self, letters: dict[int, T], kind: Any) -> dict[int, T]:
        """Send each value to its rank alone. Returns what came, by sender."""
        board, box = self._board, f"{self._round}/mail"
        if board is None:
            return letters
        with self._or_break():
            for peer, letter in letters.items():
                place = board.count(f"{box}/{peer}", 1)
                board.post(f"{box}/{peer}/{place}", msgpack.encode((self.rank, letter)))
        self.barrier()
        with self._or_break():
            mine = f"{box}/{self.rank}"
            names = [f"{mine}/{i + 1}" for i in range(board.count(mine))]
            came = [msgpack.decode(data, type=tuple[int, kind]) for data in board.read(names)]
            board.erase(mine, *names)
        return dict(sorted(came, key=lambda letter: letter[0]))

    def transport(self) -> Transport:
        """Collective the first time."""
        if self._transport is None:
            assert self._board is not None
            self.barrier()
            with self._or_break():
                self._transport = self._board.comm.connect(
                    self._board.session, self.watchdog.timeout
                )
        return self._transport

    def finish(self, transfers: Sequence[Callable[[], object]]) -> None:
        """On a worker: wait for transfers."""
        for wait in transfers:
            with self._or_break(), self.watchdog.on_peers():
                wait()

    @contextmanager
    def in_lockstep(self) -> Iterator[None]:
        """A block in which peers wait on our transfers: leaving it early breaks the team."""
        with self._or_break():
            yield

    def run(self, tasks: Sequence[Callable[[], T]], activity: str) -> list[T]:
        """Run anything that could stall, such as all use of storage, on watched threads."""

        def peers_moved() -> bool:
            with self._or_break():
                if self.watchdog.failure is not None:
                    raise self.watchdog.failure
                return self._board is not None and self._board.peers_moved()

        self.watchdog.tick(activity)
        try:
            return self.watchdog.run(tasks, peers_moved)
        except Stalled as stall:
            self._break(f"rank {self.rank} {self._stalled()} while {stall}")

    def call(self, task: Callable[[], T], activity: str) -> T:
        return self.run([task], activity)[0]

    def give_up(self, reason: str) -> CheckpointError:
        """Break the team, and tell the others why."""
        if self.watchdog.failure is None:
            self.watchdog.failure = CheckpointError(reason)
            with suppress(Exception):  # the store may be what failed
                if self._board is not None:
                    self._board.abort(reason)
            if self._transport is not None:
                self._transport.abort()
        return self.watchdog.failure

    def settle(self) -> None:
        """Rank 0, which may host the store, waits until everyone has read the last result."""
        board, name = self._board, f"{self._round}/seen"
        if board is None or not board.session or self.watchdog.failure is not None:
            return
        with suppress(Exception):  # the outcome is decided, whatever happens to a peer now
            board.count(name, 1)
            if self.rank == 0:
                try:
                    board.wait(lambda: board.count(name) >= self.size)
                except Stalled:  # or the next call would wait out a second timeout
                    self.give_up(f"after {self.task}, a rank {self._stalled()}: it died or stalled")
                    raise
                board.erase(name, f"{self._round}/result", f"{self._round}/body", "progress")
        self._round += 1

    def _stalled(self) -> str:
        return f"made no progress within the timeout of {self.watchdog.timeout:g} s"

    def _break(self, reason: str) -> NoReturn:
        raise self.give_up(f"{self.task} failed: {reason}")

    @contextmanager
    def _or_break(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.watchdog.failure is not None:
                raise self.watchdog.failure from None
            with suppress(Exception):  # a peer that gave up knows the cause better than we do
                if self._board is not None and self._board.session and self._board.has("abort"):
                    self.give_up(self._board.read(["abort"])[0].decode())
            if isinstance(error, Stalled):
                self._break(self._absent())
            self._break(f"rank {self.rank} lost touch with its peers: {printable(error)}")

    def _absent(self) -> str:
        board, who = self._board, "rank 0 or another rank"
        with suppress(Exception):
            if board is not None and board.session:
                late = [r for r in range(self.size) if not board.has(f"{self._round}/{r}")]
                who = f"rank {some(late)}" if late else "rank 0"
        return (
            f"{who} {self._stalled()}: it died, stalled, or did not make this call. "
            "Every rank must make the same calls in the same order"
        )

    def _describe(self, error: Exception) -> tuple[int, str]:
        if isinstance(error, CheckpointError):
            return next(i for i, e in enumerate(_ERRORS) if isinstance(error, e)), str(error)
        where = f" on rank {self.rank}" if self.size > 1 else ""
        return 2, f"{self.task} failed{where}: {type(error).__name__}: {printable(error)}"

    def _judge(self, messages: list[_Message], reduce: Callable[[list[bytes]], bytes]) -> _Message:
        try:
            for rank, message in enumerate(messages):
                if message.error is not None:
                    return message
                if message.task != self.task:
                    raise CheckpointError(
                        f"the ranks made different calls: {self.task} on rank 0, but "
                        f"{message.task} on rank {rank}. Every rank must pass the same step"
                    )
            return _Message(self.task, reduce([message.body for message in messages]))
        except Exception as error:
            return _Message(self.task, error=self._describe(error))

    def _meet(
        self,
        mine: _Message,
        reduce: Callable[[list[bytes]], bytes] = lambda _: b"",
        to: Collection[int] | None = None,
        cause: Exception | None = None,
    ) -> bytes:
        self.watchdog.tick()
        self._round += 1
        if self._board is None:
            verdict = self._judge([mine], reduce)
        else:
            with self._or_break():
                if self.rank == 0:
                    verdict = self._lead(self._board, mine, reduce, to is not None)
                else:
                    verdict = self._follow(self._board, mine, to is not None and self.rank in to)
        if verdict.error is None:
            return verdict.body if to is None or self.rank in to else b""
        error = _ERRORS[verdict.error[0]](verdict.error[1])
        error.on_all_ranks = True  # type: ignore[attr-defined]
        raise error from cause.__cause__ if isinstance(cause, CheckpointError) else cause

    def _lead(
        self,
        board: KeyValueClient,
        mine: _Message,
        reduce: Callable[[list[bytes]], bytes],
        apart: bool,
    ) -> _Message:
        n, first = self._round, not board.session
        if first:
            board.open_session()
        board.post(f"{n}/0", b"")
        try:
            board.wait(lambda: board.count(f"{n}/count") >= self.size - 1)
        finally:
            if first:
                board.close_session()
        names = [f"{n}/{rank}" for rank in range(1, self.size)]
        theirs = [msgpack.decode(data, type=_Message) for data in board.read(names)]
        verdict = self._judge([mine, *theirs], reduce)
        if apart:
            board.post(f"{n}/body", verdict.body)
        board.post(f"{n}/result", msgpack.encode(verdict._replace(body=b"") if apart else verdict))
        board.erase(f"{n}/0", f"{n}/count", f"{n - 1}/result", f"{n - 1}/body", *names)
        return verdict

    def _follow(self, board: KeyValueClient, mine: _Message, apart: bool) -> _Message:
        n = self._round

        def arrive() -> None:
            board.post(f"{n}/{self.rank}", msgpack.encode(mine))
            board.count(f"{n}/count", 1)

        def admitted() -> bool:
            # The offer may be a killed job's. Ours is the one that gives a result.
            offer = board.offered_session()
            if board.session and board.has(f"{n}/result"):
                return True
            if offer is not None and offer != board.session:
                board.session = offer
                arrive()
            return False

        if board.session:
            arrive()
            board.wait(lambda: board.has(f"{n}/result"))
        else:
            board.wait(admitted, joined=False)
        verdict = msgpack.decode(board.read([f"{n}/result"])[0], type=_Message)
        return verdict._replace(body=board.read([f"{n}/body"])[0]) if apart else verdict
