"""anyshard under PaddleNLP."""

from anyshard.integrations.paddlenlp.trainer import Trainer

__all__ = ["Trainer"]
