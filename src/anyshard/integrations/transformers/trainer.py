"""A transformers `Trainer` that saves in the background and resumes under any layout."""

import dataclasses
import os
import tempfile
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from anyshard import RNG, load
from anyshard.errors import CorruptCheckpointError, log, printable
from anyshard.integrations import _trainers as trainers
from anyshard.integrations._generators import States, assign, states_of
from anyshard.integrations._packages import extra, require_methods
from anyshard.run.assets import Assets
from anyshard.run.introspect import adapter_tensors, global_generators
from anyshard.run.trainers import PathSaver, is_foreign, step_path

with extra("transformers"):
    import transformers
    from transformers.trainer_callback import ExportableState, TrainerCallback

    from anyshard.integrations._prepared import Resumable, make_resumable
    from anyshard.integrations.transformers.preemption import stopping_on_signals


_Stock: Any = transformers.Trainer
require_methods(
    _Stock,
    {
        "_save_checkpoint": ["model", "trial"],
        "_get_output_dir": ["trial"],
        "_push_from_checkpoint": ["checkpoint_folder"],
        "_prepare_for_training": ["max_steps", "train_dataloader", "resume_from_checkpoint"],
        "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
        "_load_rng_state": ["checkpoint"],
        "_load_scaler": ["checkpoint"],
        "_load_best_model": [],
        "_finalize_training": ["trial", "num_train_samples", "start_time"],
        "get_resumed_dataloader": ["dataloader", "num_batches"],
    },
    tested="transformers==5.27.1",
)


@dataclasses.dataclass
class _TrainCall:
    """What lasts for one call of `train`."""

    saver: PathSaver = dataclasses.field(default_factory=PathSaver)
    assets: dict[str, bytes] | None = None
    loader: Resumable | None = None
    contents: list[str] | None = None  # the keys in the checkpoint resumed from, if it is ours
    deferred: bool = False  # that checkpoint is loaded whole, once everything is wrapped
    generators: States = dataclasses.field(default_factory=dict)  # loaded, and not yet in use


class Trainer(_Stock):  # type: ignore[misc]
    """Replaces `transformers.Trainer`: saves in the background, and resumes under any layout.

    It takes the same arguments. It is also a mixin: `class Mine(SFTTrainer, Trainer): pass`.

    Example:
        >>> from anyshard.integrations.transformers import Trainer
        >>> trainer = Trainer(model=model, args=TrainingArguments("run"), train_dataset=data)
        >>> trainer.train(resume_from_checkpoint=True)
    """

    @cached_property
    def _anyshard(self) -> _TrainCall:
        return _TrainCall()

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if self.args.push_to_hub and "checkpoint" in self.args.hub_strategy.value:
            raise ValueError(
                "anyshard's Trainer does not push checkpoint folders to the Hub. Set hub_strategy "
                "to 'every_save' or 'end'"
            )
        paths = trainers.resume_candidates(resume_from_checkpoint, self.args.output_dir)
        for path in paths[:-1]:
            try:
                return self._train_from(path, args, kwargs)
            except _DamagedAtResume as error:
                log.warning("passed over %s: %s", printable(path), error)
        return self._train_from(paths[-1] if paths else None, args, kwargs)

    def _train_from(self, path: str | None, args: Any, kwargs: Any) -> Any:
        run = self._anyshard = _TrainCall()
        run.saver.resumed = path
        try:
            if path is not None and not is_foreign(path):
                run.contents, run.deferred = _resuming(trainers.saved_keys, path), True
            with stopping_on_signals(self):
                return super().train(path, *args, **kwargs)
        finally:
            del self._anyshard
            run.saver.close()

    def _checkpointed_state(self) -> dict[str, Any]:
        state = {"model": self.model_wrapped, "optimizer": self.optimizer, "rng": RNG()}
        state |= {"scheduler": self.lr_scheduler, "scaler": self.accelerator.scaler}
        state["data"] = self._anyshard.loader
        return {key: value for key, value in state.items() if value is not None}

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        run, args = self._anyshard, self.args
        run.saver.wait()
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        root, step = self._get_output_dir(trial=trial), self.state.global_step
        path = step_path(root, step)
        if self.state.best_global_step:
            best = step_path(root, self.state.best_global_step)
            if best == path or os.path.exists(best):
                self.state.best_model_checkpoint = best
        model_only = {"model": self.model_wrapped}
        state = model_only if args.save_only_model else self._checkpointed_state()
        only, assets = _selection(self.model), self._checkpointed_files()
        trainers.save_step(self, run.saver, root, state, only=only, assets=assets)
        if trainers.needs_the_files_now(self, TrainerCallback):
            run.saver.wait()
        if args.push_to_hub and args.hub_strategy.value == "every_save":
            # Our file names differ at each save, and would pile up in the repository.
            self.save_model(_internal_call=True)
            with tempfile.TemporaryDirectory() as nothing_to_copy:
                self._push_from_checkpoint(nothing_to_copy)

    def _checkpointed_files(self) -> dict[str, bytes]:
        run = self._anyshard
        if not self.args.should_save:
            return {}
        if run.assets is None:
            tokenizer = self.processing_class
            if tokenizer is None:
                tokenizer = getattr(self.data_collator, "tokenizer", None)
            run.assets = Assets(None if tokenizer is None else [tokenizer]).read()
            run.assets |= trainers.arguments_file(self)
        exported: dict[str, list[Any]] = {}
        for callback in [*self.callback_handler.callbacks, self.control]:
            if isinstance(callback, ExportableState):
                exported.setdefault(type(callback).__name__, []).append(callback.state())
        for name, states in exported.items():
            self.state.stateful_callbacks[name] = states if len(states) > 1 else states[0]
        return run.assets | trainers.state_file(self)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if is_foreign(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        elif not self._anyshard.deferred:
            state = {"model": self.model_wrapped if model is None else model}
            load(resume_from_checkpoint, state, only=_selection(self.model))

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> Any:
        run, path = self._anyshard, resume_from_checkpoint
        # The stock Trainer cannot shard the state that it saved unsharded.
        unsharded = path is not None and os.path.isfile(os.path.join(path, "optimizer.pt"))
        reshard = unsharded and (self.is_fsdp_enabled or self.is_deepspeed_enabled)
        stock = None if reshard or run.contents is not None else path
        model, loader = super()._prepare_for_training(max_steps, train_dataloader, stock)
        run.deferred = False
        make_resumable(loader)
        run.loader = loader if isinstance(loader, Resumable) else None
        if path is not None and stock is None:
            self._load_checkpointed_state(path)
        if not self.args.save_only_model:
            state = self._checkpointed_state()
            trainers.prepare_saves(self, run.saver, state, _selection(self.model))
        return model, loader

    def _load_checkpointed_state(self, path: str) -> None:
        run = self._anyshard
        keys = run.contents or ["model", "optimizer", "scheduler"]
        state = {key: value for key, value in self._checkpointed_state().items() if key in keys}
        _resuming(partial(load, state=state, only=_selection(self.model)), path)
        if run.contents is None and self.accelerator.scaler is not None:
            self._load_scaler(path)
        if "optimizer" not in state:
            log.warning("%s holds only the model, so the optimizer starts afresh", printable(path))
        if "rng" in state:
            run.generators = states_of(global_generators())
        if run.loader is not None:
            run.loader.position.resuming = False  # the Trainer decides how much to skip

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        run = self._anyshard
        if run.loader is None or run.loader is not dataloader:
            return super().get_resumed_dataloader(dataloader, num_batches)
        if run.loader.position.batches not in (0, num_batches):
            trainers.warn_of_another_batch_size()
        run.loader.seek(num_batches)
        if run.contents is not None:
            # Earlier than the Trainer would, so that a random collator continues its stream too.
            self._load_rng_state(None)
        return dataloader

    def _load_rng_state(self, checkpoint: str | None) -> None:
        run = self._anyshard
        if run.contents is None:
            super()._load_rng_state(checkpoint)
        assign(global_generators(), run.generators)
        run.generators = {}

    def _finalize_training(self, trial: Any, num_train_samples: int, start_time: float) -> Any:
        self._anyshard.saver.wait()
        return super()._finalize_training(trial, num_train_samples, start_time)

    def _load_best_model(self) -> None:
        path = self.state.best_model_checkpoint
        if is_foreign(path):
            super()._load_best_model()
        else:
            self._load_from_checkpoint(path)


class _DamagedAtResume(CorruptCheckpointError):
    """Damage found before any step was trained, so an older checkpoint can take its place."""


def _resuming(read: Callable[[str], Any], path: str) -> Any:
    try:
        return read(path)
    except CorruptCheckpointError as error:
        raise _DamagedAtResume(str(error)) from error


def _selection(model: Any) -> Callable[[str], bool] | None:
    """As in the stock Trainer, a PEFT model's frozen base is left out."""
    return adapter_tensors(model).__contains__ if getattr(model, "peft_config", None) else None
