"""Files that go beside the weights, such as a tokenizer's."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from anyshard.engine.commit.folder import SCRATCH, token_of
from anyshard.errors import CheckpointError, printable
from anyshard.format.foreign import ADAPTER_FILE, MODEL_FILE, MODEL_INDEX
from anyshard.format.manifest import MANIFEST
from anyshard.format.schema import is_inside

_RESERVED = (MANIFEST, MODEL_INDEX, MODEL_FILE, ADAPTER_FILE, "state")


class Assets:
    """The `assets` option: files that are committed with each checkpoint.

    Objects with `save_pretrained` are rendered once. Paths and dicts are read at each save.
    """

    def __init__(self, assets: Any) -> None:
        if isinstance(assets, str | os.PathLike | Mapping) or hasattr(assets, "save_pretrained"):
            assets = [assets]
        elif not (assets is None or isinstance(assets, Iterable)):
            raise TypeError(f"`assets` cannot take a {type(assets).__name__}")
        self._sources = [_render(item) for item in assets or ()]
        self.read()  # so that a wrong path shows now, not at the first save

    def read(self) -> dict[str, bytes]:
        files: dict[str, bytes] = {}
        for source in self._sources:
            files.update(source if isinstance(source, Mapping) else _read(source))
        for name, data in files.items():
            first = str(name).partition("/")[0]
            ours = first in _RESERVED or first.startswith(SCRATCH) or token_of(first)
            if not isinstance(name, str) or not is_inside(name) or ours:
                raise CheckpointError(
                    f"an asset cannot be named {printable(name)}: the name must lie inside the "
                    "checkpoint, and not be one of its own"
                )
            if not isinstance(data, bytes):
                raise CheckpointError(f"the asset {printable(name)} must be given as bytes")
        return files


def _render(item: Any) -> Mapping[str, bytes] | Path:
    if hasattr(item, "save_pretrained"):
        with tempfile.TemporaryDirectory() as folder:
            item.save_pretrained(folder)
            return _read(Path(folder))
    if isinstance(item, Mapping):
        return item
    if isinstance(item, str | os.PathLike):
        return Path(item).expanduser().absolute()
    raise TypeError(
        "an asset is a path, a dict from file name to bytes, or an object with save_pretrained; "
        f"not a {type(item).__name__}"
    )


def _read(path: Path) -> dict[str, bytes]:
    try:
        if not path.is_dir():
            return {path.name: path.read_bytes()}
        files = sorted(file for file in path.rglob("*") if file.is_file())
        return {file.relative_to(path).as_posix(): file.read_bytes() for file in files}
    except OSError as error:
        where = printable(path)
        raise CheckpointError(f"cannot read the asset {where}: {error.strerror}") from error
