"""anyshard under PaddleFormers."""

from anyshard.integrations.paddleformers.trainer import Trainer

__all__ = ["Trainer"]
