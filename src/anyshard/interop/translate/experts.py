"""Where transformers' files differ from its models in memory, in both directions.

`save_pretrained` writes the experts of a layer one by one, and keeps some older names. In memory
the experts are stacked, with the gate and the up projection joined.

This table is for `open`, for `convert`, and for models that are not transformers' own. One that is
gets the library's conversions, through `pretrained.py`.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from anyshard.interop.files import required
from anyshard.interop.tensors import LazyTensor, concat, stack
from anyshard.layout import Box, Shape


class Architecture(NamedTuple):
    """How the files of a kind of model differ from the model in memory."""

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
    "solar_open": Architecture(_PROJ),
    "ernie4_5_moe": Architecture(_PROJ, ((".mlp.moe_statics.", ".mlp.gate.moe_statics."),)),
    "exaone_moe": Architecture(_PROJ, ((".mlp.e_score_", ".mlp.gate.e_score_"),)),
    "lfm2_moe": Architecture(_NUMBERED),
    "minimax minimax_m2 mixtral": Architecture(_NUMBERED, (_SPARSE,)),
    "phimoe": Architecture(_NUMBERED, ((".block_sparse_moe.gate.", ".mlp.router."), _SPARSE)),
    "nemotron_h": Architecture(
        {"up_proj": ("up_proj",), "down_proj": ("down_proj",)}, (("^backbone.", "^model."),)
    ),
    "granitemoe granitemoehybrid granitemoeshared": Architecture(renames=_GRANITE),
    "gpt_neox": Architecture(renames=(("^embed_out.", "^lm_head."),)),
    "gemma3 llava mistral3 paligemma": Architecture(renames=_TOWERS),
    "qwen2_vl qwen2_5_vl": Architecture(renames=_QWEN_VL),
}
ARCHITECTURES = {name: kind for names, kind in _TABLE.items() for name in names.split()}

_EXPERT = re.compile(r"((?:.*\.)?experts)\.(\d{1,9})\.(.+)")


def _architecture(config: Mapping[str, Any]) -> Architecture:
    return ARCHITECTURES.get(str(config.get("model_type")), Architecture())


def as_saved(
    config: Mapping[str, Any], shapes: Mapping[str, Shape]
) -> dict[str, tuple[str, Box, Shape]]:
    """For each name that `save_pretrained` writes: its tensor in memory, the box, and its shape."""
    kind, saved = _architecture(config), {}
    for name, shape in shapes.items():
        owner, _, last = kind.renamed(name, to_memory=False).rpartition(".")
        parts = kind.stacks.get(last) if owner.rpartition(".")[2] == "experts" else None
        if parts is None or len(shape) != 3 or shape[1] % len(parts):
            saved[f"{owner}.{last}" if owner else last] = name, Box.whole(shape), shape
            continue
        each = (shape[1] // len(parts), shape[2])
        for expert in range(shape[0]):
            for i, part in enumerate(parts):
                box = Box((expert, i * each[0], 0), (1, *each))
                saved[f"{owner}.{expert}.{part}.weight"] = name, box, each
    return saved


def _in_memory(kind: Architecture, tensors: Mapping[str, Any]) -> dict[str, Any]:
    renamed = {kind.renamed(name, to_memory=True): value for name, value in tensors.items()}
    if len(renamed) != len(tensors):
        return dict(tensors)
    layers: dict[str, dict[tuple[int, str], Any]] = defaultdict(dict)
    for name, value in renamed.items():
        if found := _EXPERT.fullmatch(name):
            layers[found[1]][int(found[2]), found[3]] = value
    stacked = {owner: _stacked(kind, owner, parts) for owner, parts in layers.items()}
    result: dict[str, Any] = {}
    for name, value in renamed.items():
        found = _EXPERT.fullmatch(name)
        result.update(stacked[found[1]] if found and stacked[found[1]] else {name: value})
    return result


def _stacked(
    kind: Architecture, owner: str, found: Mapping[tuple[int, str], Any]
) -> dict[str, LazyTensor]:
    """Nothing, unless the layer has exactly the expected parts for experts 0, 1, 2 and so on."""
    experts = range(len({number for number, _ in found}))
    parts = [f"{part}.weight" for names in kind.stacks.values() for part in names]
    if found.keys() != {(e, part) for e in experts for part in parts}:
        return {}
    stacked = {}
    for name, names in kind.stacks.items():
        rows = [[required(found, (e, f"{n}.weight"), LazyTensor) for n in names] for e in experts]
        if len({(t.dtype, t.shape) for row in rows for t in row}) > 1 or not rows[0][0].shape:
            return {}
        stacked[f"{owner}.{name}"] = stack([concat(row, 0) for row in rows])
    return stacked


def as_in_memory(
    config: Mapping[str, Any], tensors: Mapping[str, Any], live: Collection[str] | None
) -> dict[str, Any]:
    """The tensors as the model has them. Its `live` names outrank what the config says."""
    if live is None:
        return _in_memory(_architecture(config), tensors)
    if all(name in live for name in tensors):
        return dict(tensors)
    candidates = [Architecture(), _architecture(config)]
    if any(map(_EXPERT.fullmatch, tensors)):  # a lone file, or a model that the table lacks
        candidates += [kind for kind in _TABLE.values() if kind.stacks]
    forms = (_in_memory(kind, tensors) for kind in candidates)
    return max(forms, key=lambda form: sum(name in live for name in form))
