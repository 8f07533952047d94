"""Streams that put off all work until somebody waits for it, and graphs captured on them."""

import threading
from collections import deque
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch

LOCK = threading.RLock()  # of the whole device
_all = []
_thread = threading.local()
_spoilt = []  # the calls that were made while a graph was captured, and must not be


class Stream:
    """A queue of work. A *position* is the number of items queued up to some moment."""

    def __init__(self, device=None):
        self._queue, self.queued, self.done = deque(), 0, 0
        self.graph = None  # while one is captured, it takes the work
        _all.append(self)

    def queue(self, work):
        with LOCK:
            if self.graph is not None:
                self.graph.append(work)
            else:
                self._queue.append(work)
                self.queued += 1

    def run_until(self, position):
        with LOCK:
            while self.done < position:
                self.done += 1
                self._queue.popleft()()

    def wait_stream(self, other):
        self.queue(partial(other.run_until, other.queued))

    def record_event(self):
        return Event(self, self.queued)

    def synchronize(self):
        forbid_during_capture("synchronize")
        self.run_until(self.queued)

    def is_capturing(self):
        return self.graph is not None


class Event(NamedTuple):
    """A position on a stream. Waiting for it runs none of the later work."""

    stream: Stream
    position: int

    def synchronize(self):
        forbid_during_capture("synchronize")
        self.stream.run_until(self.position)


_default = Stream()


def current():
    return getattr(_thread, "stream", _default)


def set_current(stream):
    _thread.stream = stream


@contextmanager
def using(stream):
    before = current()
    set_current(stream)
    try:
        yield
    finally:
        set_current(before)


def synchronize_all():
    """The first stream first, so training overtakes whatever it was not told to wait for."""
    for stream in list(_all):
        stream.synchronize()


def forbid_during_capture(call):
    """As under CUDA, such a call on any thread makes the capture fail."""
    if any(stream.is_capturing() for stream in _all):
        _spoilt.append(f"{call} on {threading.current_thread().name}")


class Graph:
    """Kernels that were captured."""

    def __init__(self):
        self.kernels = []

    def replay(self):
        for kernel in self.kernels:
            current().queue(kernel)


@contextmanager
def capture(graph):
    """Records the block's kernels, and runs none."""
    torch.accelerator.synchronize()
    own = Stream()
    own.graph = graph.kernels
    with using(own):
        yield
    own.graph = None
    assert not _spoilt, f"not permitted while a graph is captured: {_spoilt}"
