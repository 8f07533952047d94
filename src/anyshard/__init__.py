"""Save training state under any parallel layout, and resume it under any other."""

from anyshard.errors import CheckpointError, CorruptCheckpointError, StateMismatchError
from anyshard.frameworks.declarations import Numbered, Split, declare
from anyshard.frameworks.markers import RNG, Piece
from anyshard.frameworks.offloading import offload, reload
from anyshard.run.checkpointer import Checkpointer
from anyshard.run.loading import LoadReport, load
from anyshard.run.reader import open
from anyshard.run.retention import Keep
from anyshard.run.saving import save

__version__ = "0.1.0"

__all__ = [
    "RNG",
    "CheckpointError",
    "Checkpointer",
    "CorruptCheckpointError",
    "Keep",
    "LoadReport",
    "Numbered",
    "Piece",
    "Split",
    "StateMismatchError",
    "declare",
    "load",
    "offload",
    "open",
    "reload",
    "save",
]
