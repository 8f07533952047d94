"""A transformers `Trainer` that saves in the background and resumes under any layout."""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from functools import cached_property
from typing import Any

from anyshard import RNG, load
from anyshard.errors import CheckpointError, CorruptCheckpointError, log, printable
from anyshard.integrations import _trainers as trainers
from anyshard.integrations._generators import States, assign, states_of
from anyshard.integrations._packages import extra, require_methods
from anyshard.run.assets import Assets
from anyshard.run.introspect import adapter_tensors, global_generators
from anyshard.run.trainer_files import is_weights_only
from anyshard.run.trainer_folders import NOTICES_TO_TRAINER
from anyshard.run.trainers import is_committed, is_foreign, step_path

with extra("transformers"):
    import transformers
    from transformers.trainer_callback import ExportableState, TrainerCallback

    from anyshard.integrations._prepared import Resumable, make_resumable
    from anyshard.integrations.transformers import streams
    from anyshard.integrations.transformers.logs import following_log_level
    from anyshard.integrations.transformers.preemption import stopping_on_signals, was_preempted


_Stock: Any = transformers.Trainer
require_methods(
    _Stock,
    {
        "_save_checkpoint": ["model", "trial"],
        "_get_output_dir": ["trial"],
        "_determine_best_metric": ["metrics", "trial"],
        "_init_training_state": [
            *("max_steps", "num_update_steps_per_epoch", "num_train_epochs"),
            *("resume_from_checkpoint", "trial"),
        ],
        "_push_from_checkpoint": ["checkpoint_folder"],
        "_prepare_for_training": ["max_steps", "train_dataloader", "resume_from_checkpoint"],
        "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
        "_load_optimizer_and_scheduler": ["checkpoint"],
        "_run_epoch": streams.RUN_EPOCH,
        "_load_rng_state": ["checkpoint"],
        "_load_scaler": ["checkpoint"],
        "_load_best_model": [],
        "_finalize_training": ["trial", "num_train_samples", "start_time"],
        "get_resumed_dataloader": ["dataloader", "num_batches"],
    },
    tested="transformers==5.27.1",
)


@dataclasses.dataclass
class _TrainCall(trainers.TrainCall):
    """What lasts for one call of `train`."""

    path: str | None = None  # of the checkpoint to resume from
    remote_best: str | None = None  # its `best_model_checkpoint`, if that is in an object store
    has_resumed: bool = False  # before that, an older checkpoint can take a damaged one's place
    evaluated: tuple[int, Mapping[str, Any]] = (-1, {})  # the last evaluation's step and metrics
    loader: Resumable | None = None
    epochs_ahead: int = 0  # those of a stream without a length, which the Trainer cannot count
    contents: list[str] | None = None  # the keys in the checkpoint resumed from, if it is ours
    deferred: bool = False  # that checkpoint is loaded whole, once everything is wrapped
    generators: States = dataclasses.field(default_factory=dict)  # loaded, and not yet in use


class Trainer(_Stock):  # type: ignore[misc]
    """Replaces `transformers.Trainer`: saves in the background, and resumes under any layout.

    It takes the same arguments, and `checkpoint_options`. It is also a mixin:
    `class Mine(SFTTrainer, Trainer): pass`.

    Attributes:
        checkpoint_options: `Checkpointer`'s options by name, and `root` for where checkpoints go
            in place of `output_dir`. A mixin that takes no further keywords can set it instead.

    Example:
        >>> from anyshard.integrations.transformers import Trainer
        >>> trainer = Trainer(model=model, args=TrainingArguments("run"), train_dataset=data)
        >>> trainer.train(resume_from_checkpoint="auto")
    """

    checkpoint_options: Mapping[str, Any] | None = None

    def __init__(
        self, *args: Any, checkpoint_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        if checkpoint_options is not None:
            self.checkpoint_options = checkpoint_options
        self._new_train_call()  # so that a wrong option shows now

    @cached_property
    def _anyshard(self) -> _TrainCall:
        return self._new_train_call()

    def _new_train_call(self) -> _TrainCall:
        reason = _changes_weights_between_steps(self)
        return _TrainCall.of(self, unfit={"overlap": reason} if reason else {})

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if self.args.push_to_hub and "checkpoint" in self.args.hub_strategy.value:
            raise ValueError(
                "anyshard's Trainer does not push checkpoint folders to the Hub. Set hub_strategy "
                "to 'every_save' or 'end'"
            )
        with following_log_level():
            with closing((run := self._new_train_call()).saver):
                path, *older = trainers.resume_candidates(self, resume_from_checkpoint, run) or [""]
            run.warn_of_bypassed_methods()
            while True:
                run = self._new_train_call()
                try:
                    return self._train_from(run, path or None, args, kwargs)
                except CorruptCheckpointError as error:
                    if run.has_resumed:
                        raise
                    if not older:
                        raise trainers.cannot_resume(error, resume_from_checkpoint) from None
                    log.warning("passed over %s: %s", printable(path), error)
                    path = older.pop(0)

    def _train_from(self, run: _TrainCall, path: str | None, args: Any, kwargs: Any) -> Any:
        self._anyshard = run
        run.path = run.saver.resumed = path
        try:
            with ExitStack() as stack:
                folder = None if path is None else stack.enter_context(self._open_for_resume(path))
                barrier = self.accelerator.wait_for_everyone
                stack.enter_context(trainers.own_callbacks(self, TrainerCallback, barrier))
                stack.enter_context(stopping_on_signals(self))
                stack.enter_context(streams.noting_divisions(self.accelerator))
                return super().train(folder, *args, **kwargs)
        finally:
            del self._anyshard
            run.saver.close()

    def _open_for_resume(self, path: str) -> AbstractContextManager[str]:
        """Collective. Gives the folder to pass to the stock `train`."""
        run = self._anyshard
        if not is_foreign(path):
            run.contents, run.deferred = trainers.saved_keys(path), True
        elif not os.path.exists(path):
            raise CheckpointError(
                f"{printable(path)} is the stock Trainer's checkpoint, which resumes only from a "
                "local folder. Copy it to one, and give that path"
            )
        state = trainers.saved_state(path)
        best = state.get("best_model_checkpoint")
        if best is None or os.path.isdir(best) or not is_committed(best):
            return trainers.state_folder(path, state)
        run.remote_best = best  # the stock Trainer would say that it is gone
        return trainers.state_folder(None, state | {"best_model_checkpoint": None})

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> Any:
        place = super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, trial
        )
        if self._anyshard.remote_best is not None:
            self.state.best_model_checkpoint = self._anyshard.remote_best
        if self.state.global_step >= max_steps:  # the stock loop would train one more step
            return num_train_epochs, 0
        return place

    def _determine_best_metric(self, metrics: dict[str, float], trial: Any) -> Any:
        self._anyshard.evaluated = self.state.global_step, metrics
        return super()._determine_best_metric(metrics, trial)

    def _checkpoint_root(self, trial: Any) -> str:
        """The trials of a hyperparameter search each have a folder in the root."""
        folder, root = str(self._get_output_dir(trial=trial)), self._anyshard.root
        if (self.checkpoint_options or {}).get("root") is None:
            return folder
        below = os.path.relpath(folder, self.args.output_dir)
        return root if below == "." else os.path.join(root, below)

    def _checkpointed_state(self) -> dict[str, Any]:
        state = {"model": self.model_wrapped, "optimizer": self.optimizer, "rng": RNG()}
        state |= {"scheduler": self.lr_scheduler, "scaler": self.accelerator.scaler}
        state["data"] = self._anyshard.loader
        return {key: value for key, value in state.items() if value is not None}

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        run, args = self._anyshard, self.args
        run.wait()
        if self.state.log_history:  # an `on_log` may expect that
            run.log_reports(self)
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        root, step = self._checkpoint_root(trial), self.state.global_step
        path = step_path(root, step)
        if self.state.best_global_step:
            best = step_path(root, self.state.best_global_step)
            is_known = best in (path, self.state.best_model_checkpoint)
            if is_known or os.path.exists(best) or is_committed(best):
                self.state.best_model_checkpoint = best
        model_only = {"model": self.model_wrapped}
        state = model_only if args.save_only_model else self._checkpointed_state()
        only, assets = _selection(self.model), self._checkpointed_files()
        if assets and not args.save_only_model:
            assets |= NOTICES_TO_TRAINER
        metrics = run.evaluated[1] if run.evaluated[0] == step else None
        trainers.save_step(
            self,
            run,
            root,
            state,
            only=only,
            assets=assets,
            metrics=metrics,
            callback_base=TrainerCallback,
        )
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
        if self._anyshard.deferred:
            return
        if is_foreign(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            state = {"model": self.model_wrapped if model is None else model}
            load(resume_from_checkpoint, state, only=_selection(self.model))

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> Any:
        run = self._anyshard
        path = resume_from_checkpoint if run.contents is None else run.path
        # The stock Trainer cannot shard the state that it saved unsharded.
        unsharded = path is not None and os.path.isfile(os.path.join(path, "optimizer.pt"))
        reshard = unsharded and (self.is_fsdp_enabled or self.is_deepspeed_enabled)
        stock = None if reshard or run.contents is not None else path
        model, loader = super()._prepare_for_training(max_steps, train_dataloader, stock)
        self._new_train_call()  # checks the options against the optimizer, which exists only now
        run.deferred = False
        make_resumable(loader)
        run.loader = loader if isinstance(loader, Resumable) else None
        if path is not None:
            streams.resume_without_position(self, loader, path, run.contents)
        if path is not None and stock is None:
            self._load_checkpointed_state(path)
            run.resume_subclasses(self, path)
        run.has_resumed = True
        if not self.args.save_only_model:
            state = self._checkpointed_state()
            trainers.prepare_saves(self, run.saver, state, _selection(self.model))
        return model, loader

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint != self._anyshard.loaded:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_checkpointed_state(self, path: str) -> None:
        run = self._anyshard
        keys = run.contents or ["model", "optimizer", "scheduler"]
        state = {key: value for key, value in self._checkpointed_state().items() if key in keys}
        if streams.starts_over(self, run.loader):
            state.pop("data", None)
        load(path, state, only=_selection(self.model), timeout=run.saver.options.timeout)
        if run.contents is None and self.accelerator.scaler is not None:
            self._load_scaler(path)
        if "optimizer" not in state:
            log.warning("%s holds only the model, so the optimizer starts afresh", printable(path))
        if "rng" in state:
            run.generators = states_of(global_generators())
        if run.loader is not None:
            run.loader.position.resuming = False  # the Trainer decides how much to skip

    def _run_epoch(self, *args: Any, **kwargs: Any) -> Any:
        run, given = self._anyshard, dict(zip(streams.RUN_EPOCH, args, strict=False)) | kwargs
        if given["epoch"] == given["epochs_trained"]:
            run.epochs_ahead = streams.epochs_ahead(run.loader, given["epoch"])
        given["epoch"] += run.epochs_ahead
        given["epochs_trained"] += run.epochs_ahead
        return super()._run_epoch(**given)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        run = self._anyshard
        if run.loader is None or run.loader is not dataloader:
            return super().get_resumed_dataloader(dataloader, num_batches)
        if not streams.continue_from_position(run.loader):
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
        run, args, best = self._anyshard, self.args, self.state.best_model_checkpoint
        run.finish(self)
        # Under a limit of 1 the stock Trainer now deletes all but the best, in `output_dir`.
        limit, args.save_total_limit = args.save_total_limit, None
        try:
            output = super()._finalize_training(trial, num_train_samples, start_time)
        finally:
            args.save_total_limit = limit
        if limit == 1 and args.should_save and best and run.saved and not was_preempted(self):
            if _can_take_the_place_of(best, run.saved):
                run.saver.delete(run.saved, is_first_rank=True)
        return output

    def _load_best_model(self) -> None:
        path = self.state.best_model_checkpoint
        if is_foreign(path):
            super()._load_best_model()
        else:
            self._load_from_checkpoint(path)


def _can_take_the_place_of(best: str, last: str) -> bool:
    """Whether the run still has a checkpoint to resume from if the last is deleted."""
    is_beside = best != last and os.path.dirname(best) == os.path.dirname(last)
    return is_beside and not is_weights_only(best)


def _changes_weights_between_steps(trainer: Any) -> str | None:
    """Why the weights would change under an overlapped copy, if they would."""
    name = getattr(trainer.args.optim, "value", trainer.args.optim)
    if "lomo" in name or "layerwise" in name:
        return f"optim={name!r} updates the weights during the backward pass"
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # under Accelerate's
    kind = (trainer.optimizer_cls_and_kwargs or [optimizer])[0]
    if "schedule_free" in name or callable(getattr(kind, "eval", None)):
        return "a schedule-free optimizer changes the weights whenever the Trainer evaluates"
    return None


def _selection(model: Any) -> Callable[[str], bool] | None:
    """As in the stock Trainer, a PEFT model's frozen base is left out."""
    return adapter_tensors(model).__contains__ if getattr(model, "peft_config", None) else None
