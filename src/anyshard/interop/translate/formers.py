"""The table of PaddleFormers' decoders, whose tensors have transformers' names already.

Their linear layers keep matrices as [in, out] and may be fused, but the head is as in transformers.
"""

import re

from anyshard.errors import StateMismatchError, printable
from anyshard.interop.tensors import LazyTensor, concat
from anyshard.interop.translate.decoders import FUSED, HEAD, Config, fused_runs
from anyshard.interop.translate.modules import SavedModule, Translation

TOOL = "PaddleFormers"

_FUSED_ALIKE = ("llama", "qwen2", "qwen3")  # others may order their fused outputs differently
_KINDS = {"qkv_proj": "qkv_proj", "up_gate_proj": "gate_up_fused_proj"}  # as PaddleNLP's
_LINEAR = re.compile(
    r"(?P<layer>model\.layers\.\d+\.(?:self_attn|mlp))"
    r"\.(?P<kind>(?:[qkvo]|qkv|gate|up|down|up_gate)_proj)\.(?P<leaf>weight|bias)"
)


def to_transformers(module: SavedModule, config: Config) -> Translation:
    """Splits what is fused."""
    tensors: dict[str, LazyTensor] = {}
    if "model.embed_tokens.weight" not in module.tensors:
        return Translation()
    for path, tensor in module.tensors.items():
        if path in (HEAD, "model.embed_tokens.weight"):
            tensors[path] = tensor
        elif found := _LINEAR.fullmatch(path):
            tensor = tensor.transposed() if len(tensor.shape) == 2 else tensor
            tensors |= _split(found, tensor, config) if found["kind"] in _KINDS else {path: tensor}
    return Translation(tensors)


def _split(found: re.Match[str], tensor: LazyTensor, config: Config) -> dict[str, LazyTensor]:
    if config.get("model_type") not in _FUSED_ALIKE:
        raise StateMismatchError(
            f"{printable(found[0])} is fused, and its order is known only for a config whose "
            f"model_type is one of {', '.join(_FUSED_ALIKE)}. Put the model's config.json in the "
            "checkpoint, or export it with PaddleFormers' save_pretrained"
        )
    kind, (total, *inputs) = _KINDS[found["kind"]], tensor.shape
    runs = list(fused_runs(kind, tuple(inputs), total, config, found[0]))
    return {
        f"{found['layer']}.{part}.{found['leaf']}": concat(
            [tensor.narrow(0, at, count) for owner, _, at, count in runs if owner == part], 0
        )
        for part in FUSED[kind]
    }
