"""Save training state under any parallel layout, and resume it under any other.

A state is a dict of the live objects: modules, optimizers, schedulers, tensors, plain values, and
anything with `state_dict`. Every rank makes the same calls, and loading fills the state in place.

Example:
    >>> state = {"model": model, "optimizer": optimizer, "rng": anyshard.RNG()}
    >>> with anyshard.Checkpointer("runs/first", keep=3) as checkpoints:
    ...     start = checkpoints.restore(state).step  # 0 on a fresh run
    ...     for step in range(start + 1, 1001):
    ...         train_one_step()
    ...         checkpoints.save_if_due(step, state, every=100)
    ...         if checkpoints.preempted:
    ...             break

Where to look, each with its own `help`:
    Checkpointer     Saves a run in the background, and restores its newest checkpoint.
    Keep, FastTier   Which checkpoints it keeps; a local disk in front of a slower root.
    SaveReport       What a save has cost, for its `on_save`.
    save, load       One blocking save to a folder; one load, also of other tools' checkpoints.
    open             Reads a checkpoint's tensors in one process, without a model.
    follow           Yields a run's new checkpoints to another process, and holds each for it.
    RNG, Sampler     Go into the state, so that random numbers and the data's order resume too.
    declare, Piece   Describe tensors that are sharded by hand. See also Split and Numbered.
    offload, reload  Keep an optimizer's state off the device, and bring it back.
    CheckpointError  The base of the errors, which are raised on every rank.

`anyshard.integrations` has a `Trainer` for transformers and for Lightning, and an `Accelerator`.
The command `anyshard` lists, inspects, verifies, compares, converts, averages, prunes and shrinks
checkpoints.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from anyshard.errors import CheckpointError, CorruptCheckpointError, StateMismatchError

if TYPE_CHECKING:
    from anyshard.run.checkpointer import Checkpointer
    from anyshard.run.follower import follow
    from anyshard.run.loading import LoadReport, load
    from anyshard.run.offload import offload, reload
    from anyshard.run.reader import open
    from anyshard.run.reports import SaveReport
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
    "SaveReport",
    "Split",
    "StateMismatchError",
    "declare",
    "follow",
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
    "run.follower": ("follow",),
    "run.loading": ("LoadReport", "load"),
    "run.reader": ("open",),
    "run.reports": ("SaveReport",),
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
