"""PaddleNLP's unified checkpoints."""

from anyshard.engine.read.source import Source
from anyshard.interop.files import Folder, expecting
from anyshard.interop.formats.paddlenlp.families import NAME, is_unified
from anyshard.interop.formats.paddlenlp.source import Unified
from anyshard.ranks.team import Team
from anyshard.storage import Store


def open_paddlenlp(team: Team, store: Store, file: str | None = None) -> Source | None:
    folder = Folder(team, store)
    if file is not None or not is_unified(folder):
        return None
    with expecting(NAME, folder.where()):
        return Unified(folder)
