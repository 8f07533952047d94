"""The methods that replace a Paddle Trainer's saving and resuming."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

from anyshard import load, offload
from anyshard.errors import CheckpointError, CorruptCheckpointError, log, printable
from anyshard.integrations import _trainers as trainers
from anyshard.integrations._paddle import adapters
from anyshard.integrations._paddle.randomness import Randomness
from anyshard.run.assets import Assets
from anyshard.run.trainers import is_foreign_anywhere, step_path

_LOOP_ARGUMENTS = [
    *("args", "model", "train_dataloader", "len_dataloader", "max_steps", "num_train_epochs"),
    *("num_update_steps_per_epoch", "num_train_samples", "resume_from_checkpoint"),
    "ignore_keys_for_eval",
]
OVERRIDDEN = {
    "train": ["resume_from_checkpoint", "ignore_keys_for_eval"],
    "_inner_training_loop": _LOOP_ARGUMENTS,
    "_save_checkpoint": ["model", "metrics"],
    "_load_from_checkpoint": ["resume_from_checkpoint"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_rng_state": ["checkpoint"],
}

_Stock: Any = object  # the stock Trainer, which follows this class among a Trainer's bases


@dataclass
class _PaddleTrainCall(trainers.TrainCall):
    """What lasts for one call of `train`."""

    candidates: list[str] = field(default_factory=list)  # to load once everything is wrapped
    resume: Any = None  # `resume_from_checkpoint`, as the user gave it
    randomness: Randomness = field(default_factory=Randomness)
    stock_generators: str | None = None  # the stock checkpoint to take them from
    loads_best: bool = False  # `load_best_model_at_end`, as the user set it
    offloaded: bool = False


class PaddleCheckpoints(_Stock):  # type: ignore[misc]
    """A mixin for the stock Trainer of PaddleNLP or of PaddleFormers.

    The stock Trainer loads weights before it shards the model. Here it wraps a fresh model, and
    one load then fills each rank's shards of everything, just before the training loop.

    Attributes:
        checkpoint_options: `Checkpointer`'s options by name, and `root` for where checkpoints go
            in place of `output_dir`. A mixin that takes no further keywords can set it instead.
        _callback_base: The library's `TrainerCallback`.
        _offload_argument: The option that keeps the optimizer's state in host memory.
        _stock_state_files: The names that the library gives its state file, if not ours.
        _refused_arguments: Options that save or resume behind the overridden methods' backs.
    """

    checkpoint_options: Mapping[str, Any] | None = None
    _callback_base: ClassVar[Any]
    _offload_argument: ClassVar[str]
    _stock_state_files: ClassVar[tuple[str, ...]] = ()
    _refused_arguments: ClassVar[tuple[str, ...]] = ("enable_auto_parallel", "pdc_download_ckpt")

    def __init__(
        self, *args: Any, checkpoint_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        if checkpoint_options is not None:
            self.checkpoint_options = checkpoint_options
        self._new_train_call()  # so that a wrong option shows now

    @cached_property
    def _anyshard(self) -> _PaddleTrainCall:
        return self._new_train_call()

    def _new_train_call(self) -> _PaddleTrainCall:
        unfit = {}
        if getattr(self.args, self._offload_argument, False):
            unfit["overlap"] = (
                f"`{self._offload_argument}` moves the optimizer's state between steps"
            )
        if any(
            type(c).__name__ == "FP8QuantWeightCallback" for c in self.callback_handler.callbacks
        ):
            unfit["overlap"] = "FP8QuantWeightCallback frees and moves weights between steps"
        return _PaddleTrainCall.of(self, unfit)

    def _anyshard_loads(self, path: str) -> bool:
        """Collective: whether anyshard loads this checkpoint, and not the stock Trainer."""
        return not is_foreign_anywhere(path)

    @contextmanager
    def _stock_state_folder(self, path: str, state: Mapping[str, Any]) -> Iterator[str]:
        """A folder from which the stock training loop can read this checkpoint's `TrainerState`."""
        with trainers.state_folder(path, state) as folder:
            yield folder

    def train(
        self, resume_from_checkpoint: Any = None, ignore_keys_for_eval: list[str] | None = None
    ) -> Any:
        args = self.args
        self._check_arguments()
        run = self._anyshard = self._new_train_call()
        run.resume, run.loads_best = resume_from_checkpoint, args.load_best_model_at_end
        try:
            paths = trainers.resume_candidates(self, run.resume, run, *self._stock_state_files)
            run.warn_of_bypassed_methods()
            stock = paths[0] if paths and not self._anyshard_loads(paths[0]) else None
            run.candidates, run.stock_generators = [] if stock else paths, stock
            with self._anyshard_callbacks():
                return super().train(stock, ignore_keys_for_eval)
        finally:
            del self._anyshard
            args.load_best_model_at_end = run.loads_best
            run.saver.close()

    def _check_arguments(self) -> None:
        """Refuse now what would otherwise fail only at the first save."""
        for name in self._refused_arguments:
            if getattr(self.args, name, None):
                raise ValueError(
                    f"anyshard's Trainer does not support `{name}`. Turn that off, or use the "
                    "stock Trainer"
                )
        if "offload" in (option.value for option in self.args.sharding):
            raise ValueError(
                "anyshard's Trainer does not support `offload` in `sharding`. Set "
                f"`{self._offload_argument}` instead"
            )

    @contextmanager
    def _anyshard_callbacks(self) -> Iterator[None]:
        """Act before the user's callbacks at the end of training, and after them otherwise."""
        with trainers.own_callbacks(self, self._callback_base, _barrier) as (first, last):
            first.on_train_end = lambda *_, **__: self._end_training()
            last.on_train_begin = lambda *_, **__: self._withhold_best_model()
            last.on_epoch_begin = lambda *_, **__: self._anyshard.randomness.begin_epoch()
            yield

    def _inner_training_loop(self, *arguments: Any) -> Any:
        run, given = self._anyshard, dict(zip(_LOOP_ARGUMENTS, arguments, strict=True))
        run.randomness.streaming = given["len_dataloader"] is None
        self._checkpointed_files()  # read now, while the arguments are as the user set them
        if getattr(self.model_wrapped, "_sharding_comm_overlap", False):
            # Until this, which its first step would do, a pipeline's optimizer is not divided.
            self.model_wrapped.register_sharding_comm_overlap_hook(self.optimizer)
        if getattr(self.args, self._offload_argument, False):
            self._take_over_offloading()
        path = self._resume_newest(given["num_update_steps_per_epoch"]) if run.candidates else None
        if not self.args.ignore_save_lr_and_optim:
            only = adapters.selection(self.model, self.model_wrapped)
            trainers.prepare_saves(self, run.saver, self._checkpointed_state(), only)
        if path is None:
            return super()._inner_training_loop(*arguments)
        run.resume_subclasses(self, path)
        saved = {} if self.args.ignore_load_lr_and_optim else _trainer_state(path)
        if saved.get("global_step", 0) >= given["max_steps"]:
            given["num_train_epochs"] = 0  # the stock loop would train one more step
        with self._stock_state_folder(path, saved) as folder:
            given["resume_from_checkpoint"] = folder
            return super()._inner_training_loop(*given.values())

    def _take_over_offloading(self) -> None:
        """Under the stock Trainer's offloading, a load would bring all the state to the device."""
        try:
            offload(self.optimizer)
            self._anyshard.offloaded = True
        except CheckpointError as error:
            log.warning("the stock Trainer will offload the optimizer, since %s", error)

    def _resume_newest(self, steps_in_epoch: int) -> str:
        """Collective: load the first candidate that is whole, and return its path."""
        path, *older = self._anyshard.candidates
        while True:
            try:
                self._resume(path, steps_in_epoch)
                self._anyshard.saver.resumed = path
                return path
            except CorruptCheckpointError as error:
                if not older or not self._anyshard_loads(older[0]):
                    raise trainers.cannot_resume(error, self._anyshard.resume) from None
                log.warning("passed over %s: %s", printable(path), error)
                path = older.pop(0)

    def _resume(self, path: str, steps_in_epoch: int) -> None:
        run, args, stock = self._anyshard, self.args, is_foreign_anywhere(path)
        if args.ignore_load_lr_and_optim:
            self._load_from_checkpoint(path)
            return
        state = self._checkpointed_state()
        if stock:
            for key in run.randomness.state():
                del state[key]
        if _has_weights_alone(path, stock):
            raise CheckpointError(
                f"{printable(path)} was saved with ignore_save_lr_and_optim, so it holds no "
                "optimizer. Set ignore_load_lr_and_optim to start from its weights"
            )
        saved = _trainer_state(path)
        self._load_state(path, state)
        step = saved["global_step"]
        if stock:
            run.stock_generators = path
        else:
            mid_epoch = step % steps_in_epoch != 0 and not args.ignore_data_skip
            run.randomness.loaded(mid_epoch)
        batch = args.train_batch_size * args.gradient_accumulation_steps * args.dataset_world_size
        if saved.get("consumed_samples", 0) not in (0, step * batch) and not args.ignore_data_skip:
            trainers.warn_of_another_batch_size()

    def _load_state(self, path: str, state: dict[str, Any]) -> None:
        only = adapters.selection(self.model, self.model_wrapped)
        load(path, state, only=only, timeout=self._anyshard.saver.options.timeout)
        adapters.keep_loaded_adapters(self.model)

    def _load_from_checkpoint(self, resume_from_checkpoint: Any = None) -> None:
        paths = trainers.resume_candidates(
            self, resume_from_checkpoint, self._anyshard, *self._stock_state_files
        )
        if not paths:
            return
        if self._anyshard_loads(paths[0]):
            self._load_state(paths[0], {"model": self.model_wrapped})
        else:
            super()._load_from_checkpoint(paths[0])

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or checkpoint != self._anyshard.loaded:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(self._anyshard.stock_generators)
        self._anyshard.randomness.resume()

    def _checkpointed_state(self) -> dict[str, Any]:
        state = {"model": self.model_wrapped, "optimizer": self.optimizer}
        if self.lr_scheduler is not None:
            state["scheduler"] = self.lr_scheduler
        if self.do_grad_scaling:
            state["scaler"] = self.scaler
        return state | self._anyshard.randomness.state()

    def _checkpointed_files(self) -> dict[str, bytes]:
        run = self._anyshard
        if not self.args.should_save:
            return {}
        if run.assets is None:
            processors = (self.tokenizer, getattr(self, "processing_class", None))
            run.assets = Assets([p for p in processors if p is not None]).read()
            run.assets |= trainers.arguments_file(self)
        return run.assets | trainers.state_file(self)

    def _save_checkpoint(self, model: Any, metrics: dict[str, float] | None = None) -> None:
        run, args = self._anyshard, self.args
        self.runtime_timer.start("checkpoint saving time")
        run.wait()
        run.log_reports(self)
        if metrics is not None and args.metric_for_best_model is not None:
            self._track_best(metrics)
        model_only = {"model": self.model_wrapped}
        trainers.save_step(
            self,
            run,
            run.root,
            model_only if args.ignore_save_lr_and_optim else self._checkpointed_state(),
            only=adapters.selection(self.model, self.model_wrapped),
            assets=self._checkpointed_files(),
            metrics=metrics,
            callback_base=self._callback_base,
        )
        self.runtime_timer.stop()

    def _track_best(self, metrics: dict[str, float]) -> None:
        args, state = self.args, self.state
        value = metrics["eval_" + args.metric_for_best_model.removeprefix("eval_")]
        if state.best_metric is not None and state.best_model_checkpoint is not None:
            better = (
                value > state.best_metric if args.greater_is_better else value < state.best_metric
            )
            if not better:
                return
        state.best_metric = value
        state.best_model_checkpoint = step_path(self._anyshard.root, state.global_step)
        self._withhold_best_model(is_ours=True)

    def _withhold_best_model(self, is_ours: bool = False) -> None:
        """The stock loop loads the best model inline, and only its argument can stop that."""
        best = self.state.best_model_checkpoint
        if self._anyshard.loads_best and (is_ours or (best and self._anyshard_loads(best))):
            self.args.load_best_model_at_end = False

    def _end_training(self) -> None:
        run = self._anyshard
        run.finish(self)
        run.log_reports(self)
        if run.loads_best and not self.args.load_best_model_at_end:
            self.args.load_best_model_at_end = True
            self._load_state(self.state.best_model_checkpoint, {"model": self.model_wrapped})


def _has_weights_alone(path: str, stock: bool) -> bool:
    """Collective: whether the checkpoint was saved with `ignore_save_lr_and_optim`."""
    if not stock:
        return "optimizer" not in trainers.saved_keys(path)
    folder = Path(path)
    if not (folder / trainers.TRAINER_STATE).exists():  # it is unfinished, which the caller reports
        return False
    return not any(folder.glob("optimizer*")) and not any(folder.glob("scheduler*"))


def _trainer_state(path: str) -> dict[str, Any]:
    cure = "Use another checkpoint, or set ignore_load_lr_and_optim to start from its weights"
    return trainers.saved_state(path, cure)


def _barrier() -> None:
    distributed = import_module("paddle.distributed")
    if distributed.get_world_size() > 1:
        distributed.barrier()
