"""Other tools' checkpoints, each presented to the engine as stored boxes.

A reader turns its tool's files into `ForeignState`: nested plain values, and tensors that are
still on disk. `ForeignSource` gives those the names that our own checkpoint would have.
"""

from anyshard.engine.read.source import Source
from anyshard.interop.contents import ForeignState, step_in
from anyshard.interop.files import Folder, expecting
from anyshard.interop.formats import colossalai, dcp, deepspeed, huggingface
from anyshard.interop.formats.paddlenlp import open_paddlenlp
from anyshard.interop.shards import INDEX_SUFFIX, recognise
from anyshard.interop.source import ForeignSource
from anyshard.ranks.team import Team
from anyshard.storage import Store

_READERS = (
    (dcp.NAME, dcp.read_dcp),
    (colossalai.NAME, colossalai.read_optimizer_folder),
    (deepspeed.NAME, huggingface.read_around_deepspeed),
    (huggingface.NAME, huggingface.read_huggingface),
    (colossalai.NAME, colossalai.read_parent),
)


def open_foreign(team: Team, folder: Store, file: str | None = None) -> Source | None:
    """The checkpoint in a folder, or in one file of it. None if no reader knows it.

    Not collective: every rank must see the files.
    """
    if (source := open_paddlenlp(team, folder, file)) is not None:
        return source
    top = Folder(team, folder)
    if file is not None and not _stands_for_its_folder(file):
        with expecting("its tool", top.where(file)):
            contents = _read_file(top, file)
        return None if contents is None else ForeignSource(top, top.where(file), contents)
    for tool, read in _READERS:
        with expecting(tool, top.where()):
            if (contents := read(top)) is not None:
                return ForeignSource(top, top.where(), contents)
    return None


def _stands_for_its_folder(name: str) -> bool:
    return name in (dcp.METADATA, "latest") or (
        deepspeed.is_part(name) and name != deepspeed.WEIGHTS
    )


def _read_file(folder: Folder, name: str) -> ForeignState | None:
    if name == deepspeed.WEIGHTS:
        return deepspeed.read_weights(folder)
    if colossalai.is_optimizer_index(name):
        return colossalai.read_optimizer_index(folder, name)
    if name.endswith(INDEX_SUFFIX) or name in huggingface.MODELS:
        return huggingface.read_model_file(folder, name)
    if (loaded := recognise(folder, name)) is None:
        return None
    format = "torch.save" if loaded.metadata is None else "safetensors"
    step = step_in(loaded.value)
    return ForeignState(
        format, loaded.value, ordered=loaded.ordered, origin=loaded.origin, step=step
    )
