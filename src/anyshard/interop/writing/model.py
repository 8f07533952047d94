"""Which of a source's tensors go into model files, and under which keys."""

import re
from collections import Counter
from typing import NamedTuple

from anyshard.engine.read.source import Source
from anyshard.errors import CheckpointError, some
from anyshard.format.dtypes import VALUE
from anyshard.format.foreign import ADAPTER_CONFIG, ADAPTER_FILE, CONFIG, DESCRIPTIONS
from anyshard.format.names import unescape
from anyshard.interop.writing.job import Job

# The reader gives an adapter's tensors their names in a live model; its file has them without this.
_ADAPTER_NAME = re.compile(
    r"(?<=magnitude_vector)\.default\.weight$|(\.modules_to_save)?\.default(?![^.])"
)


class ModelFiles(NamedTuple):
    """What goes into a folder that `from_pretrained` can read."""

    keys: dict[str, str]  # by name; ties are left out
    ties: dict[str, str]  # likewise, those that a reader must restore
    assets: dict[str, bytes]
    single_file: str | None  # the name of the one file, if its reader takes no index


def _paths(source: Source, prefix: str) -> dict[str, str]:
    return {
        name: unescape(name.removeprefix(f"{prefix}/").replace("/", "."))
        for name, entry in source.entries.items()
        if name.startswith(f"{prefix}/") and entry.dtype != VALUE
    }


def model_of(job: Job) -> ModelFiles:
    """The config stays only if the chosen weights have the paths of those that it describes."""
    source, assets = job.source, job.assets()
    paths = _paths(source, job.weights)
    own = _paths(source, source.weights) if source.weights else paths
    by_path = {path: name for name, path in paths.items()}
    # An average of the model, such as `AveragedModel`, holds it as `module`.
    twins = {name: by_path.get(p) or by_path.get(f"module.{p}") for name, p in own.items()}
    keys = paths
    if not all(twins.values()):
        if dropped := [name for name in DESCRIPTIONS if assets.pop(name, None) is not None]:
            job.note(f"{dropped[0]} is left out, since it describes other weights than these")
    else:
        keys = {twins[name] or name: key for name, key in _keys(source, own).items()}
    if clashes := [key for key, n in Counter([*keys.values(), "__metadata__"]).items() if n > 1]:
        raise CheckpointError(
            f"two things in the model files would be named {some(clashes)}. Choose other --weights"
        )
    adapter = ADAPTER_CONFIG in assets and CONFIG not in assets
    if adapter and source.manifest is None:
        keys = {name: _ADAPTER_NAME.sub("", key) for name, key in keys.items()}
    ties = {name: key for name, key in keys.items() if job.scanner.index.tied_to(name) in keys}
    keys = {name: key for name, key in keys.items() if name not in ties}
    return ModelFiles(keys, ties, assets, ADAPTER_FILE if adapter else None)


def _keys(source: Source, paths: dict[str, str]) -> dict[str, str]:
    """An adapter's file has keys of its own, and leaves the base model out."""
    if source.manifest is None:
        return paths
    tensors, adapter = source.manifest.tensors, ADAPTER_FILE in source.manifest.copies
    keys = {name: tensors[name].key or ("" if adapter else path) for name, path in paths.items()}
    return {name: key for name, key in keys.items() if key}
