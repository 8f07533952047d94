"""What the Trainers of transformers, PaddleNLP and PaddleFormers have in common.

All three keep `checkpoint-STEP` folders in `args.output_dir`, or in the `root` of their
`checkpoint_options`, and have much the same `args`, `state` and callbacks.
"""

import dataclasses
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Self

from anyshard import SaveReport, load
from anyshard.errors import CorruptCheckpointError, StateMismatchError, log, printable, some
from anyshard.integrations._subclasses import Overrides, overrides_of
from anyshard.run import trainer_folders as folders
from anyshard.run.resume import finished_checkpoints
from anyshard.run.retention import over_limit
from anyshard.run.trainer_options import trainer_options
from anyshard.run.trainers import Best, PathSaver, is_foreign, set_aside, small_file, step_path

TRAINER_STATE = "trainer_state.json"

# Loggers with an `on_save` that reads the checkpoint only when this setting is on.
_UPLOAD_SETTINGS = {
    "WandbCallback": "_log_model",
    "MLflowCallback": "_log_artifacts",
    "ClearMLCallback": "_log_model",
    "DVCLiveCallback": "_log_model",
    "SwanLabCallback": "_log_model",
}


# What an evaluation says of itself and not of the model. The times differ between ranks.
_NO_SCORES = ("epoch", "_runtime", "_per_second", "_preparation_time", "num_input_tokens_seen")


@dataclasses.dataclass
class TrainCall:
    """What lasts for one call of `train`."""

    saver: PathSaver
    root: str  # where the checkpoints go
    overrides: Overrides
    assets: dict[str, bytes] | None = None
    loaded: str | None = None  # the folder whose optimizer anyshard has loaded
    reports: list[SaveReport] = dataclasses.field(default_factory=list)  # not yet logged
    saved: str | None = None  # the path of the last save
    edits: folders.CallbackEdits | None = None  # to that checkpoint

    @classmethod
    def of(cls, trainer: Any, unfit: Mapping[str, str] = {}) -> Self:
        """Check the trainer's `checkpoint_options`. `unfit` is as for `trainer_options`."""
        given, overrides = trainer.checkpoint_options, overrides_of(trainer)
        if overrides.reads_files:
            why = f"{type(trainer).__name__} keeps files of its own in `output_dir`'s checkpoints"
            unfit = {**unfit, "root": why, "fast": why}
        options = trainer_options(given, own=["root"], unfit=unfit)
        root = (given or {}).get("root")
        if root is not None and "root" in unfit:
            raise ValueError(f"remove `root` from `checkpoint_options`: {unfit['root']}")
        if not isinstance(root, str | os.PathLike | None) or root == "":
            raise TypeError("`root` in `checkpoint_options` is a folder, or an object store's URL")
        root = os.path.expanduser(trainer.args.output_dir if root is None else root)
        return cls(PathSaver(options, root), root, overrides)

    def warn_of_bypassed_methods(self) -> None:
        if self.overrides.bypassed:
            log.warning(
                "anyshard's Trainer never calls %s, so checkpoints lack what that saves. Write it "
                "in a `_save_checkpoint` that calls super(), and put our Trainer last among the "
                "bases",
                some(self.overrides.bypassed),
            )

    def resume_subclasses(self, trainer: Any, folder: str) -> None:
        """After our load: let the trainer's subclasses read the files that they have written."""
        self.loaded = folder
        if self.overrides.reads_files:
            trainer._load_optimizer_and_scheduler(folder)

    def wait(self) -> None:
        """Wait for the last save. Only here do all ranks surely have the same reports."""
        self.saver.wait()
        self.reports += self.saver.take_reports()

    def hand_to_callbacks(self, trainer: Any) -> None:
        """Wait for the last save, whose files the callbacks may then read or write over."""
        self.saver.wait(for_copy=True)
        self.wait()
        if self.saved is not None and self.edits is None and trainer.args.should_save:
            self.edits = folders.CallbackEdits(self.saved, self.saver.options.timeout)

    def finish(self, trainer: Any) -> None:
        """Collective, at the end of training: make the last save durable in the root."""
        self.saver.flush()
        self.hand_to_callbacks(trainer)

    def record_edits(self) -> None:
        """Call it once the callbacks of all ranks have returned."""
        if self.edits is not None:
            self.edits.record()

    def log_reports(self, trainer: Any) -> None:
        """Give the loggers each report. `log` would also add it to `state.log_history`."""
        state, reports, self.reports = trainer.state, self.reports, []
        for report in reports:
            logs = report.as_metrics() | {"epoch": state.epoch}
            event = ("on_log", trainer.args, state, trainer.control)
            trainer.control = trainer.callback_handler.call_event(*event, logs=logs)


def resume_candidates(trainer: Any, resume: Any, run: TrainCall, *state_files: str) -> list[str]:
    """Collective: the paths that `resume_from_checkpoint` stands for, in the order to try them."""
    if not resume:
        return []
    if is_path(resume):
        path = os.fspath(resume)
        if folders.is_step_folder(path):
            return [path]
        return finished_checkpoints(path, TRAINER_STATE, *state_files) or [path]  # a run's root
    root = run.root
    if paths := run.saver.with_tier(finished_checkpoints(root, TRAINER_STATE, *state_files)):
        return paths
    if resume is True:
        raise ValueError(
            f"No valid checkpoint found in output directory ({printable(root)}). To start afresh "
            'when there is none, pass resume_from_checkpoint="auto"'
        )
    # A run that began without the option `root` has its checkpoints in `output_dir`.
    folders.require_fresh(root, os.path.expanduser(trainer.args.output_dir))
    return []


def is_path(resume: Any) -> bool:
    return resume is not True and resume != "auto"


def cannot_resume(error: CorruptCheckpointError, resume: Any) -> CorruptCheckpointError:
    """The error for the last candidate. It may be what `get_last_checkpoint` found after a kill."""
    cure = '. With resume_from_checkpoint="auto", the newest whole checkpoint is taken'
    return CorruptCheckpointError(f"{error}{cure if is_path(resume) else ''}")


def saved_state(path: str, cure: str = "Use another checkpoint") -> dict[str, Any]:
    """Collective: a checkpoint's `TrainerState`. Without it a stock loop may count from step 0."""
    data, problem = small_file(path, TRAINER_STATE), "it is missing"
    if data is not None:
        try:
            return dict(json.loads(data))
        except (TypeError, ValueError) as error:
            problem = printable(error)
    raise CorruptCheckpointError(
        f"{printable(os.path.join(path, TRAINER_STATE))}, which has the step to resume from, "
        f"cannot be read: {problem}. {cure}"
    )


@contextmanager
def state_folder(path: str | None, state: Mapping[str, Any]) -> Iterator[str]:
    """A local folder from which the stock loop can read a `TrainerState`: `path`, if it will do."""
    if path is not None and os.path.isfile(os.path.join(path, TRAINER_STATE)):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, TRAINER_STATE).write_text(json.dumps(state))
        yield folder


def saved_keys(path: str) -> list[str]:
    """Collective: the keys of the state that `save_step` saved at this path."""
    state: dict[str, Any] = {"contents": []}
    try:
        load(path, state)
    except StateMismatchError:
        raise StateMismatchError(
            f"{printable(path)} is weights only, or was not saved by a Trainer, so no Trainer can "
            "resume from it. Resume another checkpoint, or open this one with from_pretrained to "
            "start a new run from its weights"
        ) from None
    return list(state["contents"])


def prepare_saves(
    trainer: Any, saver: PathSaver, state: Mapping[str, Any], only: Callable[[str], bool] | None
) -> None:
    """Collective, before the first step: make the first save as quick as later ones."""
    strategy = trainer.args.save_strategy
    if getattr(strategy, "value", strategy) != "no":
        saver.prepare(_with_contents(state), only)


def _with_contents(state: Mapping[str, Any]) -> dict[str, Any]:
    return {**state, "contents": list(state)}


def save_step(
    trainer: Any,
    run: TrainCall,
    root: str,
    state: Mapping[str, Any],
    *,
    only: Callable[[str], bool] | None,
    assets: Mapping[str, bytes],
    metrics: Mapping[str, Any] | None,
    callback_base: Any,
) -> None:
    """Collective: start to save the trainer's current step, under its `save_total_limit`.

    `metrics` are those of this step's evaluation, if it had one. It waits for the save if training
    ends here, or if a callback or a subclass may want the files.
    """
    args, step = trainer.args, trainer.state.global_step
    path, replaced = step_path(root, step), None
    run.record_edits()
    writes_files = run.overrides.writes_files  # which may be in the folder already
    if args.should_save and is_foreign(path):
        if not writes_files or folders.has_stock_files(path):
            replaced = set_aside(path)
    elif args.should_save:
        folders.remove_exported_model(path)
    best = os.path.basename(trainer.state.best_model_checkpoint or "")
    is_needed = writes_files or _needs_the_files_now(trainer, callback_base)
    run.saver.save(
        path,
        step,
        _with_contents(state),
        only=only,
        assets=assets,
        retention=partial(over_limit, args.save_total_limit, best),
        over_dcp=writes_files,
        metrics=_scores(metrics or {}),
        best=_best(args),
        durable=is_needed,
    )
    run.saved, run.edits = path, None
    if replaced is not None:
        run.saver.delete(replaced, is_first_rank=True)
    if is_needed:
        run.hand_to_callbacks(trainer)


def _scores(metrics: Mapping[str, Any]) -> dict[str, float]:
    """The numbers among the metrics. `compute_metrics` may also return lists or text."""
    return {
        name: float(value)
        for name, value in metrics.items()
        if isinstance(value, Real) or getattr(value, "ndim", None) == 0
        if not name.endswith(_NO_SCORES)
    }


def _best(args: Any) -> Best | None:
    if args.metric_for_best_model is None:
        return None
    name = "eval_" + args.metric_for_best_model.removeprefix("eval_")
    return Best(name, "max" if args.greater_is_better else "min")


def state_file(trainer: Any) -> dict[str, bytes]:
    fields = dataclasses.asdict(trainer.state)
    text = json.dumps(fields, indent=2, sort_keys=True, default=float) + "\n"
    return {TRAINER_STATE: text.encode()}


def arguments_file(trainer: Any) -> dict[str, bytes]:
    text = json.dumps(trainer.args.to_dict(), indent=2, default=str)
    return {"training_args.json": text.encode()}


def _needs_the_files_now(trainer: Any, callback_base: Any) -> bool:
    """Whether a save must be durable before the trainer goes on."""
    if trainer.control.should_training_stop or not trainer.is_in_train:
        return True
    return any(_reads(callback, callback_base) for callback in trainer.callback_handler.callbacks)


@contextmanager
def own_callbacks(
    trainer: Any, base: Any, barrier: Callable[[], None]
) -> Iterator[tuple[Any, Any]]:
    """Put a callback before the user's and one after them, for one call of `train`.

    They log the reports, and record what the user's have written into a checkpoint.
    """
    run: TrainCall = trainer._anyshard

    def record_edits(*_: Any, **__: Any) -> None:
        if run.saved is not None:
            barrier()  # a callback often writes the same files from every rank
            run.record_edits()

    first, last = base(), base()
    first.on_train_end = lambda *_, **__: run.log_reports(trainer)
    last.on_save = last.on_train_end = record_edits
    last.is_anyshards = True
    handler = trainer.callback_handler
    handler.callbacks = [first, *handler.callbacks, last]
    try:
        yield first, last
    finally:
        handler.callbacks = [c for c in handler.callbacks if c not in (first, last)]


def _reads(callback: Any, base: Any) -> bool:
    """Whether a callback may expect the checkpoint to be on disk when it hears of a save."""
    hook = getattr(callback.on_save, "__func__", callback.on_save)
    if hook is base.on_save or getattr(callback, "is_anyshards", False):
        return False
    owner = getattr(hook, "__qualname__", "").partition(".")[0]
    setting = getattr(callback, _UPLOAD_SETTINGS.get(owner, ""), True)
    return setting != "false" and bool(getattr(setting, "is_enabled", setting))


def warn_of_another_batch_size() -> None:
    log.warning(
        "the total batch size changed, so the Trainer skips or repeats samples of this "
        "epoch. Adjust gradient_accumulation_steps to keep it as it was"
    )
