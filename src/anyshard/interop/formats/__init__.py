"""Other tools' checkpoint formats, a module each: its detection, reader, writer and file names.

To add one, write a module with a `base.Format`, and put that in `FORMATS`.
"""

from anyshard.engine.read.removal import removed
from anyshard.errors import CorruptCheckpointError
from anyshard.interop.files import Folder, expecting
from anyshard.interop.formats import (
    accelerate,
    colossalai,
    dcp,
    deepspeed,
    huggingface,
    megatron,
    paddleflex,
    paddlenlp,
    tensorfiles,
    verl,
)
from anyshard.interop.formats.dcp import hf_shards
from anyshard.interop.source import ForeignSource
from anyshard.ranks.team import Team
from anyshard.storage import Store

# Asked in this order. A format comes before those whose files its own folders may contain.
FORMATS = (
    verl.FORMAT,
    paddleflex.FORMAT,
    paddlenlp.FORMAT,
    megatron.FORMAT,
    dcp.FORMAT,
    hf_shards.FORMAT,
    colossalai.FORMAT,
    deepspeed.FORMAT,
    accelerate.FORMAT,
    huggingface.FORMAT,
    paddlenlp.PARENT_FORMAT,
    colossalai.PARENT_FORMAT,
    tensorfiles.FORMAT,
)


def open_foreign(team: Team, store: Store, file: str | None = None) -> ForeignSource | None:
    """The checkpoint in a folder, or in one file of it. None if it is of no known format.

    Not collective: every rank must see the files.
    """
    folder, formats = Folder(team, store), list(FORMATS)
    if file is not None and any(format.stands_for_folder(file) for format in FORMATS):
        file = None
        formats.remove(paddlenlp.FORMAT)  # the user has named a file that is none of its own
    for format in formats:
        try:
            with expecting(format.name, folder.where(file)):
                source = (
                    format.read_folder(folder) if file is None else format.read_file(folder, file)
                )
        except CorruptCheckpointError:
            if folder.has_changed():
                raise removed(folder.where(file)) from None
            raise
        if source is not None:
            return source
    return None
