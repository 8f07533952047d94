"""The metrics that go into a manifest, and the reports that go to the loggers."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from anyshard import SaveReport
from anyshard.integrations.lightning.callbacks import model_checkpoints
from anyshard.run.trainers import Best


class Metrics:
    """Follows which of `trainer.callback_metrics` are still true of the weights.

    Lightning keeps a validation's results there for as long as training goes on.
    """

    def __init__(self) -> None:
        self._before: dict[str, Any] = {}
        self._from_validation: set[str] = set()
        self._validated_step: int | None = None

    def validation_starts(self, trainer: Any) -> None:
        if not trainer.sanity_checking:
            self._before, self._validated_step = dict(trainer.callback_metrics), trainer.global_step

    def validation_ends(self, trainer: Any) -> None:
        if not trainer.sanity_checking:
            now, before, self._before = trainer.callback_metrics, self._before, {}
            self._from_validation |= {k for k, value in now.items() if value is not before.get(k)}

    def of_save(self, trainer: Any, path: str) -> dict[str, float]:
        """With the score that a ModelCheckpoint has given this path, so both agree on the best."""
        is_current = self._validated_step == trainer.global_step
        stale = set() if is_current else self._from_validation
        metrics = {k: value for k, value in trainer.callback_metrics.items() if k not in stale}
        for saver in model_checkpoints(trainer):
            if path in saver.best_k_models:
                metrics[saver.monitor] = saver.best_k_models[path]
        return {str(name): float(value) for name, value in metrics.items() if _is_number(value)}


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_complex()
    return isinstance(value, int | float)


def best_rule(trainer: Any, path: str) -> Best | None:
    """That of the first ModelCheckpoint which has a `monitor`, and saves beside this path."""
    for saver in model_checkpoints(trainer):
        if saver.monitor is not None and path.startswith(f"{str(saver.dirpath).rstrip('/')}/"):
            return Best(saver.monitor, saver.mode)
    return None


def log_reports(trainer: Any, reports: Iterable[SaveReport]) -> None:
    for report in reports if trainer.is_global_zero else ():
        for logger in trainer.loggers:
            logger.log_metrics(report.as_metrics(), step=report.step)
            logger.save()
