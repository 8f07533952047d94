"""The checkpoint methods of a Lightning strategy.

A `CheckpointIO` plugin would not do: it runs on one rank, and never sees sharded state.
"""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.states import TrainerFn

from anyshard import RNG, load
from anyshard.errors import CheckpointError, StateMismatchError, log, some
from anyshard.integrations._generators import States, assign, states_of
from anyshard.integrations.lightning import callbacks, data, hooks, metrics, options, streams
from anyshard.run.introspect import global_generators, is_plain, model_tensors, tensor_forms
from anyshard.run.named_runs import NOTICE_TO_LIGHTNING, reserve
from anyshard.run.separate import names_only
from anyshard.run.trainers import PathSaver, is_foreign, set_aside
from anyshard.run.workers import WorkerShield

_Strategy: Any = Strategy
_SETTINGS = ("hyper_parameters", "datamodule_hyper_parameters")
_CONVERTING = ("16-true", "bf16-true", "64-true")  # precisions that change the model's dtype


class _LightningState:
    """Lightning's own dict. On another number of ranks all take rank 0's, as they would there."""

    def __init__(self, contents: Any = None, owners: Sequence[Any] = ()) -> None:
        """A load finds the classes of the dataclasses and enums in it through its `owners`."""
        self.contents, self.owners = contents, owners

    def state_dict(self) -> Any:
        return self.contents

    def load_state_dict(self, state: Any) -> None:
        self.contents = state

    def load_rank_state_dicts(self, states: Sequence[Any]) -> None:
        self.contents = states[0]


@dataclass
class _Resume:
    """What passes between the steps of Lightning's restore."""

    path: str
    notes: dict[str, Any]
    shown: dict[str, Any] = field(default_factory=dict)  # the weights that hooks were given
    changed: dict[str, Any] = field(default_factory=dict)  # those that they replaced
    forms: Any = None  # `tensor_forms` of the model while it is just as the checkpoint has it
    generators: States = field(default_factory=dict)
    gradients: list[tuple[Any, Any]] = field(default_factory=list)  # each with its parameter
    logged: set[str] = field(default_factory=set)

    def is_new(self, record: logging.LogRecord) -> bool:
        """A logging filter. A fit may load the weights twice, but should warn of them once."""
        text = record.getMessage()
        is_new = text not in self.logged
        self.logged.add(text)
        return is_new


class Checkpointing(_Strategy):  # type: ignore[misc]
    """A mixin for a strategy: saves through anyshard, and loads our checkpoints or Lightning's.

    Lightning restores in steps: `load_checkpoint`, `load_model_state_dict`,
    `load_optimizer_state_dict` and `on_train_start`. A `_Resume` passes from each to the next.
    """

    path_saver: PathSaver
    _metrics: metrics.Metrics
    _resume: _Resume | None = None
    _shield: WorkerShield | None = None
    _shown: Mapping[str, Any] = {}
    saving = False  # the Trainer is in `save_checkpoint`

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self).__bases__[1],), self.__getstate__()

    def take_options(self) -> None:
        """Before a run or a save by hand. `trainer.checkpoint_options` may have been set since."""
        trainer = self.lightning_module.trainer
        chosen, root = options.checked(trainer.checkpoint_options), options.root_of(trainer)
        if (chosen, root) != (self.path_saver.options, self.path_saver.root):
            self.path_saver.close()
            self.path_saver = PathSaver(chosen, root)

    def lightning_module_state_dict(self) -> Any:
        if self.saving and not hooks.has_hook(self.lightning_module, "on_save_checkpoint"):
            self._shown = {}
            return {}  # nobody would look, and the module's own saving code would run twice
        weights = self.lightning_module.state_dict()  # references for the hooks; nothing is copied
        self._shown = dict(weights)
        return weights

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return {}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError("anyshard's Trainer takes no `storage_options`")
        module, saver = self.lightning_module, self.path_saver
        trainer, own_path = module.trainer, os.fspath(filepath)
        may_lag = callbacks.may_lag(trainer, own_path)
        if may_lag:
            options.require_fit(saver.options, trainer)
        # Ranks may differ in these, and each disk's manifest must not.
        path, scores, best = self.broadcast(
            (
                own_path,
                self._metrics.of_save(trainer, own_path),
                metrics.best_rule(trainer, own_path),
            )
        )
        saver.wait()
        record = dict(checkpoint)
        weights, shown, self._shown = record.pop("state_dict", {}), self._shown, {}
        left_out = hooks.frozen_names(module, shown.keys() - weights.keys())
        notes: dict[str, Any] = {
            "left_out": left_out,
            "edits": hooks.replaced_weights(weights, shown),
        }
        state: dict[str, Any] = {"model": module, "lightning": _LightningState(record)}
        if "optimizer_states" in record:
            counts = len(record.pop("optimizer_states")), len(record.pop("lr_schedulers", ()))
            gradients = _pending_gradients(module)
            state |= self._training_state(*counts) | {"gradients": gradients}
            notes |= {"counts": counts, "gradients": list(gradients), "layout": self._layout()}
            notes |= {"positions": data.positions(trainer), "streams": data.stream_states(trainer)}
        # For `convert --to lightning`, which has no module to ask.
        notes["compiled"] = [n for n, _ in module.named_modules() if n.endswith("_orig_mod")]
        notes["as_text"] = {key: _objects_in(record.get(key)) for key in _SETTINGS}
        for key in [k for k in record if k.startswith(_SETTINGS) or k.endswith("hparams_type")]:
            record[key] = _plain(record[key])
        record["anyshard"] = notes

        is_scored = best is not None and best.metric in scores
        is_resumable, is_needed = "rng" in state, is_scored or not may_lag
        may_stay_in_tier = saver.options.fast is not None and is_resumable and not is_needed
        replaced = self._make_room(path, reserves=not may_stay_in_tier)
        only = (lambda name: name not in left_out) if left_out else None
        saver.save(
            path,
            trainer.global_step,
            state,
            only=only,
            assets=NOTICE_TO_LIGHTNING,
            metrics=scores,
            best=best,
            durable=is_needed,
            resumable=is_resumable,
        )
        if replaced is not None:
            self.remove_checkpoint(replaced)
        if not may_lag:
            saver.wait(for_copy=True)
            metrics.log_reports(trainer, saver.take_reports())

    def _make_room(self, path: str, reserves: bool) -> str | None:
        """Returns the new path of the stock checkpoint or the link that was there, if any."""
        if not self.is_global_zero:
            return None
        if "://" in path:
            stock = is_foreign(path)
            callbacks.forget_listings(self.lightning_module.trainer)
        else:
            stock = os.path.isfile(path) or os.path.isfile(os.path.join(path, "meta.pt"))
        replaced = set_aside(path) if stock or os.path.islink(path) else None
        if reserves:
            reserve(path)
        return replaced

    def _training_state(self, optimizers: int, schedulers: int) -> dict[str, Any]:
        state = {"rng": RNG()}
        configs = self.lr_scheduler_configs[:schedulers]
        for key, found in (
            ("optimizer", self.optimizers[:optimizers]),
            ("scheduler", [config.scheduler for config in configs]),
        ):
            state |= {f"{key}_{i}" if i else key: value for i, value in enumerate(found)}
        return state

    def _layout(self) -> list[Any]:
        mesh = getattr(self.lightning_module, "device_mesh", None)
        steps = self.lightning_module.trainer.accumulate_grad_batches
        return [self.world_size, steps, None if mesh is None else tuple(mesh.shape)]

    def remove_checkpoint(self, filepath: Any) -> None:
        """Not before the checkpoint that takes its place is durable."""
        self.path_saver.delete(os.fspath(filepath), self.is_global_zero)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        self.path_saver.wait()
        path, self._resume = self.broadcast(os.fspath(checkpoint_path)), None
        if is_foreign(path):
            return super().load_checkpoint(checkpoint_path, weights_only=weights_only)
        module, trainer = self.lightning_module, self.lightning_module.trainer
        record = _LightningState(owners=[module, trainer.datamodule, *trainer.callbacks])
        load(path, {"lightning": record})
        checkpoint = record.contents
        resume = self._resume = _Resume(path, checkpoint.pop("anyshard"))
        if not hooks.has_hook(module, "on_load_checkpoint"):  # which may choose a way out
            streams.check(checkpoint, resume.notes, trainer)
        self._load_model(resume)
        is_needed = resume.notes["edits"] or hooks.has_hook(module, "on_load_checkpoint")
        checkpoint["state_dict"] = module.state_dict() if is_needed else {}
        resume.shown = dict(checkpoint["state_dict"])
        checkpoint["state_dict"].update(resume.notes["edits"])
        if "counts" in resume.notes:  # hooks shorten these lists to start afresh
            optimizers, schedulers = resume.notes["counts"]
            checkpoint["optimizer_states"] = [{} for _ in range(optimizers)]
            checkpoint["lr_schedulers"] = [{} for _ in range(schedulers)]
        return checkpoint

    def _load_model(self, resume: _Resume) -> None:
        module, precision = self.lightning_module, self.precision_plugin.precision
        fitting = module.trainer.state.fn == TrainerFn.FITTING
        if precision == "64-true" or (fitting and precision in _CONVERTING):
            self.precision_plugin.convert_module(module)  # Lightning does so only after the load
        try:
            self._load({"model": module})
            resume.forms = tensor_forms({"model": module})
        except StateMismatchError:
            if not fitting:
                raise
            # A hook may yet widen the model. It is loaded again with the optimizer, without `cast`.
            self._load({"model": module}, cast=True)

    def _load(self, state: dict[str, Any], cast: bool = False) -> None:
        assert self._resume is not None
        module, left_out = self.lightning_module, self._resume.notes["left_out"]
        path, strict = self._resume.path, module.strict_loading
        log.addFilter(self._resume.is_new)
        try:
            load(path, state, strict=strict, cast=cast, only=lambda name: name not in left_out)
        finally:
            log.removeFilter(self._resume.is_new)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        resume, weights = self._resume, checkpoint.get("state_dict", {})
        if resume is None:
            super().load_model_state_dict(checkpoint, strict)
            return
        streams.check(checkpoint, resume.notes, self.lightning_module.trainer)
        parameters = self.lightning_module.named_parameters(remove_duplicate=False)
        frozen = {name for name, parameter in parameters if not parameter.requires_grad}
        if gone := sorted(resume.shown.keys() - weights.keys() - frozen):
            raise CheckpointError(
                f"on_load_checkpoint removed {some(gone)}, which is already loaded. "
                "Assign new values instead"
            )
        if replaced := hooks.replaced_weights(weights, resume.shown):
            hooks.load_weights(self.lightning_module, replaced)
        if resume.notes["edits"]:
            resume.forms = None  # training goes on from the weights that it had, not from these
        resume.changed, resume.shown = hooks.replaced_weights(replaced, resume.notes["edits"]), {}

    def configure_ddp(self) -> None:
        """DDP starts all ranks from rank 0's buffers, but each has just loaded its own."""
        buffers = [] if self._resume is None else list(self.lightning_module.buffers())
        loaded = [buffer.clone() for buffer in buffers]
        super().configure_ddp()
        with torch.no_grad():
            for buffer, values in zip(buffers, loaded, strict=True):
                if buffer.layout == torch.strided and not torch.equal(buffer, values):
                    buffer.copy_(values)

    @property
    def lightning_restore_optimizer(self) -> bool:
        return self._resume is not None or bool(super().lightning_restore_optimizer)

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        resume, module = self._resume, self.lightning_module
        if resume is None:
            super().load_optimizer_state_dict(checkpoint)
            return
        counts = len(checkpoint["optimizer_states"]), len(checkpoint["lr_schedulers"])
        state = self._training_state(*counts)
        if resume.notes["gradients"] and resume.notes["layout"] == self._layout():
            members = model_tensors(module)
            parameters = {name: members[name].tensor for name in resume.notes["gradients"]}
            state["gradients"] = {name: torch.zeros_like(p) for name, p in parameters.items()}
            resume.gradients = [(parameters[n], grad) for n, grad in state["gradients"].items()]
        is_loaded = resume.forms == tensor_forms({"model": module, **state})
        if self.reduce_boolean_decision(is_loaded, all=True):
            self._load({"model": names_only(module), **state})
        else:
            self._load({"model": module, **state})
            if resume.changed:
                hooks.load_weights(module, resume.changed)
        resume.generators = states_of(global_generators())
        checkpoint["lr_schedulers"] = []  # or Lightning would load the placeholders

    def process_dataloader(self, dataloader: Any) -> Any:
        return data.adapt(super().process_dataloader(dataloader), self.lightning_module.trainer)

    def on_train_start(self) -> None:
        super().on_train_start()
        trainer, resume, self._resume = self.lightning_module.trainer, self._resume, None
        if resume is not None:
            data.resume(trainer, resume.notes.get("positions", ()), not resume.gradients)
            data.resume_stream(trainer, resume.notes.get("streams", ()), not resume.gradients)
            for parameter, gradient in resume.gradients:  # Lightning has just cleared them
                parameter.grad = gradient
            assign(global_generators(), resume.generators)
        elif trainer.ckpt_path is not None:
            data.resume(trainer, (), whole_steps=False)
            data.resume_stream(trainer, (), whole_steps=False)
        if trainer.ckpt_path is not None:
            callbacks.catch_up(trainer)
        if callbacks.saves_on_exception(trainer):
            self._shield = WorkerShield()
        if callbacks.model_checkpoints(trainer):
            options.require_fit(self.path_saver.options, trainer)
        if callbacks.resumable_savers(trainer):
            self._prepare_saves()

    def _prepare_saves(self) -> None:
        module = self.lightning_module
        state = self._training_state(len(self.optimizers), len(self.lr_scheduler_configs))
        # The hook may leave out frozen weights, for which no memory must be taken.
        has_hook = hooks.has_hook(module, "on_save_checkpoint")
        self.path_saver.prepare({"model": module, **state}, "trainable" if has_hook else None)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        metrics.log_reports(self.lightning_module.trainer, self.path_saver.take_reports())

    def on_validation_start(self) -> None:
        super().on_validation_start()
        self._metrics.validation_starts(self.lightning_module.trainer)

    def on_validation_end(self) -> None:
        super().on_validation_end()
        self._metrics.validation_ends(self.lightning_module.trainer)

    def on_train_end(self) -> None:
        super().on_train_end()
        self.path_saver.flush()
        metrics.log_reports(self.lightning_module.trainer, self.path_saver.take_reports())

    def teardown(self) -> None:
        if self._shield is not None:
            self._shield.close()
        self._resume = self._shield = None
        try:
            self.path_saver.close()
        finally:
            super().teardown()


@cache
def _mixed(kind: type) -> type:
    return type(kind.__name__, (Checkpointing, kind), {})


def _blank(kind: type) -> Any:
    return object.__new__(_mixed(kind))


def adopt(strategy: Any) -> None:
    """In place, since Lightning has built it from many settings and others refer to it."""
    if not isinstance(strategy, Checkpointing):
        kind: type = type(strategy)
        strategy.__class__ = _mixed(kind)
        strategy.path_saver, strategy._metrics = PathSaver(), metrics.Metrics()


def _pending_gradients(module: Any) -> dict[str, Any]:
    """Lightning also saves between the batches of one step, after a validation for example."""
    progress, per_step = data.batch_progress(module.trainer), module.trainer.accumulate_grad_batches
    if progress.is_last_batch or progress.current.ready % per_step == 0:
        return {}
    members = model_tensors(module).items()
    pending = {n: m.tensor for n, m in members if m.trainable and m.tensor.grad is not None}
    for tensor in pending.values():
        if getattr(tensor, "placements", None) != getattr(tensor.grad, "placements", None):
            log.warning("this step's gradients cannot be saved yet, so a resume will repeat it")
            return {}
    return {name: tensor.grad for name, tensor in pending.items()}


def _plain(setting: Any) -> Any:
    """Nothing is pickled, so a hyperparameter that is an object is recorded as text."""
    if is_plain(setting):
        return setting
    if isinstance(setting, Mapping):
        return {str(key): _plain(value) for key, value in setting.items()}
    return repr(setting)


def _objects_in(settings: Any) -> list[str]:
    found = settings.items() if isinstance(settings, Mapping) else ()
    return [str(name) for name, value in found if not is_plain(value)]
