"""Importing this makes verl's FSDP engine use anyshard, for which verl has no setting.

verl imports it in each process that has `VERL_USE_EXTERNAL_MODULES` set to this module's name.
"""

import sys
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any
from weakref import WeakSet

from verl.utils.checkpoint import checkpoint_handler, checkpoint_manager
from verl.workers.engine.fsdp import transformer_impl

from anyshard.errors import log, printable
from anyshard.integrations._packages import require_name
from anyshard.integrations.verl import driver, steps
from anyshard.integrations.verl.manager import TESTED, FSDPCheckpointManager

require_name(transformer_impl, "FSDPCheckpointManager", TESTED)
_engine = require_name(transformer_impl, "FSDPEngine", TESTED)
_stock_save = require_name(_engine, "save_checkpoint", TESTED)
_stock_find = require_name(checkpoint_manager, "find_latest_ckpt_path", TESTED)
_handler = require_name(checkpoint_handler, "CheckpointHandler", TESTED)
_stock_init = _handler.__init__
_blocking: WeakSet[Any] = WeakSet()  # engines whose folders are copied right after each save


@wraps(_stock_find)
def _find_latest(*args: Any, **kwargs: Any) -> str | None:
    """The tracker's step, or the newest whole one before it if its save never finished."""
    named: str | None = _stock_find(*args, **kwargs)
    if named is None or (place := steps.place_of(named)) is None:
        return named
    step = steps.newest_finished(place.root, place.step, steps.roles_in(place.root, place.step))
    if step is None or step == place.step:  # with none, the load fails and says why
        return named
    log.warning("passed over %s, whose save never finished or was shrunk", printable(named))
    with suppress(OSError):  # a job that only evaluates may not be allowed to write
        steps.write_tracker(place.root, step)  # or a second kill could leave a mix of two saves
    return str(steps.step_folder(Path(named).parent, step))


@wraps(_stock_save)
def _save(
    self: Any,
    local_path: str | None,
    hdfs_path: str | None = None,
    global_step: int = 0,
    *args: Any,
    **kwargs: Any,
) -> None:
    """The save at the last step blocks, since Ray kills its workers when the trainer returns.

    Without a path it only waits, for `driver`. verl's method would move the model to the GPU.
    """
    if local_path is not None:
        _stock_save(self, local_path, hdfs_path, global_step, *args, **kwargs)
    total = getattr(self.optimizer_config, "total_training_steps", None) or 0
    is_last = local_path is None or 0 < total <= global_step
    manager = self.checkpoint_manager
    if (is_last or self in _blocking) and isinstance(manager, FSDPCheckpointManager):
        manager.wait()


@wraps(_stock_init)
def _init_handler(self: Any, *args: Any, **kwargs: Any) -> None:
    """The SFT trainer must not copy a folder to `default_hdfs_dir` while it is being written."""
    _stock_init(self, *args, **kwargs)
    if self.default_hdfs_dir and self.mode.name == "RAY":  # its engines are in other processes
        log.warning("under Ray, the copies in default_hdfs_dir may be of unfinished saves")
    elif self.default_hdfs_dir:
        _blocking.add(self.engine)


transformer_impl.FSDPCheckpointManager = FSDPCheckpointManager
_engine.save_checkpoint = _save
_handler.__init__ = _init_handler
driver.install()
for _name, _module in list(sys.modules.items()):  # a trainer may have imported the name already
    if _name.startswith("verl.") and vars(_module).get("find_latest_ckpt_path") is _stock_find:
        vars(_module)["find_latest_ckpt_path"] = _find_latest
