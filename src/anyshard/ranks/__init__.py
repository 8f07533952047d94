"""Ranks acting together. This package knows nothing of checkpoints."""
