"""The Booster's save and load calls, on anyshard's engine."""

import io
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

import anyshard
from anyshard.errors import log
from anyshard.integrations._packages import extra
from anyshard.run import separate
from anyshard.run.saving import save_with
from anyshard.run.trainer_options import trainer_options
from anyshard.run.trainers import PathSaver, is_foreign

with extra("colossalai"):
    import torch
    import torch.distributed as dist

    from anyshard.integrations.colossalai import models
    from anyshard.integrations.colossalai.layout_calls import LayoutCalls, Path

_SAME_TP_SIZE = (
    "ColossalAI's own loader reads %s. The moments of fused layers are right only if it was saved "
    "under this tp_size, which its files do not record"
)

_UNFIT = {
    "overlap": "the model is saved without the optimizer whose step could wait for the copy",
    "fast": "the program names the folders that it loads, so it would not look in the tier",
}

# The saves in the background, by path. One Booster may load what another is still writing.
_in_flight: dict[str, PathSaver] = {}


class CheckpointIO(LayoutCalls):
    """Replaces a Booster's `checkpoint_io`. It gathers nothing, and resumes under any plugin.

    Every rank must make each call, but for those of the scheduler. Each save makes a folder, also
    with `shard=False`. The arguments that choose ColossalAI's file layout or tune its loader have
    no effect. Loads also read what ColossalAI itself has saved.

    Args:
        checkpoint_options: A dict with any of `Checkpointer`'s `compress`, `omit`, `memory`,
            `replicas`, `timeout` and `on_save`.

    Example:
        booster.checkpoint_io = CheckpointIO()
        booster.save_model(model, "run/model", use_async=True)
        booster.save_optimizer(optimizer, "run/optimizer", use_async=True)
        booster.checkpoint_io.wait()
    """

    def __init__(self, *, checkpoint_options: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self._options = trainer_options(checkpoint_options, unfit=_UNFIT)
        self._timeout = self._options.timeout
        # A saver for each model and optimizer, so that none waits for another's files.
        self._savers: WeakKeyDictionary[Any, PathSaver] = WeakKeyDictionary()
        self._models: WeakKeyDictionary[torch.nn.Module, None] = WeakKeyDictionary()  # in order

    def save_model(
        self,
        model: Any,
        checkpoint: Path,
        shard: bool = False,
        gather_dtensor: bool = True,
        prefix: str | None = None,
        size_per_shard: int = 1024,
        use_safetensors: bool = False,
        use_async: bool = False,
    ) -> None:
        """Collective: save the weights, with their masters. Training may go on when it returns."""
        self._models[model] = None
        state = separate.model_state(model)
        self._save(model, state, checkpoint, _call("save_model", prefix), use_async)

    def save_optimizer(
        self,
        optimizer: Any,
        checkpoint: Path,
        shard: bool = False,
        gather_dtensor: bool = True,
        prefix: str | None = None,
        size_per_shard: int = 1024,
        use_async: bool = False,
    ) -> None:
        """Collective: save the optimizer's state and loss scale, by its parameters' names."""
        find_model = partial(self._model_of, optimizer)
        state = separate.optimizer_state(optimizer, find_model, timeout=self._timeout)
        self._save(optimizer, state, checkpoint, _call("save_optimizer", prefix), use_async)

    def _save(
        self, owner: Any, state: Mapping[str, Any], checkpoint: Path, call: str, use_async: bool
    ) -> None:
        path = separate.absolute(checkpoint)
        for other, saver in list(_in_flight.items()):
            if other == path or saver is self._savers.get(owner):
                _in_flight.pop(other).wait()
        assets = separate.claim(path, call, self._timeout)
        if use_async:
            saver = self._savers.setdefault(owner, PathSaver(self._options))
            saver.save(path, separate.step_in(path), state, assets=assets)
            _in_flight[path] = saver
        else:
            save_with(self._options, path, state, assets=assets)

    def load_model(
        self,
        model: Any,
        checkpoint: Path,
        strict: bool = True,
        low_cpu_mem_mode: bool = True,
        num_threads: int = 1,
    ) -> Any:
        """Collective: load the weights and masters. As ColossalAI does, it casts to their dtype."""
        self.wait()
        self._models[model] = None
        path, rename = separate.checkpoint_at(checkpoint, self._timeout), models.lora_names(model)
        state = {"model": model}
        anyshard.load(path, state, strict=strict, cast=True, rename=rename, timeout=self._timeout)
        return model

    def load_optimizer(
        self,
        optimizer: Any,
        checkpoint: Path,
        prefix: str | None = None,
        low_cpu_mem_mode: bool = True,
        num_threads: int = 1,
    ) -> None:
        """Collective: load the optimizer's state. The weights and masters stay as they are."""
        self.wait()
        own, path = models.own_loader(optimizer, self._timeout), os.fspath(checkpoint)
        if own is not None and separate.on_any_rank(is_foreign(path), self._timeout):
            if dist.get_rank() == 0:
                log.warning(_SAME_TP_SIZE, path)
            own.load_optimizer(optimizer, path)
            return
        find_model, whole = partial(self._model_of, optimizer), models.original_groups(optimizer)
        state = separate.optimizer_state(optimizer, find_model, whole, timeout=self._timeout)
        anyshard.load(checkpoint, state, cast=True, timeout=self._timeout)

    def _model_of(self, optimizer: Any) -> torch.nn.Module:
        model = models.model_of(optimizer, self._models)
        self._models[model] = None
        return model

    def save_lr_scheduler(self, lr_scheduler: Any, checkpoint: Path) -> None:
        """Rank 0 writes ColossalAI's own small file, which suits every plugin, atomically."""
        # A save into the same folder could take the file for another tool's checkpoint.
        if saver := _in_flight.pop(os.path.dirname(separate.absolute(checkpoint)), None):
            saver.wait()
        if not dist.is_initialized() or dist.get_rank() == 0:
            torch.save(lr_scheduler.state_dict(), file := io.BytesIO())
            separate.write_file(checkpoint, file.getvalue())

    def load_lr_scheduler(self, lr_scheduler: Any, checkpoint: Path) -> None:
        """Read that file, without running any code from it."""
        file = io.BytesIO(separate.read_file(checkpoint))
        with torch.serialization.safe_globals(_numpy_numbers()):
            state = torch.load(file, weights_only=True)
        lr_scheduler.load_state_dict(state)

    def save_lora_as_pretrained(
        self,
        model: Any,
        checkpoint: Path,
        use_safetensors: bool = False,
        state_dict: dict[str, Any] | None = None,
    ) -> None:
        """Collective: save the adapter, as a folder that `PeftModel.from_pretrained` opens."""
        if (adapted := models.peft_model(model)) is None:
            raise anyshard.CheckpointError("the model has no LoRA adapters; call enable_lora first")
        if state_dict is None:
            assets = separate.claim(checkpoint, "save_lora_as_pretrained", self._timeout)
            options = replace(self._options, omit=None)  # PEFT needs the weights themselves
            save_with(options, checkpoint, {"model": model}, only="trainable", assets=assets)
        elif not dist.is_initialized() or dist.get_rank() == 0:  # the caller has gathered it
            adapted.save_pretrained(checkpoint, use_safetensors, state_dict=state_dict)

    def wait(self) -> None:
        """Block until this process's background saves are durable. Raises if one has failed."""
        with ExitStack() as waits:  # all are waited for, even if one has failed
            while _in_flight:
                waits.callback(_in_flight.popitem()[1].wait)

    def _sync_io(self) -> None:
        """What programs written for ColossalAI call to wait."""
        self.wait()

    def __del__(self) -> None:
        """Nothing to do: the interpreter waits for saves in the background."""


def _numpy_numbers() -> list[Any]:
    """What torch must allow to read a rate that numpy computed, and does not allow yet."""
    dtypes = [type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64")]
    needed = [np.float64(0).__reduce__()[0], np.dtype, *dtypes]
    return [one for one in needed if one not in torch.serialization.get_safe_globals()]


def _call(name: str, prefix: str | None) -> str:
    """ColossalAI keeps saves with different prefixes side by side. Ours must not replace them."""
    return f"{name}(prefix={prefix!r})" if prefix else name
