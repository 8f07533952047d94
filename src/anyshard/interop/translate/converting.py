"""Crossing without a live state, as conversions do."""

import logging
from functools import partial
from typing import NamedTuple

from anyshard.engine.read.source import Source
from anyshard.errors import CheckpointError, StateMismatchError, printable
from anyshard.format.names import GROUP, is_under, join
from anyshard.interop.translate import adam, configs, decoders
from anyshard.interop.translate.modules import (
    SavedModule,
    Transpose,
    complete,
    patterns_judge,
    recast,
    saved_modules,
)
from anyshard.interop.translate.recast import Recast

log = logging.getLogger("anyshard")

_CURE = (
    "Give --transpose PATTERN, a regular expression, for the saved matrices that are to be "
    "transposed; the others are not. Known without it: Llama, Qwen2 and Mistral"
)


class Converted(NamedTuple):
    source: Source
    files: dict[str, bytes] | None  # to be written in place of the source's own


def _weights(source: Source, key: str | None) -> SavedModule | None:
    return saved_modules(source).get(key or source.weights or "model")


def _dtype(source: Source, module: SavedModule) -> str:
    dtypes = (source.entries[join(module.prefix, path)].dtype for path in module.shapes)
    return next((dtype for dtype in dtypes if "float" in dtype), "float32")


def as_transformers(
    source: Source, transpose: Transpose = None, key: str | None = None
) -> Converted:
    """What Paddle saved, as PyTorch would have. Anything else is left as it is.

    The weights, under `key`, must cross. Whatever else cannot is left out, with a warning.
    """
    weights, judge = _weights(source, key), patterns_judge(transpose) or (lambda *_: None)
    if weights is None or weights.framework != "paddle":
        return Converted(source, None)
    if any(path.endswith(".lora_A") for path in weights.shapes) and transpose is None:
        raise CheckpointError(
            f"{printable(source.path)} holds a LoRA adapter of PaddleNLP's. Merge it into its base "
            "model there, and convert that"
        )
    config, files = configs.saved_config(source), {}
    for module in saved_modules(source).values():
        family, known, body = decoders.family_of(module.shapes), {}, ("", "")
        try:
            if family is not None:
                tied = decoders.saved_tied(module.shapes, module.aliases, family, config)
                known = decoders.to_transformers(module.shapes, family, config, tied)
                body = f"{family}.", "model."
                if config and module == weights:
                    theirs = configs.for_transformers(config, family, tied, _dtype(source, module))
                    files[configs.CONFIG] = configs.encode(theirs)
            recipes = complete(module, known, body, judge, _CURE)
            source = recast(source, module.prefix, recipes, "torch")
        except StateMismatchError as error:
            if module == weights:
                raise
            source = _without(source, module.prefix, error)
    for prefix in {name.partition(f"/{GROUP}/")[0] for name in source.entries if GROUP in name}:
        try:
            result = Recast(source)
            adam.translate_optimizers(result, False, partial(is_under, prefix=prefix), None)
            source = result
        except StateMismatchError as error:
            source = _without(source, prefix, error)
    return Converted(source, files)


def _without(source: Source, prefix: str, reason: Exception) -> Source:
    log.warning("%s is left out: %s", printable(prefix), reason)
    result = Recast(source)
    result.entries = {n: e for n, e in source.entries.items() if not is_under(n, prefix)}
    return result


def as_paddlenlp(source: Source, transpose: Transpose = None, key: str | None = None) -> Converted:
    """What PyTorch saved, as PaddleNLP would have. What Paddle saved is left as it is."""
    module, judge = _weights(source, key), patterns_judge(transpose) or (lambda *_: None)
    if module is None or module.framework == "paddle":
        return Converted(source, None)
    config = configs.saved_config(source)
    family, known, body, files = config.get("model_type"), {}, ("", ""), {}
    if isinstance(family, str) and family in decoders.FAMILIES:
        shapes, embedding = dict(module.shapes), f"model.{decoders.EMBEDDING}"
        tied = bool(config.get("tie_word_embeddings")) and embedding in shapes
        if tied and decoders.HEAD not in shapes:  # PaddleNLP wants it under both names
            source = Recast(source)
            name = join(module.prefix, embedding)
            head = source.entries[name]._replace(alias=name)
            source.entries[join(module.prefix, decoders.HEAD)] = head
            module = saved_modules(source)[module.prefix]
        tied = tied and family != "mistral"
        known = decoders.to_paddlenlp(module.shapes, family, config, tied)
        body = "model.", f"{family}."
        config = configs.for_paddlenlp(config, family, tied, _dtype(source, module))
        files[configs.CONFIG] = configs.encode(config)
    recipes = complete(module, known, body, judge, _CURE)
    result = Recast(recast(source, module.prefix, recipes, "paddle"))
    adam.translate_optimizers(result, True, lambda _: True, None)
    return Converted(result, files)
