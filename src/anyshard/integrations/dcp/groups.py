"""The saver of each process group, which lasts from call to call."""

import os
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from anyshard.errors import CheckpointError
from anyshard.run.fqns import FqnSaver

# By the default process group, so that destroying it frees the buffers; then by the ranks.
_by_job: WeakKeyDictionary[Any, dict[tuple[int, ...], FqnSaver]] = WeakKeyDictionary()
_alone = [FqnSaver(alone=True)]


def is_alone(no_dist: bool) -> bool:
    return no_dist or not dist.is_initialized()


def saver_for(group: Any, no_dist: bool) -> FqnSaver:
    if is_alone(no_dist):
        return _alone[0]
    if isinstance(group, int):  # what `new_group` gives to ranks outside it
        raise CheckpointError(f"rank {dist.get_rank()} is not a member of `process_group`")
    if dist.group.WORLD not in _by_job:
        wait_for_saves()
        _by_job.clear()  # a model may still refer to a destroyed group
    savers = _by_job.setdefault(dist.group.WORLD, {})
    ranks = tuple(dist.get_process_group_ranks(group or dist.group.WORLD))
    if ranks not in savers:
        savers[ranks] = FqnSaver(alone=False)
    return savers[ranks]


def wait_for_saves() -> None:
    """Wait for this process's saves in flight."""
    for saver in [*_alone, *(one for job in list(_by_job.values()) for one in job.values())]:
        saver.wait()


def _forget() -> None:
    """A forked child has none of its parent's threads or connections."""
    _by_job.clear()
    _alone[0] = FqnSaver(alone=True)


os.register_at_fork(after_in_child=_forget)
