"""anyshard under ColossalAI's Booster."""

from anyshard.integrations.colossalai.checkpoint_io import CheckpointIO

__all__ = ["CheckpointIO"]
