"""A foreign state dict, under the names that the model's tensors have in our checkpoints."""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

from anyshard.format.names import join, unescape
from anyshard.interop.files import MalformedError
from anyshard.interop.tensors import LazyTensor
from anyshard.interop.translate.experts import as_in_memory
from anyshard.interop.translate.fitting import Fit
from anyshard.interop.translate.pretrained import PretrainedFolder, as_loaded
from anyshard.interop.translate.wrappers import plain_paths

_EMBEDDINGS = (
    "model.embed_tokens.weight",
    "model.decoder.embed_tokens.weight",
    "model.language_model.embed_tokens.weight",
    "transformer.wte.weight",
    "transformer.word_embeddings.weight",
)
_GENERATIVE = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_HEAD = "lm_head.weight"
_PEFT = "base_model.model."
_ADAPTED = r"lora_A|lora_B|lora_embedding_A|lora_embedding_B|lora_magnitude_vector|ia3_l"


class NamedWeights(NamedTuple):
    """A module's state dict under our names. All but `paths` go by entry name."""

    prefix: str
    tensors: dict[str, Any]
    ties: dict[str, str]  # to the name that is stored
    masters: dict[str, LazyTensor]
    buffers: set[str]
    paths: dict[str, str]  # entry names, by the paths that an optimizer may know them under


def weights_of(prefix: str, saved: Mapping[Any, Any], fit: Fit) -> NamedWeights:
    """Undoes what wrappers, PEFT and `save_pretrained` do to names, and finds the ties."""
    contents, main, live = fit.contents, prefix == fit.main, None
    if fit.guide is not None and prefix in fit.guide.modules:
        names = (name for name in fit.guide.shapes if name.startswith(f"{prefix}/"))
        live = {unescape(name[len(prefix) + 1 :]) for name in names}
    plain = plain_paths(saved, live)
    tensors = {path: saved[key] for key, path in plain.items()}
    if len(tensors) != len(plain):
        raise MalformedError(f"two tensors of {prefix} differ only in their wrappers")
    by_table = partial(_by_table, contents.config if main else {}, live)
    if main and contents.adapter:
        tensors = _with_adapter_name(tensors, live)
    elif main and fit.live and fit.live.models and isinstance(contents, PretrainedFolder):
        tensors = as_loaded(prefix, tensors, fit, by_table)
    else:
        tensors = by_table(tensors)

    stored: dict[Hashable, str] = {}
    named, ties = {join(prefix, path): value for path, value in tensors.items()}, {}
    for name, value in named.items():
        if isinstance(value, LazyTensor) and stored.setdefault(value.identity, name) != name:
            ties[name] = stored[value.identity]
    paths = {path: join(prefix, path) for path in tensors}
    paths |= {str(key): join(prefix, path) for key, path in plain.items() if path in tensors}
    masters, buffers = {}, set()
    if main:
        saved_masters = {paths[key]: t for key, t in contents.masters.items() if key in paths}
        masters = {ties.get(name, name): master for name, master in saved_masters.items()}
        buffers = {paths[key] for key in contents.buffers if key in paths}
    return NamedWeights(prefix, named, ties, masters, buffers, paths)


def _by_table(
    config: Mapping[str, Any], live: Collection[str] | None, tensors: dict[str, Any]
) -> dict[str, Any]:
    """What can be undone of `save_pretrained` with no transformers model to ask."""
    tensors = as_in_memory(config, tensors, live)
    if "model_type" in config and live:
        tensors = _with_base_prefix(tensors, live)
    if embedding := _tied_embedding(config, tensors):
        tensors[_HEAD] = tensors[embedding]
    return tensors


def _with_base_prefix(tensors: dict[str, Any], live: Collection[str]) -> dict[str, Any]:
    """A transformers model with a head and the one without differ by a prefix, such as `bert.`."""
    if any(path in live for path in tensors):
        return tensors
    forms = [{f"{base}.{path}": value for path, value in tensors.items()} for base in _bases(live)]
    for base in _bases(tensors):
        forms.append({path.removeprefix(f"{base}."): value for path, value in tensors.items()})
    fitting = [f for f in forms if len(f) == len(tensors) and 2 * len(f.keys() & live) > len(live)]
    return fitting[0] if len(fitting) == 1 else tensors


def _bases(paths: Collection[str]) -> list[str]:
    """The first segment of most paths, if there is one."""
    counts = Counter(path.partition(".")[0] for path in paths)
    return [base for base, count in counts.items() if 2 * count > len(paths)]


def _tied_embedding(config: Mapping[str, Any], tensors: Collection[str]) -> str | None:
    """The tensor that stands for the head which `save_pretrained` left out."""
    kinds = config.get("architectures")
    generative = isinstance(kinds, list) and any(str(k).endswith(_GENERATIVE) for k in kinds)
    if not generative or config.get("tie_word_embeddings") is not True or _HEAD in tensors:
        return None
    return next((name for name in _EMBEDDINGS if name in tensors), None)


def _with_adapter_name(tensors: dict[str, Any], live: Collection[str] | None) -> dict[str, Any]:
    """PEFT's files leave out the adapter's name, which the model has in every path."""
    if live is None:
        return {_default_adapter(path): value for path, value in tensors.items()}
    marker = re.compile(rf"\.(?:{_ADAPTED}|modules_to_save)\.([^.]+)")
    adapters = {found[1] for path in live if (found := marker.search(path))}
    adapter = re.escape(adapters.pop() if len(adapters) == 1 else "default")
    own = re.compile(
        rf"(?<=magnitude_vector)\.{adapter}\.weight$|(\.modules_to_save)?\.{adapter}\b(?![^.])"
    )
    paths = {own.sub("", path).removeprefix(_PEFT): path for path in live if own.search(path)}
    paths = {path.removeprefix(_PEFT): path for path in live} | paths
    return {paths.get(path.removeprefix(_PEFT), path): value for path, value in tensors.items()}


def _default_adapter(path: str) -> str:
    if path.endswith(".lora_magnitude_vector"):
        return f"{path}.default.weight"
    return re.sub(rf"\.({_ADAPTED})(?![^.])", r".\1.default", path, count=1)
