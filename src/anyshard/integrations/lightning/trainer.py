"""A Lightning `Trainer` that saves in the background and resumes under any layout."""

from functools import wraps
from typing import Any

from anyshard.integrations._packages import extra, require_methods

with extra("lightning"):
    import lightning
    from lightning.pytorch import strategies

    from anyshard.integrations.lightning.strategy import adopt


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
    },
    tested="lightning==2.6.6",
)

_SUPPORTED = (
    strategies.SingleDeviceStrategy,
    strategies.DDPStrategy,
    strategies.ModelParallelStrategy,
)


class Trainer(lightning.Trainer):
    """Replaces `lightning.Trainer`: saves in the background, and resumes under any layout.

    It takes the same arguments. The strategy is one device, DDP or `ModelParallelStrategy`. Each
    `.ckpt` is a folder, which `ckpt_path=` and `anyshard.load` read.

    Example:
        >>> from anyshard.integrations.lightning import Trainer
        >>> trainer = Trainer(max_steps=1000, callbacks=[ModelCheckpoint("run", save_last=True)])
        >>> trainer.fit(module, loader, ckpt_path="last")
    """

    # LightningCLI reads the signature.
    @wraps(lightning.Trainer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        strategy = self.strategy
        deepspeed = isinstance(strategy, strategies.DeepSpeedStrategy)  # a kind of DDPStrategy
        if deepspeed or not isinstance(strategy, _SUPPORTED):
            raise ValueError(
                f"anyshard's Trainer does not support {type(strategy).__name__}. Use one device, "
                "DDP, or ModelParallelStrategy for FSDP2 and tensor parallelism"
            )
        adopt(strategy)

    @wraps(lightning.Trainer.save_checkpoint)
    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        strategy: Any = self.strategy
        strategy.saving = True
        try:
            super().save_checkpoint(*args, **kwargs)
        finally:
            strategy.saving = False
