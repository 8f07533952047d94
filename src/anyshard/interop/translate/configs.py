"""config.json: how it is read and written, and translated between PaddleNLP and transformers."""

import json
from contextlib import suppress
from math import inf
from typing import Any

from anyshard.engine.read.source import Source
from anyshard.errors import CheckpointError, printable
from anyshard.format.foreign import CONFIG
from anyshard.interop.files import parse_json
from anyshard.interop.translate.decoders import FAMILIES, Config
from anyshard.storage import locate, read_metadata

_SHARED = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "hidden_act"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings", "rms_norm_eps"),
    *("initializer_range", "attention_dropout", "bos_token_id", "eos_token_id", "pad_token_id"),
    "rope_theta",
)


def parse_config(data: bytes, where: str = CONFIG) -> dict[str, Any]:
    return parse_json(data, dict[str, Any], where)


def encode_json(value: Config) -> bytes:
    """As transformers and PaddleNLP write their configs."""
    return json.dumps(value, indent=2, sort_keys=True).encode() + b"\n"


def saved_config(source: Source) -> dict[str, Any]:
    """Empty if this rank sees none."""
    with suppress(FileNotFoundError):
        if (folder := source.folder) is not None:
            return parse_config(read_metadata(folder, CONFIG), locate(folder, CONFIG))
    return {}


def _base(config: Config, family: str, tied: bool, dtype: str) -> dict[str, Any]:
    return {key: config[key] for key in _SHARED if key in config} | {
        "architectures": [f"{FAMILIES[family]}ForCausalLM"],
        "model_type": family,
        "tie_word_embeddings": tied,
        "dtype": dtype,
    }


def _refuse(config: Config, library: str, what: str) -> CheckpointError:
    return CheckpointError(
        f"{CONFIG} asks for {printable(what)}, which {printable(config.get('model_type'))} in "
        f"{library} does not have, so the converted model would compute something else"
    )


def for_transformers(config: Config, family: str, tied: bool, dtype: str) -> dict[str, Any]:
    result, kind = _base(config, family, tied, dtype), config.get("rope_scaling_type")
    for key in ("alibi", "use_long_sequence_strategies"):
        if config.get(key):
            raise _refuse(config, "transformers", key)
    if family != "llama":  # PaddleNLP's others ignore all scaling, and their sliding window
        return result | {"sliding_window": None}
    if (config.get("rope_scaling") or {}).get("rope_type") == "llama3":
        result["rope_scaling"] = config["rope_scaling"]
    elif kind == "linear":
        result["rope_scaling"] = {"rope_type": kind, "factor": config["rope_scaling_factor"]}
    elif kind is not None:
        raise _refuse(config, "transformers", f"the rotary scaling {kind}")
    return result


def _slides(config: Config, family: str) -> bool:
    """Whether transformers hides distant tokens in some layer. The defaults are its own."""
    window = config.get("sliding_window", 4096)
    if family == "llama" or not window or window >= config.get("max_position_embeddings", inf):
        return False
    if family == "mistral":
        return True
    late = config.get("num_hidden_layers", 32) > config.get("max_window_layers", 28)
    kinds = config.get("layer_types")
    return bool(
        config.get("use_sliding_window") and ("sliding_attention" in kinds if kinds else late)
    )


def for_paddlenlp(config: Config, family: str, tied: bool, dtype: str) -> dict[str, Any]:
    result = _base(config, family, tied, dtype)
    rope = dict(config.get("rope_parameters") or config.get("rope_scaling") or {})
    if "rope_theta" in rope:
        result["rope_theta"] = rope.pop("rope_theta")
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if family == "llama" and kind == "llama3":
        result["rope_scaling"] = rope
    elif family == "llama" and kind == "linear":
        result |= {"rope_scaling_type": kind, "rope_scaling_factor": rope["factor"]}
    elif kind != "default":
        raise _refuse(config, "PaddleNLP", f"the rotary scaling {kind}")
    for key in ("attention_bias", "mlp_bias"):
        if config.get(key) and family != "qwen2":
            raise _refuse(config, "PaddleNLP", key)
    if _slides(config, family):
        raise _refuse(config, "PaddleNLP", "a sliding_window")
    width = config.get("head_dim")
    if width and width * config.get("num_attention_heads", 0) != config.get("hidden_size"):
        raise _refuse(config, "PaddleNLP", "a head_dim of its own")
    return result
