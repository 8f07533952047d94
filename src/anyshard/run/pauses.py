"""Keeps Python's cycle collector out of our way."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """Turn the collector off for a block.

    Describing a state makes many short-lived objects and no cycles. Each full collection that
    they would set off walks the framework's whole heap, which takes longer than the save blocks.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
