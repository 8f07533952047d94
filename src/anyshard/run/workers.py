"""Keeps a rank's data loader workers alive through a signal that asks the job to stop.

`torchrun` signals each rank's whole process group, and a scheduler may signal every process. A
worker that dies makes its loader raise in the middle of a step, so nothing could be saved. A
*shielded* worker ignores those signals. It ends when its loader says so, or when its rank has gone.

This is the one module that uses the private interfaces of the loaders and of `multiprocessing`.
`shield.py` has the code that runs in the workers.
"""

import functools
import gc
import inspect
import multiprocessing
import operator
import os
import signal
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from anyshard.run.shield import END_SIGNAL, shield_at_start, shield_between_tasks
from anyshard.run.signals import STOP_SIGNALS

# Each loader's module, its class that owns workers, and the attribute with their task queues.
_ITERATORS = (
    ("torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter", "_index_queues"),
    (
        "torchdata.stateful_dataloader.stateful_dataloader",
        "_StatefulMultiProcessingDataLoaderIter",
        "_index_queues",
    ),
    ("paddle.io.dataloader.dataloader_iter", "_DataLoaderIterMultiProcess", "_indices_queues"),
)
_WORKER_MODULES = (  # with the function that a worker runs
    "torch.utils.data._utils.worker",
    "torchdata.stateful_dataloader.worker",
    "paddle.io.dataloader.worker",
)
_LOST = 255  # the exit code that `multiprocessing` gives the children of a dead fork server

_open: set["WorkerShield"] = set()
_shielded: weakref.WeakSet[BaseProcess] = weakref.WeakSet()
os.register_at_fork(after_in_child=_open.clear)


class WorkerShield:
    """Shields the workers that run now, and all that start before `close`, each for its life."""

    def __init__(self, seconds: float = 10) -> None:
        """Waits up to `seconds` for running workers, which first finish the tasks they have."""
        _wrap_process_start()
        _open.add(self)
        try:
            waiting, deadline = _shield_running(), time.monotonic() + seconds
            while any(map(_is_exposed, waiting)) and time.monotonic() < deadline:
                time.sleep(0.005)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        _open.discard(self)


class RemoteCall:
    """Calls a function in the process that unpickles it."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._call


class BlockingName(str):
    """A process's name that blocks the signals in the process that unpickles it.

    A fork server's child does not inherit the rank's signal mask. Its name is the first thing that
    it reads, before the imports that can take seconds.
    """

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        block = RemoteCall(signal.pthread_sigmask, signal.SIG_BLOCK, STOP_SIGNALS)
        return operator.getitem, ((str(self), block), 0)


def _shield_running() -> list[BaseProcess]:
    """Send the shield to each worker that lacks it, as a task. Returns those workers."""
    running = filter(_is_standard, multiprocessing.active_children())
    children = {child for child in running if child not in _shielded}
    if not children:
        return []
    workers = []
    for worker, tasks in _find_workers(children):
        with suppress(ValueError):  # the loader has closed the queue
            tasks.put(RemoteCall(shield_between_tasks))
            _adopt(worker)
            workers.append(worker)
    return workers


def _find_workers(children: set[BaseProcess]) -> Iterator[tuple[BaseProcess, Any]]:
    """Those of `children` that are workers, with their queues. Only their iterators know them."""
    loaded = ((getattr(sys.modules.get(m), name, None), queues) for m, name, queues in _ITERATORS)
    queues_of = {sub: queues for kind, queues in loaded if kind for sub in _with_subclasses(kind)}
    # An object refers to its class. Not `gc.get_objects`: it would hold the tuples that other
    # threads are building, and they would raise SystemError.
    classes = [*queues_of, *set(map(type, children))]
    objects = gc.get_referrers(*classes)
    if {id(child) for child in children}.difference(map(id, objects)):
        gc.unfreeze()  # the program's `gc.freeze` hides them
        objects = gc.get_referrers(*classes)
        gc.freeze()
    for found in objects:
        if (queues := queues_of.get(type(found))) is not None:
            fields = vars(found)  # another thread may still be filling them
            pairs = zip(fields.get("_workers", ()), fields.get(queues, ()), strict=False)
            yield from ((worker, tasks) for worker, tasks in pairs if worker in children)


def _with_subclasses(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = kind.__subclasses__()
    for subclass in subclasses:
        yield from _with_subclasses(subclass)


def _is_standard(process: Any) -> bool:
    """Whether `multiprocessing` itself starts and ends a process. Loky, for one, has other ways."""
    return getattr(process, "_start_method", "") in (None, "fork", "spawn", "forkserver")


@functools.cache
def _wrap_process_start() -> None:
    """Once: no loader has a hook for the start of its workers."""
    start = BaseProcess.start

    @functools.wraps(start)
    def start_or_shield(process: BaseProcess) -> None:
        if _open and (position := _init_fn_position(process)) is not None:
            _start_shielded(process, position, start)
        else:
            start(process)

    BaseProcess.start = start_or_shield  # type: ignore[assignment, method-assign]


def _init_fn_position(process: Any) -> int | None:
    """Where a worker's arguments have its `worker_init_fn`. None for any other process."""
    target = getattr(process, "_target", None)
    if getattr(target, "__module__", None) not in _WORKER_MODULES or not _is_standard(process):
        return None
    names = list(inspect.signature(process._target).parameters)[: len(process._args)]
    return names.index("init_fn") if "init_fn" in names else None


def _start_shielded(worker: Any, position: int, start: Callable[[BaseProcess], None]) -> None:
    """Start a worker with the signals blocked, until its `worker_init_fn` has shielded it."""
    args = list(worker._args)
    args[position] = functools.partial(shield_at_start, args[position])
    worker._args = tuple(args)
    if (worker._start_method or multiprocessing.get_start_method()) == "forkserver":
        # Not by our own mask, which a new server would pass on to all its children.
        name, worker.name = worker.name, BlockingName(worker.name)
        start(worker)
        worker.name = name
    else:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            start(worker)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
    _adopt(worker)


def _adopt(worker: Any) -> None:
    """Change how `multiprocessing` ends a worker, and how it tells that one has ended."""
    _shielded.add(worker)
    popen: Any = weakref.proxy(worker._popen)  # a cycle would keep its pipes open for longer
    popen.terminate = lambda: popen._send_signal(END_SIGNAL)
    if popen.method == "forkserver":
        popen.poll = functools.partial(_poll_without_server, popen)


def _poll_without_server(popen: Any, flag: int = os.WNOHANG) -> int | None:
    """A worker's exit code, or None while it runs, also after the signal has killed its server."""
    if popen.returncode is None and popen.__class__.poll(popen, flag) == _LOST:
        popen.returncode = None if _status(popen.pid) else _LOST
    code: int | None = popen.returncode
    return code


def _is_exposed(worker: BaseProcess) -> bool:
    """Whether a worker runs, and has yet to install a handler for `END_SIGNAL`."""
    status = _status(worker.pid)
    if "SigCgt" not in status:
        return False
    handled = int(status["SigCgt"], 16) | int(status["SigIgn"], 16)
    return not handled & (1 << (END_SIGNAL - 1))


def _status(pid: int | None) -> dict[str, str]:
    """What Linux says of a process. Empty once it has ended."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    except (FileNotFoundError, ProcessLookupError):
        return {}
    status = {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}
    return {} if status["State"].startswith("Z") else status
