"""anyshard under torchtitan."""

from anyshard.integrations.torchtitan.manager import CheckpointManager

__all__ = ["CheckpointManager"]
