"""The small files that travel with the weights: configs, tokenizers, model code."""

import codecs
import json
import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from anyshard.engine.commit.folder import INDEX, looks_like_checkpoint
from anyshard.engine.read.native import NativeSource
from anyshard.engine.read.source import Source
from anyshard.errors import CheckpointError, printable, some
from anyshard.format.manifest import Blob
from anyshard.format.schema import damaged, is_inside
from anyshard.interop import log
from anyshard.storage import Store, locate, read_metadata

DESCRIPTIONS = ("config.json", "generation_config.json", "adapter_config.json")  # of the weights
TRAINING = re.compile(r"trainer_state\.json|.*\.(bin|pt|pth|pkl)")

_DATA = re.compile(
    r"\..*|.*\.(bin|pkl|h5|msgpack|gguf|onnx|onnx_data|ot|tflite|npz|pdz|pdstates)|zero_to_fp32\.py"
)
_FOLDERS = ("additional_chat_templates",)
_LARGEST = 100 << 20  # tokenizers reach a third of this


def read_assets(source: Source) -> dict[str, bytes]:
    folder, team = source.files.folder, source.files.team
    given: Mapping[str, bytes] | None = getattr(source, "assets", None)
    if given is not None:
        return dict(given)
    activity = f"reading {printable(folder.location)}"
    if isinstance(source, NativeSource):
        extras = {path: blob for path, blob in source.manifest.extras.items() if path != INDEX}
        return team.call(lambda: {p: _checked(folder, p, b) for p, b in extras.items()}, activity)
    if source.path != folder.location:  # one file, whose neighbours may be anything
        return {}
    return team.call(lambda: _beside(folder), activity)


def _checked(folder: Store, path: str, blob: Blob) -> bytes:
    try:
        data = read_metadata(folder, path)
    except FileNotFoundError:
        raise damaged(locate(folder, path), "it is missing") from None
    if Blob.of(data) != blob:
        raise damaged(locate(folder, path), "it has changed since it was saved")
    return data


def _beside(folder: Store) -> dict[str, bytes]:
    """What lies beside another tool's weights, and is not itself a part of its checkpoint."""
    items = folder.list()
    for name in items.keys() & _FOLDERS:
        items |= {f"{name}/{inner}": item for inner, item in folder.list(name).items()}
    sizes = {
        path: item.size
        for path, item in sorted(items.items())
        if not item.is_folder and is_inside(path) and not _DATA.fullmatch(path)
        if path == "trainer_state.json" or not looks_like_checkpoint(path)
    }
    order = sorted(sizes, key=sizes.__getitem__)  # all are held at once, so the limit is for all
    totals = accumulate(sizes[path] for path in order)
    if large := [path for path, total in zip(order, totals, strict=True) if total > _LARGEST]:
        log.warning("too large to be copied as assets: %s", some(large))
    files = {path: read_metadata(folder, path) for path in sizes if path not in large}
    # transformers cannot read past the mark that some editors put first.
    return {
        p: d.removeprefix(codecs.BOM_UTF8) if p.endswith(".json") else d for p, d in files.items()
    }


def parse_config(data: bytes) -> dict[str, Any]:
    try:
        config = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise damaged("config.json", error) from error
    if not isinstance(config, dict):
        raise damaged("config.json", "it is not a JSON object")
    return config


def with_dtype(data: bytes, dtype: str) -> bytes:
    """`from_pretrained` casts the weights to whatever the config and its parts state."""
    config = parse_config(data)
    if config.get("quantization_config"):
        raise CheckpointError("the weights are quantized, which a cast would spoil. Drop --dtype")
    config.setdefault("dtype", dtype)
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        part.update({key: dtype for key in ("dtype", "torch_dtype") if key in part})
    return json.dumps(config, indent=2, sort_keys=True).encode() + b"\n"
