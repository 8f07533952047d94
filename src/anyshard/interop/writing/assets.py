"""The small files that travel with the weights: configs, tokenizers, model code."""

import io
import re
from codecs import BOM_UTF8
from itertools import accumulate

from anyshard.engine.commit.folder import list_files, looks_like_checkpoint, read_markers
from anyshard.engine.read.blocks import BATCH_BYTES
from anyshard.engine.read.source import Source
from anyshard.errors import CheckpointError, RemovedError, log, printable, some
from anyshard.format.foreign import (
    ADAPTER_FILE,
    DCP_METADATA,
    MODEL_INDEX,
    NOTICE_TO_DCP,
    NOTICE_TO_LIGHTNING,
    NOTICES_TO_TRAINER,
    TRAINER_STATE,
)
from anyshard.format.manifest import Blob
from anyshard.format.schema import damaged, is_inside
from anyshard.interop.files import Folder, opened
from anyshard.interop.translate.configs import encode_json, parse_config
from anyshard.ranks.team import Team
from anyshard.ranks.watchdog import note_progress
from anyshard.storage import read_range

# Besides what shows a checkpoint: other formats' weights, hidden files, and DeepSpeed's script.
_DATA = re.compile(
    r"\..*|.*\.(bin|pkl|h5|msgpack|gguf|onnx|onnx_data|ot|tflite|npz|pdz|pdstates)|zero_to_fp32\.py"
)
_FOLDERS = ("additional_chat_templates",)
_NOTICES = [
    (DCP_METADATA, NOTICE_TO_DCP),
    *NOTICE_TO_LIGHTNING.items(),
    *NOTICES_TO_TRAINER.items(),
]
_LARGEST = 100 << 20  # tokenizers reach a third of this


def read_assets(team: Team, source: Source) -> dict[str, bytes]:
    store, given = source.folder, source.provided_assets()
    if given is not None or store is None:
        return given or {}
    folder, activity = Folder(team, store), f"reading {printable(store.location)}"
    if source.manifest is not None:
        extras = dict(source.manifest.extras)
        for path in (MODEL_INDEX, ADAPTER_FILE):  # the target's weights bring their own
            extras.pop(path, None)
        for path, notice in _NOTICES:
            if extras.get(path) == Blob.of(notice):  # it is about that folder alone
                del extras[path]
        token = source.manifest.token
        return team.call(
            lambda: {p: _checked(folder, p, b, token) for p, b in extras.items()}, activity
        )
    if source.path != store.location:  # one file, whose neighbours may be anything
        return {}
    return team.call(lambda: assets_in(folder), activity)


def _checked(folder: Folder, path: str, blob: Blob, token: str) -> bytes:
    """One of our extras, of any size. It is in memory once."""
    content = io.BytesIO()
    with opened(folder.store, path) as reader:
        for at in range(0, blob.size if reader.size == blob.size else 0, BATCH_BYTES):
            content.write(read_range(reader, at, min(BATCH_BYTES, blob.size - at)))
            note_progress()
    if reader.size == blob.size and Blob.of(data := content.getvalue()) == blob:
        return data
    markers = read_markers(folder.store, list_files(folder.store))
    if any(path in owned for other, owned in markers.items() if other != token):
        raise RemovedError(
            f"{printable(folder.where(path))} was replaced by a later save to that folder, which "
            "is still running or was killed. Try again, or save that step again"
        )
    raise damaged(folder.where(path), "it has changed since it was saved")


def assets_in(folder: Folder) -> dict[str, bytes]:
    """What lies beside another tool's weights, and is not itself a part of its checkpoint."""
    listed = dict(folder.files)
    for name in set(folder.folders) & set(_FOLDERS):
        listed |= {f"{name}/{inner}": size for inner, size in folder.child(name).files.items()}
    sizes = {path: size for path, size in sorted(listed.items()) if _is_asset(path)}
    order = sorted(sizes, key=sizes.__getitem__)  # all are held at once, so the limit is for all
    totals = accumulate(sizes[path] for path in order)
    if large := [path for path, total in zip(order, totals, strict=True) if total > _LARGEST]:
        log.warning("too large to be copied as assets: %s", some(large))
    files = {path: folder.read(path) for path in sizes if path not in large}
    # transformers cannot read past the mark that some editors put first.
    return files | {p: d.removeprefix(BOM_UTF8) for p, d in files.items() if p.endswith(".json")}


def _is_asset(path: str) -> bool:
    is_checkpoint = looks_like_checkpoint(path) and path != TRAINER_STATE
    return is_inside(path) and not is_checkpoint and not _DATA.fullmatch(path)


def with_dtype(data: bytes, dtype: str) -> bytes:
    """`from_pretrained` casts the weights to whatever the config and its parts state."""
    config = parse_config(data)
    if config.get("quantization_config"):
        raise CheckpointError("the weights are quantized, which a cast would spoil. Drop --dtype")
    config.setdefault("dtype", dtype)
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        part.update({key: dtype for key in ("dtype", "torch_dtype") if key in part})
    return encode_json(config)
