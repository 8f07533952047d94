"""Watches which threads make the staging buffer."""

import threading
from contextlib import contextmanager
from unittest import mock

from anyshard.engine.save.snapshot import StagingBuffer

WARMUP = "anyshard-warmup"


@contextmanager
def allocating_threads():
    """Gives a list that receives a thread's name for each new buffer."""
    names, buffers, reserve = [], [], StagingBuffer.reserve

    def noting(*arguments):
        memory = reserve(*arguments)
        if not any(memory is known for known in buffers):
            buffers.append(memory)
            names.append(threading.current_thread().name)
        return memory

    with mock.patch.object(StagingBuffer, "reserve", noting):
        yield names
