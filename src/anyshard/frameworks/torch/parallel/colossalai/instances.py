"""Finds the program's boosted models and optimizers.

ColossalAI leaves no mark on what it takes over. So an unwrapped module cannot tell that it has
masters, which would undo a load at the next step, and only the garbage collector can find them.
"""

import gc
import sys
import sysconfig
from collections.abc import Iterator
from typing import Any
from weakref import ref

INTERFACE = "colossalai.interface"
_COUNTS_INSTANCES = not sysconfig.get_config_var("Py_GIL_DISABLED")

# The reference counts of the wrappers' classes at the last search, and what it found.
_last: tuple[list[int], list[ref[Any]]] = [], []


def wrappers() -> list[Any]:
    """Every live `ModelWrapper` and `OptimizerWrapper`.

    A search walks the whole heap, so it is repeated only if an instance has come or gone. Each
    holds a reference to its class, so the classes' reference counts show that.
    """
    global _last
    if (interface := sys.modules.get(INTERFACE)) is None:
        return []
    kinds = [*_family(interface.ModelWrapper), *_family(interface.OptimizerWrapper)]
    counts = list(map(sys.getrefcount, kinds))
    found = [reference() for reference in _last[1]]
    if not _COUNTS_INSTANCES or counts != _last[0] or any(one is None for one in found):
        earlier = {id(one): one for one in found if one is not None}  # they may be frozen by now
        found = list((earlier | {id(one): one for one in _search(kinds)}).values())
        _last = counts, [ref(one) for one in found]
    return found


def _family(kind: Any) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _family(subclass)


def _search(kinds: list[type]) -> list[Any]:
    found = [one for one in gc.get_referrers(*kinds) if type(one) in kinds]
    if found or not gc.get_freeze_count():
        return found
    gc.unfreeze()  # the collector does not look at what the program has frozen
    try:
        return _search(kinds)
    finally:
        gc.freeze()
