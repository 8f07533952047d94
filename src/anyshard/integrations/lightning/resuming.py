"""Which checkpoint `ckpt_path=` stands for, when it is "auto", "last" or a run's folder."""

import os
from collections.abc import Iterator
from itertools import chain
from typing import Any

from lightning.fabric.utilities.cloud_io import _load as load_stock
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.migration.utils import pl_legacy_patch

from anyshard.errors import CheckpointError, log, printable, some
from anyshard.integrations.lightning import callbacks
from anyshard.run.named_runs import Contents, Saved, contents_of, has_keys, is_named_run
from anyshard.run.trainers import is_committed, is_foreign

_Connector: Any = _CheckpointConnector


class Connector(_Connector):  # type: ignore[misc]
    """Chooses in `resume_start`. Before that, the ranks cannot talk and `dirpath` may be unset."""

    _last: Any = None  # what Lightning has made of "last"

    def _parse_ckpt_path(
        self, state_fn: Any, ckpt_path: Any, model_provided: bool, model_connected: bool
    ) -> Any:
        trainer = self.trainer
        if ckpt_path == "last" and _is_out_of_sight(trainer):
            return "last"
        if ckpt_path == "auto" and state_fn == TrainerFn.FITTING:
            _require_lasting_folder(trainer)
        path = super()._parse_ckpt_path(state_fn, ckpt_path, model_provided, model_connected)
        # Beside an OnExceptionCheckpoint, Lightning takes None for "last".
        is_last = ckpt_path in ("last", None) and state_fn == TrainerFn.FITTING
        self._last = path if is_last else None
        return path

    def resume_start(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        strategy = self.trainer.strategy
        strategy.take_options()
        if checkpoint_path:
            strategy.path_saver.wait()
            checkpoint_path = self._choose(checkpoint_path, weights_only)
        super().resume_start(checkpoint_path, weights_only)

    def _choose(self, given: Any, weights_only: bool | None) -> Any:
        trainer, path = self.trainer, os.fspath(given)
        search = _Search(trainer, weights_only)
        if given in ("auto", "last"):
            return search.own_run(self._hpc_resume_path)
        if given == self._last:
            is_finished = trainer.is_global_zero and (is_committed(path) or is_foreign(path))
            return given if trainer.strategy.broadcast(is_finished) else search.own_run()
        if trainer.strategy.broadcast(trainer.is_global_zero and is_named_run(path)):
            return search.given_run(trainer.strategy.broadcast(path))
        return given


def _is_out_of_sight(trainer: Any) -> bool:
    """Whether Lightning's search for "last" would miss the newest: in a tier, or in a bucket."""
    savers = callbacks.model_checkpoints(trainer)
    has_tier = (trainer.checkpoint_options or {}).get("fast") is not None
    return has_tier or any("://" in str(saver.dirpath) for saver in savers)


def _require_lasting_folder(trainer: Any) -> None:
    """Fail at the first launch, if a restart would find nothing and start over."""
    if trainer.fast_dev_run:
        return
    savers = callbacks.resumable_savers(trainer)
    if not savers and not callbacks.saves_on_exception(trainer):
        raise ValueError(
            'ckpt_path="auto" needs checkpoints to resume from. Add a ModelCheckpoint that saves, '
            "without `save_weights_only`"
        )
    if trainer.loggers and any(saver.dirpath is None for saver in savers):
        raise ValueError(
            'ckpt_path="auto" needs ModelCheckpoint(dirpath=...). Without one, checkpoints go to '
            "the logger's folder, which is as a rule a new one at each launch"
        )


class _Search:
    """Collective: finds a run's newest checkpoint. For `fit`, that must hold more than weights."""

    def __init__(self, trainer: Any, weights_only: bool | None) -> None:
        self._trainer, self._weights_only = trainer, weights_only
        self._saver = trainer.strategy.path_saver
        self._timeout = self._saver.options.timeout
        self._is_fitting = trainer.state.fn == TrainerFn.FITTING

    def given_run(self, root: str) -> str:
        found = contents_of(root, self._timeout)
        if (path := self._newest(found.saves)) is None:
            raise _nothing_usable(found, root)
        return path

    def own_run(self, requeued: str | None = None) -> str | None:
        """None for a fresh run. `requeued` is what Lightning has saved for Slurm, if anything."""
        trainer, found = self._trainer, Contents([], [])
        savers = callbacks.resumable_savers(trainer) or callbacks.model_checkpoints(trainer)
        roots = list(dict.fromkeys(str(saver.dirpath) for saver in savers))
        folders = map(callbacks.folders_of, savers) if trainer.is_global_zero else ()
        for folder in trainer.strategy.broadcast(list(dict.fromkeys(chain(*folders)))):
            saves, others = contents_of(folder, self._timeout, clear=self._is_fitting)
            found = Contents(found.saves + saves, found.others + others)
        found.saves.extend(save for save in self._lone_saves(requeued) if save not in found.saves)
        newest = self._newest(found.saves)
        paths = [] if newest is None else [newest]
        if paths := self._saver.with_tier(paths):
            return callbacks.by_its_link(trainer, paths[0])
        if found.saves or found.others or not self._is_fitting:
            raise _nothing_usable(found, some(roots))
        if trainer.is_global_zero:
            log.info("no checkpoint in %s, so this is a fresh run", some(roots))
        return None

    def _lone_saves(self, requeued: str | None) -> Iterator[Saved]:
        """Those that are saved as a job ends. Their folders may hold other runs' checkpoints."""
        trainer = self._trainer
        paths = [c.ckpt_path for c in trainer.callbacks if isinstance(c, OnExceptionCheckpoint)]
        for path in trainer.strategy.broadcast([*paths, *filter(None, [requeued])]):
            root, name = os.path.split(path)
            saves = contents_of(root or ".", self._timeout).saves
            yield from (save for save in saves if os.path.basename(save.path) == name)

    def _newest(self, saves: list[Saved]) -> str | None:
        """A stock checkpoint's time may be that of a copy, so its step must be later as well."""
        saves = sorted(saves, key=lambda save: save.clock, reverse=True)
        ours = next((s for s in saves if s.step is not None and self._is_usable(s.path)), None)
        steps = {
            save.path: step
            for save in saves
            if save.step is None and (ours is None or save.clock > ours.clock)
            if (step := self._step_of_stock(save.path)) is not None
            if ours is None or step > (ours.step or 0)
        }
        if not steps:
            return None if ours is None else ours.path
        latest, furthest = next(iter(steps)), max(steps, key=steps.__getitem__)
        if steps[latest] < steps[furthest]:
            raise CheckpointError(
                f"cannot tell whether to resume from {printable(latest)}, which was written last, "
                f"or from {printable(furthest)}, whose step is higher. Give one as `ckpt_path`"
            )
        return latest

    def _is_usable(self, path: str) -> bool:
        keys = ["lightning", "rng"] if self._is_fitting else ["lightning"]
        return has_keys(path, keys, self._timeout)

    def _step_of_stock(self, path: str) -> int | None:
        """None if it cannot be resumed. The file is read as Lightning would, without its data."""
        file = f"{path}/meta.pt" if get_filesystem(path).isdir(path) else path
        with pl_legacy_patch():
            record = load_stock(file, map_location="meta", weights_only=self._weights_only)
        is_usable = "lr_schedulers" in record or not self._is_fitting
        return record.get("global_step") if is_usable else None


def _nothing_usable(found: Contents, where: str) -> CheckpointError:
    paths = [*(save.path for save in found.saves), *found.others]
    if not paths:
        return CheckpointError(f"there is no finished checkpoint in {printable(where)}")
    return CheckpointError(
        f"{printable(where)} is not a fresh run, and has no checkpoint to resume from. What it "
        f"holds ({some(paths)}) is damaged, has weights alone, or is not named *.ckpt. Give "
        "`ckpt_path` a checkpoint's own path, or give ModelCheckpoint an empty `dirpath`"
    )
