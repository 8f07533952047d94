"""Reads a flex checkpoint, under the names that ours of the same Paddle state would have.

PaddleFormers' Trainer writes three of them, each in a subfolder, and the rest as PaddleNLP does.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from anyshard.engine.read.source import StateOutline
from anyshard.errors import StateMismatchError, printable, some
from anyshard.format.adam import POWERS
from anyshard.format.foreign import TRAINER_STATE
from anyshard.format.names import escape, join, master_name
from anyshard.interop.contents import ForeignState
from anyshard.interop.files import Folder, expecting
from anyshard.interop.formats.paddleflex import index
from anyshard.interop.formats.paddleflex.index import NAME, FlexSave
from anyshard.interop.formats.paddleflex.parts import (
    MASTER_SUFFIX,
    MASTERS,
    SavedOptimizer,
    nested,
    split_optimizer,
)
from anyshard.interop.formats.paddlenlp import records, trainer
from anyshard.interop.formats.paddlenlp.files import SCHEDULER
from anyshard.interop.source import ForeignSource
from anyshard.interop.translate.fitting import Fit, merged
from anyshard.interop.translate.formers import TOOL as TRAINER
from anyshard.state.categories import skeleton

_MODEL_STATE, _OPTIMIZER_STATE, _MASTER_WEIGHT = "model_state", "optimizer_state", "master_weight"
_SAVED = "paddle"  # the key that has the `SavedOptimizer`, in the form that `Fit` is given

Outlines = Sequence[StateOutline]


class _Location(NamedTuple):
    """A checkpoint's folder, and its index if the user named that."""

    folder: Folder
    file: str | None = None


def read_folder(folder: Folder) -> ForeignSource | None:
    if name := index.newest_index(folder):
        return _source(_Location(folder), partial(_plain_state, FlexSave(folder, name)))
    children = [
        folder.child(name) for name in (_MODEL_STATE, _OPTIMIZER_STATE) if name in folder.folders
    ]
    if any(map(index.newest_index, children)):
        state = _trainer_state(folder)
        return _source(_Location(folder), lambda live: state)
    return None


def read_file(folder: Folder, name: str) -> ForeignSource | None:
    """The path of an index chooses among several saves in one folder."""
    if not index.METADATA.fullmatch(name):
        return None
    return _source(_Location(folder, name), partial(_plain_state, FlexSave(folder, name)))


def _as_part(optimizer: SavedOptimizer) -> dict[str, Any]:
    """`Fit` knows an optimizer by its groups."""
    return {"param_groups": [], _SAVED: optimizer}


def _plain_state(save: FlexSave, stages: Outlines) -> ForeignState:
    """What the live state holds as plain tensors keeps the keys that it was saved with."""
    tree, plain = nested(save), set()
    if stages and (live := merged(stages)).rename is None:
        plain = set(live.keys) - {*live.modules, *live.groups}
    keyed = any(isinstance(part, dict) for key, part in tree.items() if key != MASTERS)
    if not keyed:
        kept = {key: tree.pop(key) for key in list(tree) if escape(key) in plain}
        tree = ({"model": tree} if tree else {}) | kept
    for key, part in list(tree.items()):
        if not isinstance(part, dict) or escape(key) in plain:
            continue
        weights, optimizer = split_optimizer(part, save)
        if optimizer is None:
            continue
        if not weights:
            del tree[key]
            tree[key if keyed else "optimizer"] = _as_part(optimizer)
        elif "optimizer" not in tree:
            tree |= {key: weights, "optimizer": _as_part(optimizer)}
    return ForeignState(NAME, tree, keyed=keyed, origin="paddle", world_size=save.world_size)


def _trainer_state(folder: Folder) -> ForeignState:
    saves: dict[str, FlexSave] = {}
    names = [_MODEL_STATE]
    if _OPTIMIZER_STATE in folder.folders:
        names += [_OPTIMIZER_STATE, _MASTER_WEIGHT]
    for name in names:
        if name not in folder.folders:
            raise folder.incomplete(TRAINER, [name])
        child = folder.child(name)
        saves[name] = FlexSave(child, index.newest_index(child) or "0.metadata")
    tree: dict[str, Any] = {"model": saves[_MODEL_STATE].tensors}
    schedule = trainer.read_pickle(folder, SCHEDULER)
    if _OPTIMIZER_STATE in saves:
        if folder.first(TRAINER_STATE, trainer.PICKLED_STATE):
            folder.require(TRAINER, [SCHEDULER])  # which is written after the optimizer
        masters = {
            k.removesuffix(MASTER_SUFFIX): t for k, t in saves[_MASTER_WEIGHT].tensors.items()
        }
        settings = records.settings(trainer.read_arguments(folder), schedule)
        optimizer = SavedOptimizer(masters=masters, settings=settings)
        for key, tensor in saves[_OPTIMIZER_STATE].tensors.items():
            path, _, field = key.rpartition(".")
            optimizer.states.setdefault(path, {})[field] = tensor
        # The Trainer may leave out the weights that have masters.
        tree["model"] |= {path: t for path, t in masters.items() if path not in tree["model"]}
        tree["optimizer"] = _as_part(optimizer)
    if schedule is not None:
        tree["scheduler"] = schedule
    if scaler := trainer.read_pickle(folder, "scaler.pdparams"):
        tree["scaler"] = scaler
    state = ForeignState(TRAINER, tree, keyed=False, origin="paddle")
    state.step = trainer.read_step(folder)
    state.world_size = max(save.world_size for save in saves.values())
    return state


def _source(
    place: _Location, state_for: Callable[[Outlines], ForeignState], live: Outlines = ()
) -> ForeignSource:
    with expecting(NAME, place.folder.where(place.file)):
        state = state_for(live)
        source = ForeignSource(state.format, *place)
        source.step, source.world_size = state.step, state.world_size
        source.refit = partial(_source, place, state_for)
        _add_parts(source, Fit(state, live, source.path))
    return source


def _add_parts(source: ForeignSource, fit: Fit) -> None:
    parts = list(fit.parts())
    modules = {name: value for name, kind, value in parts if kind == "module"}
    source.weights = fit.main if fit.main in modules else next(iter(modules), None)
    for name, kind, value in parts:
        if isinstance(value, dict) and isinstance(value.get(_SAVED), SavedOptimizer):
            _add_optimizer(source, name, value[_SAVED], modules, fit)
        elif kind == "module":
            for path, tensor in value.items():
                source.add(join(name, path), tensor, "paddle", "parameter")
        elif kind == "scheduler":
            records.add_schedule(source, name, value)
        elif kind == "branch":
            source.add_value(name, skeleton(value))
        else:
            source.add(name, value, "paddle")


def _add_optimizer(
    source: ForeignSource, name: str, saved: SavedOptimizer, modules: dict[str, Any], fit: Fit
) -> None:
    if saved.unnamed and fit.live is not None and fit.live_name(name) in fit.live.groups:
        raise StateMismatchError(
            f"{printable(name)} in {printable(source.path)} has state under Paddle's own names, "
            f"such as {some(saved.unnamed, 2)}, and the files do not say whose it is. Save it in "
            "one call with the model and without safetensors, or use its sharded_state_dict()"
        )
    if saved.unnamed:
        source.add(name, {"state": saved.states, MASTERS: saved.masters}, "paddle")
        source.positional = [*source.positional, name]
        return
    module = _owner(saved, modules, fit)
    for path, master in saved.masters.items():
        source.add(master_name(join(module, path)), master, "paddle", "parameter")
    for path, state in saved.states.items():
        for key, tensor in state.items():
            field = records.field_name(key)
            origin = "" if field in POWERS else "paddle"
            source.add(join(f"{name}/{join(module, path)}", field), tensor, origin)
    states = {join(module, path): state for path, state in saved.states.items()}
    records.add_group(source, name, states, saved.settings)


def _owner(saved: SavedOptimizer, modules: dict[str, Any], fit: Fit) -> str:
    """The module whose parameters an optimizer has."""
    if saved.module and (said := "/".join(map(escape, saved.module))) in modules:
        return said
    fitting = [name for name, weights in modules.items() if saved.states.keys() <= weights.keys()]
    if fit.guide is not None:
        groups = (group for groups in fit.guide.groups.values() for group in groups)
        stepped = {name.rpartition("/")[0] for group in groups for name, _ in group}
        fitting = [name for name in fitting if name in stepped] or fitting or sorted(stepped)
    return fit.main if fit.main in fitting else next(iter(fitting), fit.main or "model")
