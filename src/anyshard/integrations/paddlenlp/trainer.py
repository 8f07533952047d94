"""A PaddleNLP `Trainer` that saves in the background and resumes under any layout."""

from typing import Any

from anyshard.integrations._packages import extra, require_methods
from anyshard.integrations._paddle.adapters import is_plain_lora
from anyshard.integrations._paddle.trainer import OVERRIDDEN, PaddleCheckpoints

with extra("paddlenlp"):
    import paddlenlp.trainer

_Stock: Any = paddlenlp.trainer.Trainer
require_methods(
    _Stock,
    OVERRIDDEN
    | {
        "is_unified_checkpoint": ["resume_from_checkpoint", "safe_serialization"],
        "_offload_optimizer": [],
        "_reload_optimizer": [],
    },
    tested="paddlenlp==3.0.0b4",
)


class Trainer(PaddleCheckpoints, _Stock):  # type: ignore[misc]
    """Replaces `paddlenlp.trainer.Trainer`: saves in the background, and resumes under any layout.

    It takes the same arguments, and also resumes from unified checkpoints. It is also a mixin:
    `class Mine(SFTTrainer, Trainer): pass`.

    Example:
        >>> from anyshard.integrations.paddlenlp import Trainer
        >>> trainer = Trainer(model=model, args=TrainingArguments("run"), train_dataset=data)
        >>> trainer.train(resume_from_checkpoint="auto")
    """

    _callback_base = paddlenlp.trainer.TrainerCallback
    _offload_argument = "offload_optim"

    def _anyshard_loads(self, path: str) -> bool:
        if super()._anyshard_loads(path):
            return True
        # Of the other adapters, a unified checkpoint has a form that only their own code knows.
        adapted = hasattr(self.model, "get_trainable_state_dict")
        return (is_plain_lora(self.model) or not adapted) and bool(self.is_unified_checkpoint(path))

    def _resume(self, path: str, steps_in_epoch: int) -> None:
        super()._resume(path, steps_in_epoch)
        if self.args.offload_optim:
            self._offload_optimizer()

    def _offload_optimizer(self) -> None:
        if not self._anyshard.offloaded:
            super()._offload_optimizer()

    def _reload_optimizer(self) -> None:
        if not self._anyshard.offloaded:
            super()._reload_optimizer()
