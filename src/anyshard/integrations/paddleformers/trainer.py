"""A PaddleFormers `Trainer` that saves in the background and resumes under any layout."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from anyshard.integrations._packages import extra, require_methods
from anyshard.integrations._paddle.trainer import OVERRIDDEN, PaddleCheckpoints

with extra("paddleformers"):
    import paddleformers.trainer
    from paddleformers.utils.env import TRAINER_STATE_NAME

_Stock: Any = paddleformers.trainer.Trainer
require_methods(_Stock, OVERRIDDEN, tested="paddleformers==1.2.0")


class Trainer(PaddleCheckpoints, _Stock):  # type: ignore[misc]
    """Replaces `paddleformers.trainer.Trainer`: saves in the background, resumes under any layout.

    It takes the same arguments. It is also a mixin: `class Mine(SFTTrainer, Trainer): pass`.

    Example:
        >>> from anyshard.integrations.paddleformers import Trainer
        >>> trainer = Trainer(model=model, args=TrainingArguments("run"), train_dataset=data)
        >>> trainer.train(resume_from_checkpoint="auto")
    """

    _callback_base = paddleformers.trainer.TrainerCallback
    _offload_argument = "tensorwise_offload_optimizer"
    _stock_state_files = (TRAINER_STATE_NAME,)
    _refused_arguments = (
        *PaddleCheckpoints._refused_arguments,
        "enable_zero_cost_checkpoint",
        "zcc_save_ema_coef",
        "sharded_model_from_ema",
        "using_sonic_moe",
    )

    @contextmanager
    def _stock_state_folder(self, path: str, state: Mapping[str, Any]) -> Iterator[str]:
        """The stock loop reads a pickle, which our checkpoints never hold."""
        with tempfile.TemporaryDirectory() as folder:
            paddleformers.trainer.TrainerState(**state).save(
                os.path.join(folder, TRAINER_STATE_NAME)
            )
            yield folder
