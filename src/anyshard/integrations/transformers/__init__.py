"""anyshard under transformers."""

from anyshard.integrations.transformers.trainer import Trainer

__all__ = ["Trainer"]
