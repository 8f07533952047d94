"""The folders of verl's `FSDPCheckpointManager`, in which each rank has pickled its own shards."""

from anyshard.interop.formats.verl.reader import FORMAT

__all__ = ["FORMAT"]
