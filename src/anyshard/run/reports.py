"""What a save has cost, and who is told."""

from collections.abc import Callable
from dataclasses import dataclass

from anyshard.errors import log, printable, size_text


@dataclass(frozen=True, kw_only=True)
class SaveReport:
    """What a committed save has cost. `Checkpointer(on_save=...)` gets one for each.

    Attributes:
        step: The step that was saved.
        path: The checkpoint's folder, which may be in a fast tier.
        bytes: The size of the checkpoint, from all ranks.
        seconds_blocked: How long the call to save took on this rank, with any wait for the save
            before it.
        seconds_until_durable: From the start of that call until the checkpoint was committed at
            `path`, and the expired ones were pruned.

    Example:
        >>> def on_save(report):
        ...     print(report.step, report.bytes / report.seconds_until_durable)
        >>> checkpoints = anyshard.Checkpointer("runs/first", on_save=on_save)
    """

    step: int
    path: str
    bytes: int
    seconds_blocked: float
    seconds_until_durable: float

    def as_metrics(self) -> dict[str, float]:
        """The numbers, under the names that the trainers give their loggers.

        Example:
            >>> wandb.log(report.as_metrics())
        """
        return {
            "checkpoint/step": self.step,
            "checkpoint/bytes": self.bytes,
            "checkpoint/seconds_blocked": self.seconds_blocked,
            "checkpoint/seconds_until_durable": self.seconds_until_durable,
        }


OnSave = Callable[[SaveReport], object]


def check_on_save(on_save: OnSave | None) -> OnSave | None:
    if on_save is not None and not callable(on_save):
        raise TypeError(f"`on_save` is a function of a SaveReport, not a {type(on_save).__name__}")
    return on_save


def send(report: SaveReport, rank: int, on_save: OnSave | None) -> None:
    """Log the report on rank 0, and call `on_save`. Its error must not fail a save on one rank."""
    if rank == 0:
        log.info(
            "saved %s: %s, blocked for %.3f s, durable after %.3f s",
            printable(report.path),
            size_text(report.bytes),
            report.seconds_blocked,
            report.seconds_until_durable,
        )
    if on_save is not None:
        try:
            on_save(report)
        except Exception:
            log.exception("step %d is saved, but `on_save` failed", report.step)
