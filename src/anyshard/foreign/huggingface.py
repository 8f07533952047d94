"""Hugging Face's safetensors files and folders."""

from contextlib import closing

import msgspec

from anyshard.engine.fetch import Files
from anyshard.engine.folder import INDEX
from anyshard.engine.source import Entry, Listed, Stored
from anyshard.engine.team import Team
from anyshard.format.dtypes import BY_TAG
from anyshard.format.header import decode_header, header_size
from anyshard.format.names import join
from anyshard.format.schema import damaged, is_inside, parse
from anyshard.layout import Box
from anyshard.storage import Store, locate, read_metadata, read_range

_SINGLE = "model.safetensors"


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def read_safetensors(folder: Store, path: str) -> dict[str, Stored]:
    where = locate(folder, path)
    try:
        with closing(folder.open(path)) as reader:
            size = header_size(read_range(reader, 0, min(8, reader.size)), reader.size, where)
            slots = decode_header(read_range(reader, 0, size), reader.size, where)
    except FileNotFoundError:
        raise damaged(where, "it is missing") from None
    return {
        key: Stored(Box.whole(s.shape), BY_TAG[s.dtype].name, path, size + s.data_offsets[0])
        for key, s in slots.items()
    }


def open_huggingface(team: Team, folder: Store, file: str | None) -> Listed | None:
    listing = folder.list() if file is None else {}
    if file is not None or _SINGLE in listing:
        tensors = read_safetensors(folder, file or _SINGLE)
    elif INDEX in listing:
        where = locate(folder, INDEX)
        index = parse(read_metadata(folder, INDEX), _Index, where).weight_map
        if not all(map(is_inside, index.values())):
            raise damaged(where, "it names a file outside its folder")
        files = {path: read_safetensors(folder, path) for path in set(index.values())}
        for key, path in index.items():
            if key not in files[path]:
                raise damaged(locate(folder, path), f"it lacks {key}, which the index places there")
        tensors = {key: files[path][key] for key, path in index.items()}
    else:
        return None
    source = Listed(locate(folder, file or ""), Files(team, folder), "Hugging Face")
    source.weights = "model"
    for key, stored in tensors.items():
        source.add(join("model", key), Entry(stored.dtype, stored.box.shape, "parameter"), [stored])
    return source
