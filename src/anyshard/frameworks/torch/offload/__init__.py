"""Keeps a torch optimizer's state in host memory or in files, and streams it through the step."""

import os
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from anyshard.engine.shards import LocalShard
from anyshard.frameworks.torch import tensors
from anyshard.frameworks.torch.devices import device_for
from anyshard.frameworks.torch.offload import algorithms, memory
from anyshard.frameworks.torch.offload.hooks import OffloadHooks
from anyshard.frameworks.torch.offload.manager import OffloadManager, parameters
from anyshard.frameworks.torch.offload.views import OffloadedView, streamed
from anyshard.offloading.scratch import Scratch, Space
from anyshard.state.frontend import OptimizerView

_attached: WeakKeyDictionary[Any, OffloadHooks] = WeakKeyDictionary()


def _space(optimizer: Any, manager: OffloadManager, to: str | os.PathLike[str]) -> Space:
    current = manager.space
    if to != "cpu":
        same = isinstance(current, Scratch) and current.folder == Path(to).expanduser().absolute()
        return current if current is not None and same else Scratch(manager.readers, to)
    if type(current) is Space:
        return current
    devices = (memory.local(parameter).device for parameter in parameters(optimizer))
    gpu = next((device for device in devices if device.type == "cuda"), None)
    return (
        Space(manager.readers) if gpu is None else Space(manager.readers, device_for(gpu).allocate)
    )


def offload(optimizer: Any, to: str | os.PathLike[str], master_weights: bool) -> None:
    algorithms.check_supported(optimizer)
    manager = _attached[optimizer].manager if optimizer in _attached else OffloadManager()
    space = _space(optimizer, manager, to)
    manager.readers.wait()
    if optimizer not in _attached:  # first, since only a streamed step can use state that moved
        _attached[optimizer] = OffloadHooks(optimizer, manager)
    before = manager.space, manager.wants_masters
    manager.space, manager.wants_masters = space, manager.wants_masters or master_weights
    try:
        manager.migrate(optimizer)
    except BaseException:
        manager.space, manager.wants_masters = before[0], before[1] or bool(manager.masters)
        raise


def reload(optimizer: Any) -> None:
    if optimizer not in _attached:
        return
    manager = _attached[optimizer].manager
    manager.check_intact()
    manager.readers.wait()
    before, manager.space = manager.space, None
    try:
        manager.migrate(optimizer)
    except BaseException:  # it does not fit: the next step moves back what has come
        manager.space = before
        raise
    if not manager.wants_masters:  # masters still need our step
        _attached.pop(optimizer).remove()


def view(optimizer: Any, inner: OptimizerView) -> OptimizerView:
    if optimizer not in _attached:
        return inner
    return OffloadedView(optimizer, _attached[optimizer].manager, inner)


def master_of(parameter: Any) -> LocalShard | None:
    """Laid out as the parameter's own memory is."""
    for optimizer, hooks in _attached.items() if _attached else ():
        manager = hooks.manager
        if manager.lacks_master(optimizer, parameter):
            manager.readers.wait()
            manager.migrate(optimizer)
        if parameter in manager.masters:
            master = manager.current_master(parameter)
            return streamed(manager, tensors.local_of(master, "a master weight"))
    return None
