"""Finds every rank's files, and joins the weights in them."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import msgspec

from anyshard.engine.read.source import StateOutline
from anyshard.errors import CheckpointError, printable, some
from anyshard.format.foreign import CONFIG, DESCRIPTIONS
from anyshard.interop.contents import ForeignState, PerRank
from anyshard.interop.files import Folder, MalformedError, expecting, required
from anyshard.interop.formats.base import Format
from anyshard.interop.formats.verl.lora import adapter_files
from anyshard.interop.formats.verl.optimizer import SavedOptimizer
from anyshard.interop.formats.verl.units import fsdp1_units
from anyshard.interop.pickles.refused import Refused
from anyshard.interop.pickles.sharded import (
    SHARDED_NAMES,
    UnsupportedShardingError,
    is_sharded,
    join_shards,
    shard_ranks,
)
from anyshard.interop.pickles.torchfile import read_torch
from anyshard.interop.pickles.unpickle import Instance
from anyshard.interop.source import ForeignSource, small_tensor, source_of
from anyshard.interop.tensors import LazyTensor
from anyshard.interop.translate.fitting import Fit
from anyshard.interop.writing.assets import assets_in

NAME = "verl"

_FILE = re.compile(r"(model|optim|extra_state)_world_size_([1-9]\d{0,5})_rank_(\d+)\.pt")
_STEP = re.compile(r"global_step_(\d{1,18})(/[^/]+)?/?$")
_ROLES = ("actor", "critic")
_DESCRIPTIONS = "huggingface"
_FSDP_CONFIG = "fsdp_config.json"
_GENERATORS = {"python": "random", "numpy": "numpy", "torch": "cpu", "cuda": "cuda"}


def read_folder(folder: Folder) -> ForeignSource | None:
    if not (files := _rank_files(folder)):
        _refuse_step_folder(folder)
        return None
    step, world = _STEP.search(folder.where()), len(next(iter(files.values())))
    state = ForeignState(NAME, {}, keyed=False, step=int(step[1]) if step else 0, world_size=world)
    config = folder.json(_FSDP_CONFIG, dict[str, Any]) if folder.has(_FSDP_CONFIG) else {}
    if (version := config.get("FSDP_version")) in (1, 2):
        state.layout = f"FSDP{version}"
    models = folder.each(partial(_read, folder), files.get("model", ()))
    optimizer = None
    try:
        if models:
            _add_model(folder, state, models)
    except UnsupportedShardingError as error:
        raise _unsupported(folder, error) from None
    try:
        if "optim" in files:
            optimizer = _optimizer(folder.each(partial(_read, folder), files["optim"]), models)
            state.tree["optimizer"] = optimizer.by_position()
    except UnsupportedShardingError as error:  # the weights are still of use
        state.tree["optimizer"] = Refused(_unsupported(folder, error))
    if "extra_state" in files:
        _add_extra(folder, state, files["extra_state"])
    return _source(folder, state, optimizer)


def _rank_files(folder: Folder) -> dict[str, list[str]]:
    """Each kind's files in rank order. verl's `save_contents` may have left out a whole kind."""
    found = folder.matching(_FILE)
    worlds = sorted({int(file[2]) for file in found})
    if len(worlds) > 1:
        raise CheckpointError(
            f"{printable(folder.where())} holds verl's saves from several world sizes "
            f"({some(worlds)}). Move all the files of one world size to a folder of their own"
        )
    files = {
        kind: [f"{kind}_world_size_{worlds[0]}_rank_{rank}.pt" for rank in range(worlds[0])]
        for kind in sorted({file[1] for file in found})
    }
    folder.require(NAME, [name for names in files.values() for name in names])
    return files


def _refuse_step_folder(folder: Folder) -> None:
    roles = [name for name in _ROLES if name in folder.folders]
    if roles and _STEP.search(folder.where()) and set(folder.files) <= {"data.pt"}:
        raise CheckpointError(
            f"{printable(folder.where())} is a step of a verl run, with a checkpoint for each "
            f"model. Give the path of one: {some(map(folder.where, roles))}"
        )


def _unsupported(folder: Folder, error: UnsupportedShardingError) -> CheckpointError:
    return CheckpointError(
        f"anyshard cannot join verl's files in {printable(folder.where())}: {printable(error)}. "
        "Load them with verl on as many ranks as saved them, and save again with anyshard"
    )


def _read(folder: Folder, name: str) -> dict[Any, Any]:
    saved = read_torch(folder, name, SHARDED_NAMES, lenient=True)
    if not isinstance(saved, dict):
        raise MalformedError(f"{name} holds no dict")
    return saved


def _add_model(folder: Folder, state: ForeignState, ranks: list[dict[Any, Any]]) -> None:
    if any(rank.keys() != ranks[0].keys() for rank in ranks):
        raise MalformedError("the ranks' models have different keys")
    weights = ranks[0].copy()
    if hasattr(ranks[0], "_metadata"):
        vars(weights).update(vars(ranks[0]))
    joined: dict[Hashable, LazyTensor] = {}
    for key in ranks[0]:
        weights[key] = _weight(key, [rank[key] for rank in ranks], joined)
    state.tree["model"] = weights
    if any(map(is_sharded, ranks[0].values())):
        state.buffers = {key for key, value in ranks[0].items() if not is_sharded(value)}
    described = folder.child(_DESCRIPTIONS) if _DESCRIPTIONS in folder.folders else folder
    if any(str(key).startswith("base_model.model.") for key in weights):
        # The config is the base model's, and `from_pretrained` would match no weight to it.
        state.assets = lambda: _assets(described, *DESCRIPTIONS) | adapter_files(folder, weights)
        return
    state.assets = partial(_assets, described)
    if described.has(CONFIG):
        state.config = described.json(CONFIG, dict[str, Any])


def _weight(key: object, saved: list[Any], joined: dict[Hashable, LazyTensor]) -> Any:
    """FSDP shards all parameters. What it leaves whole, such as a buffer, is rank 0's."""
    if refused := next((value for value in saved if isinstance(value, Refused)), None):
        raise refused.error
    try:
        if any(map(is_sharded, saved)):
            return join_shards(saved, joined)
    except MalformedError as error:
        raise MalformedError(f"{key}: {error}") from None
    except UnsupportedShardingError as error:
        raise UnsupportedShardingError(f"{key} {error}") from None
    shapes = {getattr(value, "shape", None) for value in saved}
    if len(shapes) > 1 or isinstance(saved[0], Instance) or "_flat_param" in str(key):
        raise UnsupportedShardingError(f"{key} is cut among the ranks in an unrecorded way")
    return saved[0]


def _assets(folder: Folder, *left_out: str) -> dict[str, bytes]:
    found = assets_in(folder).items()
    return {name: data for name, data in found if name not in (_FSDP_CONFIG, *left_out)}


def _optimizer(ranks: list[dict[Any, Any]], models: list[dict[Any, Any]]) -> SavedOptimizer:
    """Only the model's files tell which ranks shared FSDP1's flat state."""
    if not models:
        return SavedOptimizer(ranks, [0] if len(ranks) == 1 else None, units=[])
    key = next((key for key, value in models[0].items() if is_sharded(value)), None)
    holders = [0] if key is None else shard_ranks([model[key] for model in models])
    return SavedOptimizer(ranks, holders, fsdp1_units(models[0]))


def _add_extra(folder: Folder, state: ForeignState, names: list[str]) -> None:
    @cache
    def extra(rank: int) -> dict[Any, Any]:
        return _read(folder, names[rank])

    def generator(key: str, rank: int) -> Any:
        value = required(required(extra(rank), "rng", dict), key)
        if key in ("random", "numpy"):
            return value
        return small_tensor(folder, msgspec.convert(value, LazyTensor))

    if (scheduler := extra(0).get("lr_scheduler")) is not None:
        state.tree["scheduler"] = scheduler
    if isinstance(saved := extra(0).get("rng"), dict):
        known = {name: key for name, key in _GENERATORS.items() if key in saved}
        state.tree["rng"] = {name: PerRank(partial(generator, key)) for name, key in known.items()}


def _source(
    folder: Folder,
    state: ForeignState,
    optimizer: SavedOptimizer | None,
    live: Sequence[StateOutline] = (),
) -> ForeignSource:
    named = state
    if live and optimizer is not None:
        with expecting(NAME, folder.where()):
            by_name = optimizer.by_name(Fit(state, live, folder.where()))
        if by_name is not None:
            named = replace(state, tree={**state.tree, "optimizer": by_name})
    source = source_of(folder, named, None, live)
    source.includes_base = True
    source.refit = partial(_source, folder, state, optimizer)
    return source


# One rank's file has only shards, so its path stands for all the ranks' files.
FORMAT = Format(NAME, read_folder, stands_for_folder=lambda name: bool(_FILE.fullmatch(name)))
