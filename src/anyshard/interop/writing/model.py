"""Which of a source's tensors go into model files, and under which keys."""

import re
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from anyshard.engine.read.native import NativeSource
from anyshard.engine.read.source import Source
from anyshard.errors import CheckpointError, some
from anyshard.format.dtypes import VALUE
from anyshard.format.names import unescape
from anyshard.interop.translate import as_transformers
from anyshard.interop.writing.assets import DESCRIPTIONS
from anyshard.interop.writing.job import Job

_ADAPTER = "adapter_model.safetensors"
# The reader gives an adapter's tensors their names in a live model; its file has them without this.
_ADAPTER_NAME = re.compile(
    r"(?<=magnitude_vector)\.default\.weight$|(\.modules_to_save)?\.default(?![^.])"
)


class Model(NamedTuple):
    keys: dict[str, str]  # by name; ties are left out
    ties: dict[str, str]  # likewise, those that a reader must restore
    assets: dict[str, bytes]
    single_file: str | None  # the name of the one file, if its reader takes no index


def for_pytorch(job: Job) -> Job:
    """The job with Paddle's names and orientations translated, if its source has those."""
    source, files = as_transformers(job.source, job.transpose, job.weights)
    if source is job.source:
        return job
    return replace(job, source=source, replaced={**job.assets(), **(files or {})})


def _paths(source: Source, prefix: str) -> dict[str, str]:
    return {
        name: unescape(name.removeprefix(f"{prefix}/").replace("/", "."))
        for name, entry in source.entries.items()
        if name.startswith(f"{prefix}/") and entry.dtype != VALUE
    }


def model_of(job: Job) -> Model:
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
    adapter = "adapter_config.json" in assets and "config.json" not in assets
    if adapter and not isinstance(source, NativeSource):
        keys = {name: _ADAPTER_NAME.sub("", key) for name, key in keys.items()}
    ties = {name: key for name, key in keys.items() if source.entries[name].alias in keys}
    keys = {name: key for name, key in keys.items() if name not in ties}
    return Model(keys, ties, assets, _ADAPTER if adapter else None)


def _keys(source: Source, paths: dict[str, str]) -> dict[str, str]:
    """An adapter's file has keys of its own, and leaves the base model out."""
    if not isinstance(source, NativeSource):
        return paths
    tensors, adapter = source.manifest.tensors, _ADAPTER in source.manifest.copies
    keys = {name: tensors[name].key or ("" if adapter else path) for name, path in paths.items()}
    return {name: key for name, key in keys.items() if key}
