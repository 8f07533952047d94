"""Finds the model of a boosted optimizer, and matches a base model's names to a LoRA model's."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from anyshard.errors import CheckpointError
from anyshard.frameworks.torch.parallel.colossalai import instances
from anyshard.integrations._packages import extra
from anyshard.run.separate import on_any_rank

with extra("colossalai"):
    from colossalai.checkpoint_io import HybridParallelCheckpointIO  # type: ignore[import-untyped]
    from torch import nn

_PEFT = "base_model.model."  # what PEFT puts before the base model's names


def model_of(optimizer: Any, seen: Iterable[nn.Module]) -> nn.Module:
    """The model that has all the optimizer's parameters: one that was `seen`, or a boosted one."""
    working: dict[int, Any] | None = getattr(optimizer, "get_master_to_working_map", dict)()
    if hasattr(optimizer, "id_to_real_params"):  # Gemini
        parameters = list(optimizer.id_to_real_params.values())
    elif working:
        parameters = list(working.values())
    else:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
    wanted = set(map(id, parameters))
    for model in _candidates(optimizer, seen):
        if wanted <= set(map(id, model.parameters())):
            return model
    raise CheckpointError(
        "no boosted model has all of this optimizer's parameters, so they have no names. Call "
        "save_model or load_model first, with a module that holds them all"
    )


def _candidates(optimizer: Any, seen: Iterable[nn.Module]) -> Iterator[nn.Module]:
    yield from (value for value in vars(optimizer).values() if isinstance(value, nn.Module))
    yield from seen
    # Nothing leads from DDP's or ZeRO's optimizer to its model.
    yield from (wrapper for wrapper in instances.wrappers() if isinstance(wrapper, nn.Module))


def original_groups(optimizer: Any) -> list[list[int]] | None:
    """Under the hybrid plugins: the identities in each group, before the model was divided."""
    if not (info := getattr(optimizer, "param_info", None)):
        return None
    return [[info["id2param"][n] for n in group["params"]] for group in info["param_groups"]]


def own_loader(optimizer: Any, timeout: float) -> Any:
    """Collective: ColossalAI's own `CheckpointIO`, if only that can read its optimizer files here.

    Under tensor parallelism it saves the moments of a fused layer in the order of the ranks, and
    not in that of the weight. The files do not say so.
    """
    if not hasattr(optimizer, "param_info") or optimizer.model.shard_config.ep_group is not None:
        return None
    model = optimizer.model
    is_fused = any(hasattr(parameter, "shard_fn") for parameter in model.parameters())
    if not on_any_rank(is_fused, timeout):
        return None
    zero_stage = int(hasattr(optimizer, "working_to_master_param"))
    groups = model.dp_group, optimizer.pp_pg, model.tp_group, model.sp_group
    return HybridParallelCheckpointIO(*groups, zero_stage)


def peft_model(model: Any) -> Any:
    """The `PeftModel` within ColossalAI's wrappers. None if that is not what they wrap."""
    peft = sys.modules.get("peft")
    while peft is not None and isinstance(model, nn.Module):
        if isinstance(model, peft.PeftModel):
            return model
        model = dict(model.named_children()).get("module")
    return None


def lora_names(model: nn.Module) -> Callable[[str], str] | None:
    """The `rename` that loads a base model's checkpoint into it, if it has LoRA adapters.

    ColossalAI saves and loads such a model under the base model's names.
    """
    if (adapted := peft_model(model)) is None:
        return None
    layers = adapted.get_base_model().named_modules(remove_duplicate=False)
    wrapped = {path for path, layer in layers if hasattr(layer, "base_layer")}

    def rename(name: str) -> str:
        key, slash, path = name.rpartition("/")
        if key not in ("model", "master/model") or path.startswith(_PEFT):
            return name
        layer, _, attribute = path.rpartition(".")
        return (
            key + slash + _PEFT + (f"{layer}.base_layer.{attribute}" if layer in wrapped else path)
        )

    return rename
