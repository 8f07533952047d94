"""`enable_jit_checkpoint`: a last save when a signal asks the job to stop."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from transformers.trainer_callback import TrainerCallback

from anyshard.run.preemption import SaveTrigger
from anyshard.run.teams import form_team, operation

_Callback: Any = TrainerCallback


class StopOnSignal(_Callback):  # type: ignore[misc]
    """Saves and stops at the end of the step on which all ranks agree, as `save_if_due` does.

    It takes the place of the stock callback. That one decides on each rank alone, and also saves in
    the middle of a step.
    """

    def __init__(self, stock: Any, trigger: SaveTrigger) -> None:
        self._stock, self._trigger = stock, trigger
        self.has_stopped = False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        manager, trainer = self._stock.jit_manager, self._stock.trainer
        if manager.is_checkpoint_requested:  # its handler has heard a signal before training began
            manager.is_checkpoint_requested = False
            self._trigger.request_stop()
        if self._trigger.check(state.global_step, None) is None:
            return
        self.has_stopped = control.should_training_stop = control.should_save = True
        if control.should_evaluate:  # that comes before the save, and may outlast the grace period
            trainer._save_checkpoint(trainer.model, trial=None)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """The Trainer also calls this when it stops in the middle of an epoch.

        An evaluation draws random numbers and may step the scheduler. So the checkpoint must come
        after one exactly if an unbroken run has it.
        """
        if not self.has_stopped:
            return
        if state.epoch % 1 and state.global_step < state.max_steps:
            control.should_evaluate = control.should_save = False
        elif control.should_evaluate:
            control.should_save = True

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._stock.on_train_end(*args, **kwargs)  # removes its handler


@contextmanager
def stopping_on_signals(trainer: Any) -> Iterator[None]:
    """Collective, if the trainer has `enable_jit_checkpoint`. It surrounds a call of `train`."""
    callbacks = trainer.callback_handler.callbacks
    stock = next((c for c in callbacks if getattr(c, "jit_manager", None) is not None), None)
    if stock is None:
        yield
        return
    team = form_team(lasting=True)
    with operation(team, "agreeing on a step to save"):  # it meets now, while all ranks are here
        pass
    with closing(SaveTrigger(team)) as trigger:
        ours = callbacks[callbacks.index(stock)] = StopOnSignal(stock, trigger)
        try:
            yield
        finally:
            callbacks[callbacks.index(ours)] = stock


def was_preempted(trainer: Any) -> bool:
    """Whether a signal has stopped this call of `train`, so that a restart will follow."""
    callbacks = trainer.callback_handler.callbacks
    return any(isinstance(c, StopOnSignal) and c.has_stopped for c in callbacks)
