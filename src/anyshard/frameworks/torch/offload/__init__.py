"""Keeps a torch optimizer's state in host memory or in files, and streams it through the step."""

import os
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from anyshard.engine.shards import LocalShard
from anyshard.frameworks.torch import tensors
from anyshard.frameworks.torch.devices import device_for
from anyshard.frameworks.torch.offload import algorithms, stored
from anyshard.frameworks.torch.offload.hooks import Hooks
from anyshard.frameworks.torch.offload.keeper import Keeper, parameters
from anyshard.frameworks.torch.offload.views import OffloadedView, streamed
from anyshard.offloading.scratch import Scratch, Space
from anyshard.state.frontend import OptimizerView

_attached: WeakKeyDictionary[Any, Hooks] = WeakKeyDictionary()


def _space(optimizer: Any, keeper: Keeper, to: str | os.PathLike[str]) -> Space:
    current = keeper.space
    if to != "cpu":
        same = isinstance(current, Scratch) and current.folder == Path(to).expanduser().absolute()
        return current if current is not None and same else Scratch(keeper.readers, to)
    if type(current) is Space:
        return current
    devices = (stored.local(parameter).device for parameter in parameters(optimizer))
    gpu = next((device for device in devices if device.type == "cuda"), None)
    return Space(keeper.readers) if gpu is None else Space(keeper.readers, device_for(gpu).allocate)


def offload(optimizer: Any, to: str | os.PathLike[str], master_weights: bool) -> None:
    algorithms.require_parts(optimizer)
    keeper = _attached[optimizer].keeper if optimizer in _attached else Keeper()
    space = _space(optimizer, keeper, to)
    keeper.readers.wait()
    if optimizer not in _attached:  # first, since only a streamed step can use state that moved
        _attached[optimizer] = Hooks(optimizer, keeper)
    before = keeper.space, keeper.wants_masters
    keeper.space, keeper.wants_masters = space, keeper.wants_masters or master_weights
    try:
        keeper.settle(optimizer)
    except BaseException:
        keeper.space, keeper.wants_masters = before[0], before[1] or bool(keeper.masters)
        raise


def reload(optimizer: Any) -> None:
    if optimizer not in _attached:
        return
    keeper = _attached[optimizer].keeper
    keeper.require_whole()
    keeper.readers.wait()
    before, keeper.space = keeper.space, None
    try:
        keeper.settle(optimizer)
    except BaseException:  # it does not fit: the next step moves back what has come
        keeper.space = before
        raise
    if not keeper.wants_masters:  # masters still need our step
        _attached.pop(optimizer).remove()


def view(optimizer: Any, inner: OptimizerView) -> OptimizerView:
    if optimizer not in _attached:
        return inner
    return OffloadedView(optimizer, _attached[optimizer].keeper, inner)


def master_of(parameter: Any) -> LocalShard | None:
    """Laid out as the parameter's own memory is."""
    for optimizer, hooks in _attached.items() if _attached else ():
        keeper = hooks.keeper
        if keeper.lacks_master(optimizer, parameter):
            keeper.readers.wait()
            keeper.settle(optimizer)
        if parameter in keeper.masters:
            master = keeper.current_master(parameter)
            return streamed(keeper, tensors.local_of(master, "a master weight"))
    return None
