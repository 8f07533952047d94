"""anyshard under Accelerate."""

from anyshard.integrations.accelerate.accelerator import Accelerator

__all__ = ["Accelerator"]
