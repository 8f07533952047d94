"""anyshard as a sharded strategy of Megatron-Core's `dist_checkpointing`."""

from anyshard.integrations.megatron.strategies import LoadStrategy, SaveStrategy

__all__ = ["LoadStrategy", "SaveStrategy"]
