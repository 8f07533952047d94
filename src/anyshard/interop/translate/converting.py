"""Translates between Paddle and PyTorch without a live state, as conversions do."""

from functools import partial
from typing import NamedTuple

from anyshard.engine.read.index import EntryIndex
from anyshard.engine.read.source import Source
from anyshard.errors import CheckpointError, StateMismatchError, log, printable
from anyshard.format.foreign import CONFIG
from anyshard.format.names import is_under, join
from anyshard.interop.translate import adam, configs, decoders, formers, modules
from anyshard.interop.translate.modules import SavedModule, Translation, Transpose, saved_modules
from anyshard.interop.translate.recast import Recast
from anyshard.ranks.team import Team

_CURE = (
    "Give --transpose PATTERN, a regular expression, for the saved matrices that are to be "
    "transposed; the others are not. Known without it: Llama, Qwen2 and Mistral"
)


class Translated(NamedTuple):
    """A source in the other framework's form, and the files to write in place of its own."""

    source: Source
    files: dict[str, bytes]


def _dtype(module: SavedModule) -> str:
    return next((t.dtype for t in module.tensors.values() if "float" in t.dtype), "float32")


def as_transformers(
    team: Team, source: Source, key: str, transpose: Transpose
) -> Translated | None:
    """What Paddle saved, as PyTorch would have. None if Paddle did not save it.

    The weights, under `key`, must cross. Whatever else cannot is left out, with a warning.
    """
    saved, rule = saved_modules(source), modules.transpose_rule(transpose)
    if key not in saved or saved[key].framework != "paddle":
        return None
    if any(path.endswith(".lora_A") for path in saved[key].tensors) and transpose is None:
        raise CheckpointError(
            f"{printable(source.path)} holds a LoRA adapter of PaddleNLP's. Merge it into its base "
            "model there, and convert that"
        )
    config, files = configs.saved_config(source), {}
    for prefix, module in saved.items():
        family = decoders.family_of(module.tensors)
        try:
            known = decoders.to_transformers(module, family, config) if family else Translation()
            if source.format == formers.TOOL and not family:
                known = formers.to_transformers(module, config)
            if family and config and prefix == key:
                tied = decoders.saved_tied(module, family, config)
                theirs = configs.for_transformers(config, family, tied, _dtype(module))
                files[CONFIG] = configs.encode_json(theirs)
            tensors = modules.complete(module, known, rule, _CURE)
            source = modules.recast(team, source, tensors, "torch")
        except StateMismatchError as error:
            if prefix == key:
                raise
            source = _without(source, prefix, error)
    for prefix in EntryIndex(source.entries).optimizers:
        try:
            wanted = partial(is_under, prefix=prefix)
            source = adam.translate_optimizers(team, source, wanted, to_paddle=False)
        except StateMismatchError as error:
            source = _without(source, prefix, error)
    return Translated(source, files)


def _without(source: Source, prefix: str, reason: Exception) -> Source:
    log.warning("%s is left out: %s", printable(prefix), reason)
    result = Recast(source)
    result.entries = {n: e for n, e in source.entries.items() if not is_under(n, prefix)}
    return result


def as_paddlenlp(team: Team, source: Source, key: str, transpose: Transpose) -> Translated | None:
    """What PyTorch saved, as PaddleNLP would have. None if Paddle saved it."""
    module, rule = saved_modules(source).get(key), modules.transpose_rule(transpose)
    if module is None or module.framework == "paddle":
        return None
    config = configs.saved_config(source)
    family, known, files = config.get("model_type"), Translation(), {}
    if isinstance(family, str) and family in decoders.FAMILIES:
        embedding = f"model.{decoders.EMBEDDING}"
        tied = bool(config.get("tie_word_embeddings")) and embedding in module.tensors
        if tied and decoders.HEAD not in module.tensors:  # PaddleNLP wants it under both names
            source, name = Recast(source), join(key, embedding)
            source.entries[join(key, decoders.HEAD)] = source.entries[name]._replace(alias=name)
            module = saved_modules(source)[key]
        tied = tied and family != "mistral"
        known = decoders.to_paddlenlp(module, family, config, tied)
        theirs = configs.for_paddlenlp(config, family, tied, _dtype(module))
        files[CONFIG] = configs.encode_json(theirs)
    source = modules.recast(team, source, modules.complete(module, known, rule, _CURE), "paddle")
    source = adam.translate_optimizers(team, source, lambda _: True, to_paddle=True)
    return Translated(source, files)
