"""Importing this makes verl's FSDP engine use anyshard, for which verl has no setting.

verl imports it in each process that has `VERL_USE_EXTERNAL_MODULES` set to this module's name.
"""

import sys
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

from verl.utils.checkpoint import checkpoint_manager
from verl.workers.engine.fsdp import transformer_impl

from anyshard.errors import log, printable
from anyshard.integrations.verl import steps
from anyshard.integrations.verl.manager import TESTED, FSDPCheckpointManager


def _required(owner: Any, name: str) -> Any:
    """Replacing a name that verl no longer uses would silently change nothing."""
    if not hasattr(owner, name):
        raise ImportError(
            f"anyshard relies on {owner.__name__}.{name}, which the installed version does not "
            f"have. Upgrade anyshard, or install the version it was tested with: {TESTED}"
        )
    return getattr(owner, name)


_required(transformer_impl, "FSDPCheckpointManager")
_engine = _required(transformer_impl, "FSDPEngine")
_stock_save = _required(_engine, "save_checkpoint")
_stock_find = _required(checkpoint_manager, "find_latest_ckpt_path")


@wraps(_stock_find)
def _find_latest(*args: Any, **kwargs: Any) -> str | None:
    """The tracker's step, or the newest whole one before it if its save never finished."""
    named: str | None = _stock_find(*args, **kwargs)
    if named is None or (place := steps.place_of(named)) is None:
        return named
    step = steps.newest_finished(place.root, place.step, steps.roles_in(place.root, place.step))
    if step is None or step == place.step:  # with none, the load fails and says why
        return named
    log.warning("passed over %s, whose save never finished", printable(named))
    with suppress(OSError):  # a job that only evaluates may not be allowed to write
        steps.write_tracker(place.root, step)  # or a second kill could leave a mix of two saves
    return str(steps.step_folder(Path(named).parent, step))


@wraps(_stock_save)
def _save(
    self: Any,
    local_path: str,
    hdfs_path: str | None = None,
    global_step: int = 0,
    *args: Any,
    **kwargs: Any,
) -> None:
    """The last save blocks, since Ray kills its workers as soon as the trainer returns."""
    _stock_save(self, local_path, hdfs_path, global_step, *args, **kwargs)
    total = getattr(self.optimizer_config, "total_training_steps", -1)
    # Some trainers take several optimizer steps for each of their own, and count those.
    done = max(global_step, getattr(self.lr_scheduler, "last_epoch", 0))
    if isinstance(self.checkpoint_manager, FSDPCheckpointManager) and 0 < (total or 0) <= done:
        self.checkpoint_manager.wait()


transformer_impl.FSDPCheckpointManager = FSDPCheckpointManager
_engine.save_checkpoint = _save
for _name, _module in list(sys.modules.items()):  # a trainer may have imported the name already
    if _name.startswith("verl.") and vars(_module).get("find_latest_ckpt_path") is _stock_find:
        vars(_module)["find_latest_ckpt_path"] = _find_latest
