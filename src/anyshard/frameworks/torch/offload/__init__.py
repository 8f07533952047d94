"""Keeps a torch optimizer's state in host memory or in files, and streams it through the step.

The optimizer stays the user's object, and its state stays in `optimizer.state`, as CPU tensors over
the memory of an offload backend. An `OffloadManager` (`manager.py`) records that backend and the
fp32 master weights, and `hooks.py` attaches it to the optimizer.

One `optimizer.step()` then goes like this:

1. `hooks.py` lets torch run the step hooks and the closure, and calls `step.py` in place of the
   optimizer's own loop over its parameter groups.
2. `step.py` waits for any save that is still reading the state. It moves in state that is not yet
   in the backend, and allocates what a first step will create, so that a full disk is an error
   before any weight has changed.
3. `buckets.py` divides each group's parameters into buckets of bounded size. It cuts a large
   parameter into segments where that cannot change a bit of the result.
4. For each bucket, `segment.py` presents the weights, gradients and state as plain tensors on the
   device, and `algorithms.py` runs the optimizer's own `step` on just those. Meanwhile
   `prefetcher.py` writes the last bucket's state back, and fetches the next one's.

If the disk fails during 4, the state is partly updated, and steps and saves are refused until a
checkpoint is loaded.

Saves and loads reach the state through `views.py`, where it lies and without a snapshot.
`memory.py` has the tensor helpers that all of these share.
"""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from anyshard.engine.shards import LocalShard
from anyshard.frameworks.torch import parallel
from anyshard.frameworks.torch.offload import algorithms
from anyshard.frameworks.torch.offload.hooks import OffloadHooks
from anyshard.frameworks.torch.offload.manager import OffloadManager, parameters
from anyshard.frameworks.torch.offload.prefetcher import copier_for
from anyshard.frameworks.torch.offload.views import OffloadedOptimizer
from anyshard.frameworks.torch.optimizers import TorchOptimizer
from anyshard.frameworks.torch.optimizers.containers import OptimizerContainer, contents_of
from anyshard.frameworks.torch.tensors import local_of, local_tensor
from anyshard.offloading.backends import Destination, DiskBackend, OffloadBackend, streamed

_attached: WeakKeyDictionary[Any, OffloadHooks] = WeakKeyDictionary()  # by optimizer


def _backend_for(optimizer: Any, manager: OffloadManager, to: Destination) -> OffloadBackend:
    """The present backend if it is at `to`, or else a new one. Host memory may be pinned."""
    if manager.backend is not None and manager.backend.is_at(to):
        return manager.backend
    if to != "cpu":
        return DiskBackend(manager.saves, to)
    for parameter in parameters(optimizer):
        if (device := local_tensor(parameter).device).type not in ("cpu", "meta"):
            copier = copier_for(device, inbound=True)
            copier.begin()  # it pins only on the thread that calls this
            return OffloadBackend(manager.saves, copier)
    return OffloadBackend(manager.saves)


def offload(optimizer: Any, to: Destination, master_weights: bool) -> None:
    """Move the state to host memory ("cpu") or to a folder, and stream it from now on."""
    algorithms.check_supported(optimizer)
    manager = _attached[optimizer].manager if optimizer in _attached else OffloadManager()
    backend = _backend_for(optimizer, manager, to)
    if optimizer not in _attached:  # first, since only a streamed step can use state that moved
        _attached[optimizer] = OffloadHooks(optimizer, manager)
    manager.move_to(optimizer, backend, master_weights)


def reload(optimizer: Any) -> None:
    """Move the state back to the parameters' devices."""
    if optimizer in _attached:
        manager = _attached[optimizer].manager
        manager.check_intact()
        manager.move_to(optimizer, None)
        if not manager.wants_masters:  # masters still need our step
            _attached.pop(optimizer).remove()


def view_of(optimizer: Any) -> TorchOptimizer:
    """A plain optimizer's view for a save or a load, whether it is offloaded or not."""
    if optimizer in _attached:
        return OffloadedOptimizer(optimizer, _attached[optimizer])
    if contents := contents_of(optimizer):
        parts = [parallel.optimizer_view(inner, plain=view_of) for inner in contents]
        return OptimizerContainer(optimizer, contents, parts)
    return TorchOptimizer(optimizer)


def has_masters(tensors: Iterable[Any]) -> bool:
    """Whether `master_of` gives one for any of them."""
    return bool(_attached) and any(master_of(tensor) is not None for tensor in tensors)


def master_of(parameter: Any) -> LocalShard | None:
    """The parameter's master, laid out as its own memory is, if an offloaded optimizer has one."""
    if not _attached:  # every save asks for every parameter, and starting the loop is slow
        return None
    for optimizer, hooks in _attached.items():
        manager = hooks.manager
        if manager.lacks_master(optimizer, parameter):
            manager.saves.wait()
            manager.migrate(optimizer)
        if parameter in manager.masters:
            master = manager.current_master(parameter)
            return streamed(manager.backend, local_of(master, "a master weight"))
    return None
