"""PaddleNLP's unified checkpoints."""

from anyshard.engine.source import Source
from anyshard.engine.team import Team
from anyshard.foreign.files import Folder, expecting
from anyshard.foreign.paddlenlp.families import NAME, is_unified
from anyshard.foreign.paddlenlp.source import Unified
from anyshard.storage import Store


def open_paddlenlp(team: Team, store: Store, file: str | None = None) -> Source | None:
    folder = Folder(team, store)
    if file is not None or not is_unified(folder):
        return None
    with expecting(NAME, folder.where()):
        return Unified(folder)
