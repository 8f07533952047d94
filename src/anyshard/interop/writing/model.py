"""Which of a source's tensors go into model files, and under which keys."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from anyshard.engine.read.source import Source
from anyshard.engine.shards import MappedBox
from anyshard.errors import CheckpointError, printable, some
from anyshard.format.dtypes import VALUE
from anyshard.format.foreign import ADAPTER_CONFIG, ADAPTER_FILE, CONFIG, DESCRIPTIONS
from anyshard.format.manifest import EXPORTED, Manifest
from anyshard.format.names import natural, unescape, without_custom_state
from anyshard.interop.translate import configs, experts
from anyshard.interop.writing.job import Job, Output
from anyshard.layout import Box
from anyshard.layout.strided import StridedBox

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
    mapped: Mapping[str, tuple[MappedBox, ...]] = {}  # by name; these take the place of the key
    renamed: bool = False  # transformers itself has chosen keys that differ from the paths


def paths_of(source: Source, prefix: str) -> dict[str, str]:
    """By name, the key that each tensor under a prefix has in its model's `state_dict`."""
    return {
        name: unescape(without_custom_state(name).removeprefix(f"{prefix}/").replace("/", "."))
        for name, entry in source.entries.items()
        if name.startswith(f"{prefix}/") and entry.dtype != VALUE
    }


def model_of(job: Job) -> ModelFiles:
    """The config stays only if the chosen weights have the paths of those that it describes."""
    source, assets = job.source, job.assets()
    paths = paths_of(source, job.weights)
    own = paths_of(source, source.weights) if source.weights else paths
    by_path = {path: name for name, path in paths.items()}
    # An average of the model, such as `AveragedModel`, holds it as `module`.
    twins = {name: by_path.get(p) or by_path.get(f"module.{p}") for name, p in own.items()}
    keys, mapped, renamed = paths, {}, False
    if not _stand_for(source, twins):
        if dropped := [name for name in DESCRIPTIONS if assets.pop(name, None) is not None]:
            job.note(f"{dropped[0]} is left out, since it describes other weights than these")
    elif source.manifest is None:
        keys = {twins[name] or name: key for name, key in own.items()}
    else:
        stored = _keys(source.manifest, own)
        keys = {twins[name] or name: key for name, key in stored.items()}
        mapped = {twins[n] or n: b for n, b in _mapped(source.manifest).items() if n in twins}
        renamed = bool(mapped) or any(own[name] != key for name, key in stored.items())
    # Keys that a save has chosen are distinct. A tie's path may well equal one of them.
    uses = Counter([*keys.values(), "__metadata__"])
    if not renamed and (clashes := [key for key, n in uses.items() if n > 1]):
        raise CheckpointError(
            f"two things in the model files would be named {some(clashes)}. Choose other --weights"
        )
    adapter = ADAPTER_CONFIG in assets and CONFIG not in assets
    if adapter and source.manifest is None:
        if source.includes_base:
            keys = {name: key for name, key in keys.items() if _ADAPTER_NAME.search(key)}
        keys = {name: _ADAPTER_NAME.sub("", key) for name, key in keys.items()}
    ties = {name: key for name, key in keys.items() if job.scanner.index.tied_to(name) in keys}
    keys = {name: key for name, key in keys.items() if name not in ties}
    model = ModelFiles(keys, ties, assets, ADAPTER_FILE if adapter else None, mapped, renamed)
    if CONFIG in assets and not renamed and source.model_files != EXPORTED:
        return _by_table(source, model)
    return model


def _stand_for(source: Source, twins: Mapping[str, str | None]) -> bool:
    """Whether each of the model's weights has a twin. A mapped one's must have its shape, too."""
    stored = source.manifest.tensors if source.manifest else {}
    return all(
        twin and not (stored and stored[name].mapped and stored[name].shape != stored[twin].shape)
        for name, twin in twins.items()
    )


def _keys(manifest: Manifest, paths: dict[str, str]) -> dict[str, str]:
    """The keys of a checkpoint of ours. What its export kept out of the model files stays out."""
    tensors, adapter = manifest.tensors, ADAPTER_FILE in manifest.fixed_names
    keys = {}
    for name, path in paths.items():
        entry = tensors[name]
        in_state_files = entry.cut is not None and entry.key is None and entry.role != "state"
        ignored = in_state_files and manifest.weights is not None and CONFIG in manifest.extras
        if entry.key or not (adapter or ignored):
            keys[name] = entry.key or path
    return keys


def _mapped(manifest: Manifest) -> dict[str, tuple[MappedBox, ...]]:
    shards = {name: entry.mapped for name, entry in manifest.tensors.items() if entry.mapped}
    filled: Counter[str] = Counter()
    for shard in (shard for some_shards in shards.values() for shard in some_shards):
        filled[shard.key] += prod(shard.shape)
    return {
        name: tuple(
            MappedBox(s.key, s.key_shape, s.place, zeros=prod(s.key_shape) - filled[s.key])
            for s in some_shards
        )
        for name, some_shards in shards.items()
    }


def _by_table(source: Source, model: ModelFiles) -> ModelFiles:
    """The saved form of weights that have their names in memory, as far as our table knows it.

    transformers could say more, but only by building a model from the checkpoint's config.
    """
    if any(source.entries[name].origin == "paddle" for name in model.keys):
        return model
    try:
        config = configs.parse_config(model.assets[CONFIG])
    except CheckpointError:  # a user's asset of that name may hold anything
        return model
    names = {key: name for name, key in (model.keys | model.ties).items()}
    shapes = {key: source.entries[name].shape for key, name in names.items()}
    keys, ties = dict(model.keys), dict(model.ties)
    mapped: dict[str, list[MappedBox]] = defaultdict(list)
    for saved, (key, box, shape) in experts.as_saved(config, shapes).items():
        name = names[key]
        if shape == shapes[key] and box == Box.whole(shape):
            (keys if name in keys else ties)[name] = saved
        elif box.size:
            mapped[name].append(MappedBox(saved, shape, StridedBox.contiguous(box)))
    return model._replace(keys=keys, ties=ties, mapped={n: tuple(b) for n, b in mapped.items()})


def outputs_of(job: Job, model: ModelFiles) -> dict[str, Output]:
    """The tensors of the model files by key, in the order of their entries' names."""
    outputs: dict[str, Output] = {}
    parts: dict[str, list[tuple[Output, StridedBox]]] = defaultdict(list)
    for name in sorted(model.keys, key=natural):
        whole = job.output(name)
        if name not in model.mapped:
            outputs.setdefault(model.keys[name], whole)
        for box in model.mapped.get(name, ()):
            parts[box.key].append((whole, box.place))
            joined = Output(whole.name, whole.dtype, box.shape, parts=parts[box.key])
            if outputs.setdefault(box.key, joined).dtype != whole.dtype:
                raise CheckpointError(
                    f"{printable(box.key)} would join tensors of different dtypes. Give --dtype"
                )
    return outputs
