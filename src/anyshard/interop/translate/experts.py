"""Where transformers' files differ from its models in memory, in both directions.

`save_pretrained` writes the experts of a layer one by one, and keeps some older names. In memory
the experts are stacked, with the gate and the up projection joined.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from anyshard.interop.tensors import LazyTensor, stack
from anyshard.layout import Box, Shape


class Family(NamedTuple):
    stacks: Mapping[str, tuple[str, ...]] = {}  # a stacked tensor's name: each expert's parts
    renames: tuple[tuple[str, str], ...] = ()  # in the files, in memory; ^ is the name's start

    def renamed(self, name: str, to_memory: bool) -> str:
        for pair in self.renames:
            old, new = pair if to_memory else pair[::-1]
            if old in f"^{name}":
                return f"^{name}".replace(old, new, 1)[1:]
        return name


_PROJ = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_NUMBERED = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}
_SPARSE = (".block_sparse_moe.", ".mlp.")
_TOWERS = (
    ("^language_model.lm_head.", "^lm_head."),
    ("^language_model.model.", "^model.language_model."),
    ("^vision_tower.", "^model.vision_tower."),
    ("^multi_modal_projector.", "^model.multi_modal_projector."),
)
_GRANITE = (
    ("_moe.input_linear.weight", "_moe.experts.gate_up_proj"),
    ("_moe.output_linear.weight", "_moe.experts.down_proj"),
    ("_moe.router.layer.weight", "_moe.router.weight"),
)
_QWEN_VL = (
    ("^visual.", "^model.visual."),
    *((f"^model.{n}.", f"^model.language_model.{n}.") for n in ("embed_tokens", "layers", "norm")),
)

# By the `model_type` of config.json.
_TABLE = {
    "afmoe cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 dots1 flex_olmo glm4_moe glm4_moe_lite "
    "glm_moe_dsa hunyuan_v1_moe jamba longcat_flash olmoe qwen2_moe qwen3_moe qwen3_next "
    "solar_open": Family(_PROJ),
    "ernie4_5_moe": Family(_PROJ, ((".mlp.moe_statics.", ".mlp.gate.moe_statics."),)),
    "exaone_moe": Family(_PROJ, ((".mlp.e_score_", ".mlp.gate.e_score_"),)),
    "lfm2_moe": Family(_NUMBERED),
    "minimax minimax_m2 mixtral": Family(_NUMBERED, (_SPARSE,)),
    "phimoe": Family(_NUMBERED, ((".block_sparse_moe.gate.", ".mlp.router."), _SPARSE)),
    "nemotron_h": Family(
        {"up_proj": ("up_proj",), "down_proj": ("down_proj",)}, (("^backbone.", "^model."),)
    ),
    "granitemoe granitemoehybrid granitemoeshared": Family(renames=_GRANITE),
    "gpt_neox": Family(renames=(("^embed_out.", "^lm_head."),)),
    "gemma3 llava mistral3 paligemma": Family(renames=_TOWERS),
    "qwen2_vl qwen2_5_vl": Family(renames=_QWEN_VL),
}
FAMILIES = {kind: family for kinds, family in _TABLE.items() for kind in kinds.split()}

_EXPERT = re.compile(r"((?:.*\.)?experts)\.(\d{1,9})\.(.+)")


def family_of(config: Mapping[str, Any]) -> Family:
    return FAMILIES.get(str(config.get("model_type")), Family())


def as_saved(
    config: Mapping[str, Any], shapes: Mapping[str, Shape]
) -> dict[str, tuple[str, Box, Shape]]:
    """For each name that `save_pretrained` writes: its tensor in memory, the box, and its shape."""
    family, saved = family_of(config), {}
    for name, shape in shapes.items():
        owner, _, last = family.renamed(name, to_memory=False).rpartition(".")
        parts = family.stacks.get(last) if owner.rpartition(".")[2] == "experts" else None
        if parts is None or len(shape) != 3 or shape[1] % len(parts):
            saved[f"{owner}.{last}" if owner else last] = name, Box.whole(shape), shape
            continue
        each = (shape[1] // len(parts), shape[2])
        for expert in range(shape[0]):
            for i, part in enumerate(parts):
                box = Box((expert, i * each[0], 0), (1, *each))
                saved[f"{owner}.{expert}.{part}.weight"] = name, box, each
    return saved


def _in_memory(family: Family, tensors: Mapping[str, Any]) -> dict[str, Any]:
    renamed = {family.renamed(name, to_memory=True): value for name, value in tensors.items()}
    if len(renamed) != len(tensors):
        return dict(tensors)
    layers: dict[str, dict[tuple[int, str], Any]] = defaultdict(dict)
    for name, value in renamed.items():
        if found := _EXPERT.fullmatch(name):
            layers[found[1]][int(found[2]), found[3]] = value
    stacked = {owner: _stacked(family, owner, parts) for owner, parts in layers.items()}
    result = {}
    for name, value in renamed.items():
        found = _EXPERT.fullmatch(name)
        result.update((found and stacked[found[1]]) or {name: value})
    return result


def _stacked(
    family: Family, owner: str, found: Mapping[tuple[int, str], Any]
) -> dict[str, LazyTensor]:
    """Nothing, unless the layer has exactly the family's parts for experts 0, 1, 2 and so on."""
    experts = range(len({number for number, _ in found}))
    parts = [f"{part}.weight" for names in family.stacks.values() for part in names]
    if found.keys() != {(e, part) for e in experts for part in parts}:
        return {}
    stacked = {}
    for name, names in family.stacks.items():
        tensor = stack([[found[e, f"{part}.weight"] for part in names] for e in experts])
        if tensor is None:
            return {}
        stacked[f"{owner}.{name}"] = tensor
    return stacked


def as_in_memory(
    config: Mapping[str, Any], tensors: Mapping[str, Any], live: Collection[str] | None
) -> dict[str, Any]:
    """The tensors as the model has them. Its `live` names outrank what the config says."""
    if live is None:
        return _in_memory(family_of(config), tensors)
    if all(name in live for name in tensors):
        return dict(tensors)
    families = [Family(), family_of(config)]
    if any(map(_EXPERT.fullmatch, tensors)):  # a lone file, or a model that the table lacks
        families += [family for family in _TABLE.values() if family.stacks]
    forms = (_in_memory(family, tensors) for family in families)
    return max(forms, key=lambda form: sum(name in live for name in form))
