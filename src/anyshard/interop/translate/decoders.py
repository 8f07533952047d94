"""The table of Llama, Qwen2 and Mistral: their tensors in PaddleNLP and in transformers.

PaddleNLP names the body after the architecture, keeps matrices as [in, out], and may fuse them.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from anyshard.errors import StateMismatchError, printable
from anyshard.interop.translate.recast import Recipe, Slab, swapped
from anyshard.layout import Box, Shape

FAMILIES = {"llama": "Llama", "qwen2": "Qwen2", "mistral": "Mistral"}
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_fused_proj": ("gate_proj", "up_proj")}
HEAD, EMBEDDING = "lm_head.weight", "embed_tokens.weight"

_LINEAR = re.compile(
    r"(?P<layer>layers\.\d+\.(?:self_attn|mlp))"
    r"\.(?P<kind>(?:[qkvo]|qkv|gate|up|down|gate_up_fused)_proj)\.(?P<leaf>weight|bias)"
)
_FUSED_INTO = {part: fused for fused, parts in FUSED.items() for part in parts}

Shapes = Mapping[str, Shape]
Config = Mapping[str, Any]


def family_of(paths: Collection[str]) -> str | None:
    """The architecture that PaddleNLP's names are of."""
    return next((f for f in FAMILIES if any(p.startswith(f"{f}.layers.") for p in paths)), None)


def fusions(paths: Collection[str]) -> set[str]:
    return {kind for kind in FUSED for path in paths if f".{kind}." in path}


def head_is_tied(shapes: Shapes, family: str, said: bool) -> bool:
    """PaddleNLP's head is [hidden, vocabulary], unless it is the embedding itself."""
    head, embedding = shapes.get(HEAD), shapes.get(f"{family}.{EMBEDDING}")
    if head is None or embedding is None or len(set(head)) == 1:
        return said and family != "mistral"
    return head == embedding


def saved_tied(shapes: Shapes, aliases: Collection[str], family: str, config: Config) -> bool:
    """PaddleNLP's config leaves the setting out when it is true."""
    said = config.get("tie_word_embeddings", bool(config))
    return head_is_tied(shapes, family, HEAD in aliases or bool(said))


def _runs(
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


def to_transformers(shapes: Shapes, family: str, config: Config, tied: bool) -> dict[str, Recipe]:
    """Recipes by transformers' names, for the tensors that the table knows."""
    recipes: dict[str, Recipe] = {}
    for path, shape in shapes.items():
        rest = path.removeprefix(f"{family}.")
        found, matrix = _LINEAR.fullmatch(rest), len(shape) == 2
        if path == HEAD:
            recipes[path] = Recipe.whole(path, shape, matrix and not tied)
        elif rest == path or not (found or rest == EMBEDDING or len(shape) < 2):
            continue
        elif not found or found["kind"] not in FUSED:
            recipes[f"model.{rest}"] = Recipe.whole(path, shape, bool(found) and matrix)
        else:
            inputs, zero = shape[:-1], (0,) * len(shape[:-1])
            for part, start, at, count in _runs(found["kind"], inputs, shape[-1], config, path):
                name = f"model.{found['layer']}.{part}.{found['leaf']}"
                slab = Slab(path, Box((*zero, at), (*inputs, count)), (start, *zero), matrix)
                before = recipes[name].slabs if name in recipes else ()
                recipes[name] = Recipe((start + count, *inputs), (*before, slab))
    return recipes


def to_paddlenlp(
    shapes: Shapes, family: str, config: Config, tied: bool, fuse: Collection[str] = ()
) -> dict[str, Recipe]:
    """Recipes by PaddleNLP's names, for the tensors that the table knows."""
    recipes: dict[str, Recipe] = {}
    for path, shape in shapes.items():
        rest = path.removeprefix("model.")
        found, matrix = _LINEAR.fullmatch(rest), len(shape) == 2
        if path == HEAD:
            recipes[path] = Recipe.whole(path, shape, matrix and not tied)
        elif rest == path or not (found or rest == EMBEDDING or len(shape) < 2):
            continue
        elif not found or (kind := _FUSED_INTO.get(found["kind"], "")) not in fuse:
            recipes[f"{family}.{rest}"] = Recipe.whole(path, shape, bool(found) and matrix)
        else:
            name = f"{family}.{found['layer']}.{kind}.{found['leaf']}"
            parts = {p: f"model.{found['layer']}.{p}.{found['leaf']}" for p in FUSED[kind]}
            if name not in recipes and all(part in shapes for part in parts.values()):
                recipes[name] = _fuse(kind, parts, shapes, config, name)
    return recipes


def _fuse(kind: str, parts: dict[str, str], shapes: Shapes, config: Config, name: str) -> Recipe:
    inputs = shapes[parts[FUSED[kind][0]]][1:]
    total, zero = sum(shapes[path][0] for path in parts.values()), (0,) * len(inputs)
    slabs, ends = [], {}
    for part, start, at, count in _runs(kind, inputs, total, config, name):
        box = Box((start, *zero), (count, *inputs))
        slabs.append(Slab(parts[part], box, (*zero, at), bool(inputs)))
        ends[parts[part]] = (start + count, *inputs)
    if any(shapes[path] != shape for path, shape in ends.items()):
        raise StateMismatchError(f"the saved parts of {printable(name)} do not fit its config")
    return Recipe(swapped((total, *inputs)) if inputs else (total,), tuple(slabs))
