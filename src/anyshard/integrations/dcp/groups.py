"""What lasts from call to call: the saver of each process group, and the saves in flight.

As in DCP, calls with different process groups are independent, even if those have the same ranks.
So threads may make them at the same time, and in another order on each rank.
"""

import os
import threading
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from anyshard.errors import CheckpointError
from anyshard.frameworks.torch import private
from anyshard.frameworks.torch.communicator import communicator_of
from anyshard.integrations.dcp.arguments import PathLike
from anyshard.run.background import BackgroundTask
from anyshard.run.fqns import FqnSaver, Ranks


class _Process:
    """This process's savers and saves. `lock` guards the rest, and is never held in a wait."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.alone = FqnSaver()
        # By the default process group, so that destroying it frees the buffers; then by name.
        self.by_job: WeakKeyDictionary[Any, dict[str, FqnSaver]] = WeakKeyDictionary()
        self.saves: WeakKeyDictionary[BackgroundTask, str] = WeakKeyDictionary()  # their paths


_process = _Process()


def ranks_of(group: Any, no_dist: bool) -> Ranks:
    """The ranks of a call, which wait for each other as long as the group's collectives would."""
    if _is_alone(no_dist):
        return Ranks()
    group = _member_of(group)
    communicator = partial(communicator_of, group, channel=f"dcp/{group.group_name}")
    timeout = private.group_timeout(group)
    return Ranks(communicator) if timeout is None else Ranks(communicator, timeout.total_seconds())


def saver_for(group: Any, no_dist: bool) -> FqnSaver:
    if _is_alone(no_dist):
        return _process.alone
    name = _member_of(group).group_name
    with _process.lock:
        if dist.group.WORLD not in _process.by_job:
            _process.by_job.clear()  # a model may still refer to a destroyed group
        savers = _process.by_job.setdefault(dist.group.WORLD, {})
        if name not in savers:
            for other in savers.values():  # some programs make a new group for every save
                other.free_buffer()
            savers[name] = FqnSaver()
        return savers[name]


def note_save(task: BackgroundTask, path: PathLike) -> None:
    with _process.lock:
        _process.saves[task] = os.path.normpath(path)


def wait_for_saves(to: PathLike | None = None) -> None:
    """Wait for this process's saves in flight, whatever their group; or just those `to` a path."""
    with _process.lock:
        saves = list(_process.saves.items())
    for task, path in saves:
        if to is None or path == os.path.normpath(to):
            task.exception()  # not `wait`: its callbacks may be what has called us


def _is_alone(no_dist: bool) -> bool:
    return no_dist or not dist.is_initialized()


def _member_of(group: Any) -> Any:
    if isinstance(group, int):  # what `new_group` gives to ranks outside it
        raise CheckpointError(f"rank {dist.get_rank()} is not a member of `process_group`")
    return dist.group.WORLD if group is None else group


def _forget() -> None:
    """A forked child has none of its parent's threads or connections."""
    global _process
    _process = _Process()


os.register_at_fork(after_in_child=_forget)
