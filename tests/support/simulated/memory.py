"""The device's caching allocator, and which host memory is pinned."""

import ctypes
import mmap
import threading
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from support.simulated import streams

_STALE = 0xD7  # what new memory holds


@dataclass
class Usage:
    """Bytes in live tensors on the device."""

    now: int = 0
    peak: int = 0

    def add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)

    def reset_peak(self):
        self.peak = self.now


USAGE = Usage()


@dataclass(eq=False)
class _Block:
    """Device memory. It belongs to the stream that allocated it, and is never given up."""

    memory: np.ndarray
    users: set = field(default_factory=set)  # the streams named by `record_stream`
    busy_until: list = field(default_factory=list)  # once it is free: each user's position

    def is_idle(self):
        return all(stream.done >= position for stream, position in self.busy_until)


_blocks = {}  # by address
_free = defaultdict(list)  # by stream and size


def storage_at(address, size, device):
    return torch._C._construct_storage_from_data_pointer(address, torch.device(device), size)


def allocate(size):
    """A storage. As in torch, a stream reuses its memory at once, whatever others have queued."""
    rounded = size + -size % 512 or 512
    with streams.LOCK:
        pool = _free[streams.current(), rounded]
        block = next((block for block in pool[::-1] if block.is_idle()), None)
        if block is None:
            block = _Block(np.full(rounded, _STALE, np.uint8))
            _blocks[block.memory.ctypes.data] = block
        else:
            pool.remove(block)
        USAGE.add(rounded)
    storage = storage_at(block.memory.ctypes.data, size, "sim:0")
    weakref.finalize(storage, _release, block, pool).atexit = False
    return storage


def _release(block, pool):
    with streams.LOCK:
        block.busy_until, block.users = [(user, user.queued) for user in block.users], set()
        pool.append(block)
        USAGE.add(-len(block.memory))


def record_stream(tensor, stream):
    _blocks[tensor.untyped_storage().data_ptr()].users.add(stream)


_pinned = {}  # sizes, by address


def is_pinned(tensor):
    address = tensor.untyped_storage().data_ptr()
    return any(start <= address < start + size for start, size in _pinned.copy().items())


def pinned_like(tensor):
    streams.forbid_during_capture("allocating pinned memory")
    memory = np.full(tensor.nbytes, _STALE, np.uint8)
    _pinned[memory.ctypes.data] = len(memory)
    weakref.finalize(memory, _pinned.pop, memory.ctypes.data).atexit = False
    return torch.from_numpy(memory).view(tensor.dtype).view(tensor.shape)


class Pin(NamedTuple):
    """A call that pinned memory in place."""

    size: int
    thread: str
    was_touched: bool  # every page was in memory


class Runtime:
    """What anyshard uses of `torch.cuda.cudart()`."""

    def __init__(self):
        self.pins, self.status = [], 0  # tests set a `status` to make pinning fail

    def cudaHostRegister(self, address, size, flags):
        streams.forbid_during_capture("cudaHostRegister")
        pages = (ctypes.c_ubyte * -(-size // mmap.PAGESIZE))()
        assert not ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(size), pages)
        self.pins.append(Pin(size, threading.current_thread().name, all(p & 1 for p in pages)))
        if not self.status:
            _pinned[address] = size
        return self.status

    def cudaHostUnregister(self, address):
        del _pinned[address]
        return 0


RUNTIME = Runtime()
