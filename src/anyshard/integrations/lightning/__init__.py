"""anyshard under Lightning."""

from anyshard.integrations.lightning.trainer import Trainer

__all__ = ["Trainer"]
