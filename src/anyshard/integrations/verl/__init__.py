"""anyshard under verl. `plugin` makes verl's FSDP engine use the manager."""

from anyshard.integrations._packages import extra

with extra("verl"):
    import verl  # noqa: F401  # first, since verl may import `plugin`, which needs the manager

    from anyshard.integrations.verl.manager import FSDPCheckpointManager

__all__ = ["FSDPCheckpointManager"]
