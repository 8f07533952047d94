"""Other tools' checkpoints, each presented to the engine as stored boxes."""

from anyshard.engine.source import Source
from anyshard.engine.team import Team
from anyshard.foreign.huggingface import open_huggingface
from anyshard.storage import Store


def open_foreign(team: Team, folder: Store, file: str | None = None) -> Source | None:
    """The checkpoint in a folder, or in one file of it. None if no reader knows it.

    Not collective: every rank must see the files.
    """
    return open_huggingface(team, folder, file)
