"""A Lightning `Trainer` that saves in the background and resumes under any layout."""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, TypeVar

from anyshard.integrations._packages import extra, require_methods

with extra("lightning"):
    import lightning
    from lightning.pytorch import strategies

    from anyshard.integrations.lightning import options, stock
    from anyshard.integrations.lightning.resuming import Connector
    from anyshard.integrations.lightning.strategy import adopt

F = TypeVar("F", bound=Callable[..., None])

_TESTED = "lightning==2.6.6"

require_methods(
    strategies.Strategy,
    {
        "lightning_module_state_dict": [],
        "optimizer_state": ["optimizer"],
        "save_checkpoint": ["checkpoint", "filepath", "storage_options"],
        "remove_checkpoint": ["filepath"],
        "load_checkpoint": ["checkpoint_path", "weights_only"],
        "load_model_state_dict": ["checkpoint", "strict"],
        "load_optimizer_state_dict": ["checkpoint"],
        "process_dataloader": ["dataloader"],
        "on_train_start": [],
        "on_train_batch_start": ["batch", "batch_idx"],
        "on_validation_start": [],
        "on_validation_end": [],
        "on_train_end": [],
    },
    tested=_TESTED,
)
require_methods(
    Connector.__bases__[0],
    {
        "_parse_ckpt_path": ["state_fn", "ckpt_path", "model_provided", "model_connected"],
        "resume_start": ["checkpoint_path", "weights_only"],
    },
    tested=_TESTED,
)
stock.explain_failures()

_SUPPORTED = (
    strategies.SingleDeviceStrategy,
    strategies.DDPStrategy,
    strategies.ModelParallelStrategy,
)


def _with_stock_arguments(init: F) -> F:
    """LightningCLI reads the signature, so it is Lightning's with `checkpoint_options` added."""
    ours = inspect.signature(init).parameters["checkpoint_options"]
    theirs = inspect.signature(lightning.Trainer.__init__)
    wrapper: Any = wraps(lightning.Trainer.__init__)(init)
    wrapper.__signature__ = theirs.replace(parameters=[*theirs.parameters.values(), ours])
    return init


class Trainer(lightning.Trainer):
    """Replaces `lightning.Trainer`: saves in the background, and resumes under any layout.

    It takes the same arguments. The strategy is one device, DDP or `ModelParallelStrategy`. Each
    `.ckpt` is a folder, which `ckpt_path=` and `anyshard.load` read. `ckpt_path="auto"` resumes
    from the run's newest checkpoint, or starts it if there is none.

    Args:
        checkpoint_options: A dict of `Checkpointer`'s `compress`, `fast`, `memory`, `omit`,
            `on_save`, `overlap`, `replicas` and `timeout`. It is also an attribute.

    Example:
        >>> from anyshard.integrations.lightning import Trainer
        >>> trainer = Trainer(max_steps=1000, callbacks=[ModelCheckpoint("run", save_last=True)])
        >>> trainer.fit(module, loader, ckpt_path="auto")
    """

    checkpoint_options: Mapping[str, Any] | None = None

    @_with_stock_arguments
    def __init__(
        self, *args: Any, checkpoint_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        if checkpoint_options is not None:
            self.checkpoint_options = checkpoint_options
        options.checked(self.checkpoint_options)
        super().__init__(*args, **kwargs)
        strategy = self.strategy
        deepspeed = isinstance(strategy, strategies.DeepSpeedStrategy)  # a kind of DDPStrategy
        if deepspeed or not isinstance(strategy, _SUPPORTED):
            raise ValueError(
                f"anyshard's Trainer does not support {type(strategy).__name__}. Use one device, "
                "DDP, or ModelParallelStrategy for FSDP2 and tensor parallelism"
            )
        adopt(strategy)
        self._checkpoint_connector.__class__ = Connector

    @wraps(lightning.Trainer.save_checkpoint)
    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        strategy: Any = self.strategy
        if self.model is not None and not self.state.stage:  # outside a run
            strategy.take_options()
        strategy.saving = True
        try:
            super().save_checkpoint(*args, **kwargs)
        finally:
            strategy.saving = False
