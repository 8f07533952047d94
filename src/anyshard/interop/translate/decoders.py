"""The table of Llama, Qwen2 and Mistral: their tensors in PaddleNLP and in transformers.

PaddleNLP names the body after the architecture, keeps matrices as [in, out], and may fuse them.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from anyshard.errors import StateMismatchError, printable
from anyshard.interop.tensors import LazyTensor, concat
from anyshard.interop.translate.modules import SavedModule, Translation
from anyshard.layout import Shape

FAMILIES = {"llama": "Llama", "qwen2": "Qwen2", "mistral": "Mistral"}
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_fused_proj": ("gate_proj", "up_proj")}
HEAD, EMBEDDING = "lm_head.weight", "embed_tokens.weight"

_LINEAR = re.compile(
    r"(?P<layer>layers\.\d+\.(?:self_attn|mlp))"
    r"\.(?P<kind>(?:[qkvo]|qkv|gate|up|down|gate_up_fused)_proj)\.(?P<leaf>weight|bias)"
)
_FUSED_INTO = {part: fused for fused, parts in FUSED.items() for part in parts}

Config = Mapping[str, Any]


def family_of(paths: Collection[str]) -> str | None:
    """The architecture that PaddleNLP's names are of."""
    return next((f for f in FAMILIES if any(p.startswith(f"{f}.layers.") for p in paths)), None)


def fusions(paths: Collection[str]) -> set[str]:
    """The kinds of fused layer that these paths have."""
    return {kind for kind in FUSED for path in paths if f".{kind}." in path}


def head_is_tied(shapes: Mapping[str, Shape], family: str, said: bool) -> bool:
    """PaddleNLP's head is [hidden, vocabulary], unless it is the embedding itself."""
    head, embedding = shapes.get(HEAD), shapes.get(f"{family}.{EMBEDDING}")
    if head is None or embedding is None or len(set(head)) == 1:
        return said and family != "mistral"
    return head == embedding


def saved_tied(module: SavedModule, family: str, config: Config) -> bool:
    """PaddleNLP's config leaves the setting out when it is true."""
    said = config.get("tie_word_embeddings", bool(config))
    shapes = {path: tensor.shape for path, tensor in module.tensors.items()}
    return head_is_tied(shapes, family, HEAD in module.ties or bool(said))


def fused_runs(
    kind: str, inputs: Shape, total: int, config: Config, path: str
) -> Iterator[tuple[str, int, int, int]]:
    """Each stretch of fused outputs: its part, its start there and in the whole, its length."""
    groups, shares = 1, [1, 1]
    if kind == "qkv_proj":  # for each key-value head: its query heads, then k, then v
        heads = config.get("num_attention_heads")
        groups = config.get("num_key_value_heads") or heads or 0
        if type(heads) is not int or type(groups) is not int or not 0 < groups <= heads:
            raise StateMismatchError(
                f"{printable(path)} is fused head by head, and no config.json gives "
                "num_attention_heads and num_key_value_heads. Put the model's in the checkpoint"
            )
        shares, width = [heads // groups, 1, 1], config.get("hidden_size")
        if type(width) is int and (
            inputs not in ((), (width,))
            or total != (config.get("head_dim") or width // heads) * (heads + 2 * groups)
        ):
            raise StateMismatchError(
                f"{printable(path)} is fused head by head, and its shape {(*inputs, total)} does "
                "not fit config.json, which may be another model's. Save each model in a "
                "checkpoint of its own"
            )
    unit, left = divmod(total, groups * sum(shares))
    if left:
        raise StateMismatchError(f"the {total} outputs of {printable(path)} do not fit its config")
    at = 0
    for group in range(groups):
        for part, share in zip(FUSED[kind], shares, strict=True):
            yield part, group * share * unit, at, share * unit
            at += share * unit


def _known(
    module: SavedModule, old: str, new: str, tied: bool
) -> Iterator[tuple[str, LazyTensor, re.Match[str] | None]]:
    """The tensors that the table knows, with the linear layers' matrices transposed.

    Each comes with its path, in which the body's name `old` has become `new`, and with the parts of
    that path if it is a projection's.
    """
    for path, tensor in module.tensors.items():
        rest, ndim = path.removeprefix(old), len(tensor.shape)
        if path == HEAD:
            yield path, tensor.transposed() if ndim == 2 and not tied else tensor, None
        elif rest != path and (found := _LINEAR.fullmatch(rest)):
            yield new + rest, tensor.transposed() if ndim == 2 else tensor, found
        elif rest != path and (rest == EMBEDDING or ndim < 2):
            yield new + rest, tensor, None


def to_transformers(module: SavedModule, family: str, config: Config) -> Translation:
    """Splits what is fused."""
    tensors: dict[str, LazyTensor] = {}
    tied = saved_tied(module, family, config)
    for path, tensor, found in _known(module, f"{family}.", "model.", tied):
        if not found or found["kind"] not in FUSED:
            tensors[path] = tensor
            continue
        kind, (total, *inputs) = found["kind"], tensor.shape
        runs = list(fused_runs(kind, tuple(inputs), total, config, f"{family}.{found[0]}"))
        for part in FUSED[kind]:
            cuts = [tensor.narrow(0, at, count) for owner, _, at, count in runs if owner == part]
            tensors[f"model.{found['layer']}.{part}.{found['leaf']}"] = concat(cuts, 0)
    return Translation(tensors, f"{family}.", "model.")


def to_paddlenlp(
    module: SavedModule, family: str, config: Config, tied: bool, fuse: Collection[str] = ()
) -> Translation:
    """Fuses the kinds of layer in `fuse`."""
    tensors: dict[str, LazyTensor] = {}
    for path, tensor, found in _known(module, "model.", f"{family}.", tied):
        if not found or (kind := _FUSED_INTO.get(found["kind"], "")) not in fuse:
            tensors[path] = tensor
            continue
        name = f"{family}.{found['layer']}.{kind}.{found['leaf']}"
        paths = {part: f"model.{found['layer']}.{part}.{found['leaf']}" for part in FUSED[kind]}
        if name not in tensors and all(path in module.tensors for path in paths.values()):
            parts = {part: module.tensors[path] for part, path in paths.items()}
            tensors[name] = _fused(kind, parts, config, name)
    return Translation(tensors, "model.", f"{family}.")


def _fused(kind: str, parts: dict[str, LazyTensor], config: Config, name: str) -> LazyTensor:
    inputs, total = parts[FUSED[kind][0]].shape[1:], sum(part.shape[0] for part in parts.values())
    runs = list(fused_runs(kind, inputs, total, config, name))
    shapes = {part: (start + count, *inputs) for part, start, _, count in runs}
    if any(parts[part].shape != shape for part, shape in shapes.items()):
        raise StateMismatchError(f"the saved parts of {printable(name)} do not fit its config")
    fused = concat([parts[part].narrow(0, start, count) for part, start, _, count in runs], 0)
    return fused.transposed() if inputs else fused
