"""Save training state under any parallel layout, and resume it under any other."""

from importlib import import_module
from typing import TYPE_CHECKING

from anyshard.errors import CheckpointError, CorruptCheckpointError, StateMismatchError

if TYPE_CHECKING:
    from anyshard.run.checkpointer import Checkpointer
    from anyshard.run.loading import LoadReport, load
    from anyshard.run.offload import offload, reload
    from anyshard.run.reader import open
    from anyshard.run.retention import Keep
    from anyshard.run.sampler import Sampler
    from anyshard.run.saving import save
    from anyshard.run.tiers import FastTier
    from anyshard.state.declare import Numbered, Split, declare
    from anyshard.state.markers import RNG, Piece

__version__ = "0.1.0"

__all__ = [
    "RNG",
    "CheckpointError",
    "Checkpointer",
    "CorruptCheckpointError",
    "FastTier",
    "Keep",
    "LoadReport",
    "Numbered",
    "Piece",
    "Sampler",
    "Split",
    "StateMismatchError",
    "declare",
    "load",
    "offload",
    "open",
    "reload",
    "save",
]

# Imported at first use, so that the command line starts without NumPy and the engine.
_HOMES = {
    "state.declare": ("Numbered", "Split", "declare"),
    "state.markers": ("RNG", "Piece"),
    "run.offload": ("offload", "reload"),
    "run.checkpointer": ("Checkpointer",),
    "run.loading": ("LoadReport", "load"),
    "run.reader": ("open",),
    "run.retention": ("Keep",),
    "run.sampler": ("Sampler",),
    "run.saving": ("save",),
    "run.tiers": ("FastTier",),
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return globals().setdefault(name, getattr(import_module(f"anyshard.{home}"), name))
        raise AttributeError(f"module 'anyshard' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
