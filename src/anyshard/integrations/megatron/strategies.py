"""The save and load strategies. Importing them makes them the defaults for our folders."""

import multiprocessing
import os
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

from anyshard.errors import CheckpointError, printable
from anyshard.integrations._packages import extra, require_methods
from anyshard.integrations.megatron.shards import LocalShards, parallel_sizes
from anyshard.run.megatron import BACKEND, TORCH_DIST, VERSION, begin_save, load_keys, stored_keys
from anyshard.run.trainer_options import state_dict_options
from anyshard.run.trainers import PathSaver

with extra("megatron"):
    import torch
    from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
    from megatron.core.dist_checkpointing.strategies import base
    from megatron.core.dist_checkpointing.strategies.async_utils import AsyncRequest

_TESTED = "megatron-core 0.16.1"
_ARGUMENTS = ("sharded_state_dict", "checkpoint_dir")
_Folder = str | os.PathLike[str]

for _name in ("AsyncSaveShardedStrategy", "LoadShardedStrategy", "register_default_strategy"):
    if not hasattr(base, _name):
        raise ImportError(
            f"anyshard relies on {base.__name__}.{_name}, which the installed version does not "
            f"have. Upgrade anyshard, or install the version it was tested with: {_TESTED}"
        )
require_methods(base.AsyncSaveShardedStrategy, {"async_save": _ARGUMENTS}, _TESTED)
require_methods(
    base.LoadShardedStrategy,
    {"load": _ARGUMENTS, "load_sharded_metadata": ["checkpoint_dir"]},
    _TESTED,
)


class SaveStrategy(base.AsyncSaveShardedStrategy):  # type: ignore[misc]
    """Saves a sharded state dict as an anyshard checkpoint: atomic, with checksums.

    Keep one for the run, since it reuses its plan and its staging buffer. One save is in flight at
    a time, and the next waits for it.

    Args:
        checkpoint_options: A dict with any of `Checkpointer`'s `compress="lossless"`, `memory`,
            `timeout` and `on_save`.

    Example:
        strategy = SaveStrategy()
        dist_checkpointing.save(model.sharded_state_dict(), folder, sharded_strategy=strategy)
    """

    def __init__(self, *, checkpoint_options: Mapping[str, Any] | None = None) -> None:
        super().__init__(BACKEND, VERSION)
        unfit = {"replicas": "Megatron needs a folder that all ranks see"}
        self._saver = PathSaver(state_dict_options(checkpoint_options, unfit))
        self._unfinalized: tuple[str, Future[str]] | None = None  # a folder, and the save to it

    @property
    def can_handle_sharded_objects(self) -> bool:
        return True

    def save(self, sharded_state_dict: Any, checkpoint_dir: _Folder) -> None:
        """Collective: returns once the checkpoint is durable."""
        self._finalize(self._start(sharded_state_dict, checkpoint_dir))

    def async_save(self, sharded_state_dict: Any, checkpoint_dir: _Folder) -> Any:
        """Collective: take a snapshot, and begin to write it. Returns Megatron's `AsyncRequest`.

        Megatron runs a request's function in another process, and finalizes the request when that
        has returned. Our save runs on threads of this one, so the function only waits for it.
        """
        task = self._start(sharded_state_dict, checkpoint_dir)
        receiver, sender = multiprocessing.Pipe(duplex=False)
        # The callback keeps the receiver open, in case the request is dropped.
        task.add_done_callback(lambda _, kept=receiver: sender.send(None))  # type: ignore[misc]
        return AsyncRequest(_wait_for, (receiver, os.getpid()), [partial(self._finalize, task)])

    def _start(self, sharded_state_dict: Any, checkpoint_dir: _Folder) -> Future[str]:
        path = os.fspath(checkpoint_dir)
        last, self._unfinalized = self._unfinalized, None
        if is_busy := last is not None and last[0] == path:
            self._saver.wait()  # or the two would race for `common.pt`

        def describe() -> Any:
            if is_busy:
                raise CheckpointError(
                    f"the last save to {printable(path)} was not finalized before this one began, "
                    "so the folder keeps that one. Finalize it first, or save to another folder"
                )
            return LocalShards(sharded_state_dict, only_main_replicas=True).to_save()

        timeout = self._saver.options.timeout
        state, step, files = begin_save(path, describe, parallel_sizes(), timeout)
        task = self._saver.save(path, step, state, weights=None, assets=files, over_dcp=True)
        self._unfinalized = path, task
        return task

    def _finalize(self, task: Future[str]) -> None:
        """Raises if the save failed, which keeps Megatron from recording it as the latest."""
        if self._unfinalized is not None and self._unfinalized[1] is task:
            self._unfinalized = None
            self._saver.wait()
        task.result()

    def close(self) -> None:
        """Collective: wait for the last save, and free the staging buffer."""
        self._unfinalized = None
        self._saver.close()


def _wait_for(receiver: Connection, rank_process: int) -> None:
    """Until the save has ended, or the rank's process has."""
    parent = multiprocessing.parent_process()
    if parent is not None and parent.pid == rank_process:
        wait([receiver, parent.sentinel])
    else:
        wait([receiver])


class LoadStrategy(base.LoadShardedStrategy):  # type: ignore[misc]
    """Loads a checkpoint that `SaveStrategy` wrote, or Megatron's own `torch_dist` strategy.

    Args:
        cast: Allow conversions that lose precision, such as float32 to bfloat16.

    Example:
        state = dist_checkpointing.load(model.sharded_state_dict(), folder, LoadStrategy())
        model.load_state_dict(state)
    """

    def __init__(self, *, cast: bool = False) -> None:
        super().__init__()
        self._cast = cast

    @property
    def can_handle_sharded_objects(self) -> bool:
        return True

    def check_backend_compatibility(self, loaded_backend: str) -> None:
        if loaded_backend not in (BACKEND, TORCH_DIST):
            raise CheckpointError(
                f"anyshard cannot read Megatron's {printable(loaded_backend)} backend. Load the "
                "checkpoint without a sharded_strategy"
            )

    def check_version_compatibility(self, loaded_version: int) -> None:
        if loaded_version != VERSION:
            raise CheckpointError(
                f"the checkpoint's backend has version {printable(loaded_version)}, and anyshard "
                f"knows only {VERSION}. Upgrade anyshard"
            )

    def load(self, sharded_state_dict: Any, checkpoint_dir: _Folder) -> Any:
        """Collective: fill the tensors in place. Returns the dict with data in place of shards."""
        shards = LocalShards(sharded_state_dict, only_main_replicas=False)
        load_keys(os.fspath(checkpoint_dir), shards.to_load, shards.layout(), self._cast)
        return shards.loaded()

    def load_tensors_metadata(self, checkpoint_dir: _Folder) -> dict[str, Any]:
        """Each key with a `ShardedTensor` for the whole tensor, without data."""
        found = self.load_sharded_metadata(checkpoint_dir)
        return {key: shard for key, shard in found.items() if isinstance(shard, ShardedTensor)}

    def load_sharded_metadata(self, checkpoint_dir: _Folder) -> dict[str, Any]:
        """The same, with the `ShardedObject`s."""
        saved = stored_keys(os.fspath(checkpoint_dir))
        found = {key: ShardedObject.empty_from_unique_key(key) for key in saved.objects}
        for key, (dtype, shape) in saved.tensors.items():
            whole = torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
            found[key] = ShardedTensor.from_rank_offsets(key, whole).without_data()
        return found


# Megatron picks a strategy by the folder's backend where it takes none, as for its common state.
base.register_default_strategy(base.StrategyAction.LOAD_SHARDED, BACKEND, VERSION, LoadStrategy())
base.register_default_strategy(base.StrategyAction.SAVE_SHARDED, BACKEND, VERSION, SaveStrategy())
