"""Page-aligned memory, as direct I/O and pinning need."""

import mmap
import sys
from contextlib import suppress

import numpy as np

from anyshard.format.dtypes import Array

PAGE = 4096
HUGE_PAGE = 2 << 20

_HUGEPAGE, _WIPEONFORK = 14, 18  # the mmap module lacks the second


def allocate(size: int) -> Array:
    """Bytes that go back to the system when dropped, and cost nothing until they are touched."""
    # A large buffer starts at a huge page. Small pages lie scattered in memory, so direct I/O
    # takes a segment for each, which made reads from a virtual disk three times slower.
    alignment = HUGE_PAGE if size >= HUGE_PAGE else 1
    memory = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Huge pages make the first touch several times cheaper. Left in a forked DataLoader worker,
    # the buffer would be copied page by page at the next save.
    if sys.platform == "linux":
        for advice in (_HUGEPAGE, _WIPEONFORK):
            with suppress(OSError):
                memory.madvise(advice)
    array = np.frombuffer(memory, np.uint8)
    return array[-address(array) % alignment :][:size]


def address(array: Array) -> int:
    """Where in memory the array's first element is."""
    return int(array.__array_interface__["data"][0])
