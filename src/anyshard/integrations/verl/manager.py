"""verl's checkpoint manager for FSDP, saving in the background and resuming on any world size."""

import os
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch.distributed as dist
from transformers.dynamic_module_utils import custom_object_save
from verl.utils.checkpoint import fsdp_checkpoint_manager

from anyshard import RNG, load, save
from anyshard.errors import CheckpointError, CorruptCheckpointError, printable, some
from anyshard.integrations._packages import require_methods
from anyshard.integrations.verl import steps
from anyshard.run.assets import Assets
from anyshard.run.introspect import adapter_tensors
from anyshard.run.trainer_options import trainer_options
from anyshard.run.trainers import PathSaver, is_committed, is_foreign, set_aside

TESTED = "verl==0.9.1"

_Stock: Any = fsdp_checkpoint_manager.FSDPCheckpointManager
require_methods(
    _Stock,
    {
        "save_checkpoint": ["local_path", "hdfs_path", "global_step", "max_ckpt_to_keep"],
        "load_checkpoint": ["local_path", "hdfs_path", "del_local_after_load"],
    },
    tested=TESTED,
)

_CONTENTS = ("model", "optimizer", "extra", "hf_model")
_CONFIGS = ("config.json", "generation_config.json")
_UNFIT = {
    "overlap": "verl may offload the model and the optimizer as soon as a save returns",
    "fast": "verl resumes the step that its tracker names, so it would not look in the tier",
    "replicas": "verl needs a folder that all ranks see",
}
_savers: WeakSet[PathSaver] = WeakSet()  # of all managers in this process


class FSDPCheckpointManager(_Stock):  # type: ignore[misc]
    """Replaces verl's class of this name, under FSDP1 and FSDP2. It takes the same arguments.

    It saves in the background, and resumes on any number of ranks, also from verl's own files.

    Attributes:
        checkpoint_options: A dict with any of `Checkpointer`'s `compress`, `memory`, `timeout` and
            `on_save`. Give it as a keyword, or set it on the class where verl builds the manager.

    Example:
        manager = FSDPCheckpointManager(model, optimizer, scheduler, processing_class=tokenizer)
        manager.save_checkpoint("run/global_step_10/actor", global_step=10, max_ckpt_to_keep=2)
        manager.load_checkpoint("run/global_step_10/actor")
    """

    checkpoint_options: Mapping[str, Any] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.checkpoint_options = kwargs.pop("checkpoint_options", self.checkpoint_options)
        super().__init__(*args, **kwargs)
        for option in ("save_contents", "load_contents"):
            if unknown := [c for c in getattr(self, f"checkpoint_{option}") if c not in _CONTENTS]:
                raise ValueError(
                    f"anyshard does not know {some(unknown)} in {option}. Choose among "
                    f"{', '.join(_CONTENTS)}"
                )
        self._saver = PathSaver(trainer_options(self.checkpoint_options, unfit=_UNFIT))
        self._keep: int | None = None
        self._newest_step = 0
        _savers.add(self._saver)

    def save_checkpoint(
        self,
        local_path: str | None,
        hdfs_path: str | None = None,
        global_step: int = 0,
        max_ckpt_to_keep: int | None = None,
    ) -> None:
        """Collective: copy the state to host memory, and write it in the background.

        The caller may then change or offload the model and the optimizer. An error of the previous
        save is raised here. As in verl, `hdfs_path` is not used.
        """
        if local_path is None:
            return
        path, state = _folder(local_path), self._state("save")
        self.wait()
        self.previous_global_step = global_step
        # Made now, since verl starts afresh if the step that its tracker names has no folder.
        is_replacing, replaced = self._make_folder(path)
        only = None
        if self.should_save_lora_only and self._is_peft:
            only = adapter_tensors(self.model).__contains__
        described = self._described
        assets = {name: data for name, data in described.items() if name not in _CONFIGS}
        if self.should_save_hf_model:
            folder = os.path.join(path, steps.MODEL_FOLDER)
            save(folder, {"model": self.model}, assets=assets, timeout=self._saver.options.timeout)
        else:
            assets |= {f"{steps.MODEL_FOLDER}/{name}": data for name, data in described.items()}
        state["global_step"] = global_step  # also keeps the state from being empty
        task = self._saver.save(path, global_step, state, only=only, assets=assets)
        if replaced is not None:
            self._saver.delete(replaced, is_first_rank=True)
        if self.rank == 0:
            task.add_done_callback(partial(self._register, path, max_ckpt_to_keep))
        if is_replacing:  # after a kill, the old checkpoint would pass for this one
            self.wait()

    def wait(self) -> None:
        """Block until the last save is durable, and raise its error if it failed."""
        self._saver.wait()
        self._prune()

    def load_checkpoint(
        self,
        local_path: str | None,
        hdfs_path: str | None = None,
        del_local_after_load: bool = False,
    ) -> None:
        """Collective: load `load_contents` from a folder of this manager's or of verl's own.

        As in verl, `hdfs_path` is not used, and `del_local_after_load` deletes no local folder.
        """
        if local_path is None:
            return
        path, state = _folder(local_path), self._state("load")
        for saver in list(_savers):
            saver.wait()
        # A save with `save_lora_only` lacks the frozen base.
        only: Callable[[str], bool] | None = _is_lora if self._is_peft else None
        place = steps.place_of(path)
        is_tracked = place is not None and steps.read_tracker(place.root) == place.step
        load_into = partial(load, only=only, timeout=self._saver.options.timeout)
        try:
            if state:
                load_into(path, state)
            if self.should_load_hf_model and not self.should_load_model:
                load_into(os.path.join(path, steps.MODEL_FOLDER), {"model": self.model})
        except CheckpointError as error:
            if place is None or not is_tracked or steps.is_finished(Path(path)):
                raise
            raise CorruptCheckpointError(self._step_back(path, place)) from error

    def _step_back(self, path: str, place: steps.Place) -> str:
        """Have the next start resume the step before an unfinished one. Returns what to say.

        Loading that step here would be wrong: the trainer has its step and its data from this one.
        """
        root, problem = place.root, f"the save of {printable(path)} never finished"
        roles = {place.role} | steps.roles_in(root, place.step)
        older = steps.newest_finished(root, place.step - 1, roles)
        if older is None:
            tracker = printable(root / steps.TRACKER)
            return f"{problem}, and no earlier step is whole. To start afresh, delete {tracker}"
        if self.rank == 0:
            steps.write_tracker(root, older)
        return f"{problem}. {steps.TRACKER} now names step {older}: start again to resume that"

    def _state(self, verb: str) -> dict[str, Any]:
        contents = getattr(self, f"checkpoint_{verb}_contents")
        state = {key: getattr(self, key) for key in ("model", "optimizer") if key in contents}
        if absent := [key for key, value in state.items() if value is None]:
            raise ValueError(f"{verb}_contents has {some(absent)}, but the manager was given none")
        if "optimizer" in state and "model" not in state:
            raise ValueError(
                f"{verb}_contents has optimizer without model, which anyshard needs in order to "
                "name the optimizer's state. Add model"
            )
        if "extra" in contents:
            state["rng"] = RNG()
            if self.lr_scheduler is not None:
                state["scheduler"] = self.lr_scheduler
        return state

    def _make_folder(self, path: str) -> tuple[bool, str | None]:
        """Collective: whether it had a checkpoint, and on rank 0 where another tool's has gone."""
        found: list[Any] = [False]
        replaced = None
        if self.rank == 0:
            try:
                found[0] = is_committed(path)
                if is_foreign(path):
                    found[0], replaced = True, set_aside(path)
                os.makedirs(path, exist_ok=True)
            except OSError as error:
                found[0] = f"cannot save to {printable(path)}: {error.strerror}"
        dist.broadcast_object_list(found, src=0)
        if isinstance(found[0], str):
            raise CheckpointError(found[0])
        return found[0], replaced

    def _register(self, path: str, keep: int | None, task: Future[str]) -> None:
        """On rank 0, once a save has ended."""
        if task.exception() is not None:
            return
        self._keep = keep
        self.previous_saved_paths: list[str] = [p for p in self.previous_saved_paths if p != path]
        self.previous_saved_paths.append(path)
        if (place := steps.place_of(path)) is not None:
            self._newest_step = place.step
            # With this option the PPO trainers leave the tracker to the manager.
            if place.role and self.checkpoint_config and self.checkpoint_config.get("async_save"):
                steps.write_tracker(place.root, place.step)
        self._prune()

    def _prune(self) -> None:
        """Delete this manager's oldest saves, but not one that a restart would still need."""
        if not isinstance(self._keep, int) or self._keep <= 0:
            return
        for path in self.previous_saved_paths[: -self._keep]:
            place = steps.place_of(path)
            if place is None or steps.is_superseded(place, self._newest_step):
                self.previous_saved_paths.remove(path)
                self._saver.delete(path, is_first_rank=True)

    @property
    def _is_peft(self) -> bool:
        return bool(getattr(self.model, "peft_config", None))

    @cached_property
    def _described(self) -> dict[str, bytes]:
        """On rank 0, the files of `huggingface/`: the configs, the tokenizer and custom code."""
        if self.rank != 0:
            return {}
        model: Any = getattr(self.model, "_fsdp_wrapped_module", self.model)
        config = getattr(model, "config", None)
        with tempfile.TemporaryDirectory() as folder:
            if getattr(config, "auto_map", None):
                _save_model_code(model, folder)
            if (generation := getattr(model, "generation_config", None)) is not None:
                # Not `save_pretrained`, which refuses settings that published models have.
                Path(folder, _CONFIGS[1]).write_text(generation.to_json_string())
            return Assets([folder, *filter(_can_save, (config, self.processing_class))]).read()


def _save_model_code(model: Any, folder: str) -> None:
    """Copy the modules that define the model, unless it is one of transformers' own."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    # FSDP2 gives the model a subclass of its own.
    kind = next(k for k in type(base).__mro__ if not k.__module__.startswith("torch.distributed."))
    if not kind.__module__.startswith("transformers."):
        custom_object_save(kind, folder)  # without the config, whose `auto_map` it would change


def _can_save(value: object) -> bool:
    return hasattr(value, "save_pretrained")


def _is_lora(name: str) -> bool:
    return "lora_" in name or ".adapter_" in name


def _folder(local_path: str) -> str:
    if "://" in str(local_path):
        raise ValueError(f"local_path must be a folder, not the URL {printable(local_path)}")
    return os.path.abspath(local_path)
