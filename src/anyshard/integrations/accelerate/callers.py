"""Finds out whether all processes make a call, or only the main one.

Under DDP the stock `save_state` and `load_state` need no other process, and many programs call
them under `if accelerator.is_main_process`. Waiting there for the others would hang.
"""

import time
from collections import Counter
from weakref import WeakKeyDictionary

import torch.distributed as dist

from anyshard.frameworks.torch import private

PATIENCE = 10.0  # the seconds that the main process waits for a first other one
_TOGETHER, _ALONE = "together", "alone"

# For each job, since several accelerators may share its store: how often each call was made.
_counts: WeakKeyDictionary[object, Counter[str]] = WeakKeyDictionary()


def all_are_calling(call: str, is_local_main: bool, timeout: float) -> bool:
    """Every process that makes this call for the nth time gets the same answer.

    The first process that is no host's main one decides that all are, unless the main one has
    given up. Where each host has one process, rank 1 does.
    """
    store, counts = private.default_store(), _counts.setdefault(dist.group.WORLD, Counter())
    counts[call] += 1
    key, proposal = f"anyshard/accelerate/{call}/{counts[call]}", _TOGETHER
    if is_local_main and dist.get_rank() != 1:
        patience = PATIENCE / 10 if counts[f"{call} alone"] else PATIENCE
        deadline = time.monotonic() + (patience if dist.get_rank() == 0 else timeout)
        proposal = _ALONE
        while not store.check([key]) and time.monotonic() < deadline:
            time.sleep(0.005)
    is_together: bool = store.compare_set(key, "", proposal).decode() == _TOGETHER
    counts[f"{call} alone"] += not is_together
    return is_together
