"""Every architecture of transformers, built tiny from its default config.

Sizes are shrunk by what their names suggest, in a few ways, and the first way that gives a small
model is taken. The models need not run.
"""

import copy
import re
import warnings
from functools import cache

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

MAX_ELEMENTS = 6_000_000
_HEADS = ["CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "PRETRAINING"]
_DEPTH = re.compile(r"(^|_)(n|num)_\w*(layers?|blocks)$|(^|_)depths?$|coder_layers$")
# The first pattern that matches a setting's name gives its greatest value.
_COUNTS = [
    (r"token_(id|index)$|_idx$", 3),
    (r"vocab", 96),
    (r"per_tok|top_?k|moe_k$", 2),
    (r"^n_group$|first_k_dense|dense_layers|shared_experts", 1),
    (r"(num|n)_\w*experts$", 4),
    (r"heads?$", 2),
]
_WIDTHS = [
    (r"head_(dim|size)|d_kv|d_head|kv_channels|lora_rank|rotary_dim", 16),
    (r"intermediate|ffn|d_ff|d_inner|n_inner|mlp_dim|feed_?forward", 48),
    (r"hidden|d_model|emb|dim$|dims$|width|channels", 32),
    (r"position|n_ctx|max_\w*len|codebook_size", 64),
]
_RESNET = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4, "model_type": "resnet"}
# What it takes to build those that have loading code of their own.
_SETTINGS = {
    "esm": {"vocab_size": 33, "pad_token_id": 1, "position_embedding_type": "rotary"},
    "mamba2": {"hidden_size": 16, "num_heads": 2, "head_dim": 16, "n_groups": 1},
    **{
        name: {"backbone_config": _RESNET}
        for name in ("conditional_detr", "dab-detr", "deformable_detr", "detr", "table-transformer")
    },
}
# The arguments of `_shrunk`, in the order in which they are tried.
_WAYS = [
    (True, 1, True),
    (True, 1, False),
    (False, 1, True),
    (True, 8, False),
    (False, 1, False),
    (True, None, False),
    (False, 4, False),
]


def names():
    """The model types that have a class, in alphabetical order."""
    return sorted(name for name in CONFIG_MAPPING_NAMES if _class_name(name))


def _class_name(name):
    """The class that people save: one with a language head if there is one."""
    tables = [f"MODEL_FOR_{head}_MAPPING_NAMES" for head in _HEADS]
    others = sorted(table for table in vars(modeling_auto) if table.endswith("_MAPPING_NAMES"))
    found = []
    for table in [*tables, "MODEL_MAPPING_NAMES", *others]:
        kind = getattr(modeling_auto, table).get(name) if table.startswith("MODEL") else None
        if kind:
            found.append(kind if isinstance(kind, str) else kind[0])
    # A multimodal type also lists its text model as a causal LM.
    whole = [kind for kind in found if kind.endswith("ForConditionalGeneration")]
    return next(iter(whole + found), None)


def _shrunk(settings, shallow, scale, others):
    """Smaller settings.

    `shallow` leaves two layers. `scale` multiplies the limits of widths, and None lifts them.
    `others` shrinks all large numbers that no pattern knows.
    """

    def small(key, value):
        if isinstance(value, dict):
            return _shrunk(value, shallow, scale, others)
        if isinstance(value, list | tuple):
            return [small(key, item) for item in value]
        if type(value) is not int:
            return value
        if _DEPTH.search(key) and "dense" not in key:
            return min(value, 2) if shallow else value
        for pattern, limit in _COUNTS:
            if re.search(pattern, key):
                return min(value, limit)
        for pattern, limit in _WIDTHS:
            if re.search(pattern, key):
                return min(value, limit * scale) if scale else value
        return 64 if others and value > 256 else value

    result = {key: small(str(key), value) for key, value in settings.items()}
    if not shallow:
        return result
    depths = {v for k, v in settings.items() if _DEPTH.search(str(k)) and type(v) is int and v > 2}
    for key, value in result.items():
        if isinstance(value, list) and len(value) in depths:  # a setting for each layer
            result[key] = [value[0], next((v for v in value if v != value[0]), value[0])]
    for key in ("out_features", "out_indices", "stage_names"):  # they follow from the depth
        result.pop(key, None)
    return result


@cache
def _recipe(name):
    """The class and a tiny config, or why there is none."""
    try:
        kind = getattr(transformers, _class_name(name))
        default = kind.config_class(**copy.deepcopy(_SETTINGS.get(name, {})))
    except Exception as error:
        return repr(error)
    reasons = []
    for way in _WAYS:
        try:
            config = type(default).from_dict(_shrunk(default.to_dict(), *way))
            with torch.device("meta"):
                model = kind(copy.deepcopy(config))
        except ImportError as error:
            return repr(error)
        except Exception as error:
            reasons.append(repr(error))
            continue
        size = sum(tensor.numel() for tensor in [*model.parameters(), *model.buffers()])
        if 0 < size <= MAX_ELEMENTS:
            return kind, config
        reasons.append(f"{size} elements")
    return reasons[0]


def why_not(name):
    """Why this architecture cannot be built tiny, or None if it can. It allocates no model."""
    with warnings.catch_warnings(action="ignore"):
        recipe = _recipe(name)
    return recipe if isinstance(recipe, str) else None


def build(name, seed=0, **settings):
    """A tiny model. No two of its floats are alike, so that a misplaced one shows."""
    assert why_not(name) is None, why_not(name)
    kind, config = _recipe(name)
    config = copy.deepcopy(config)
    config.update(settings)
    torch.manual_seed(seed)
    model = kind(config)
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                tensor.uniform_(0.01, 0.1)
    return model.eval()
