"""Gives the state of a foreign optimizer its parameters' names."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np

from anyshard.errors import StateMismatchError, printable, some
from anyshard.format.adam import SECOND_MOMENT, STEP
from anyshard.format.names import join
from anyshard.format.records import UNUSUAL, ScheduleRecord, Settings, algorithm_of
from anyshard.interop.contents import is_optimizer, parameter_state
from anyshard.interop.files import paired, required
from anyshard.interop.tensors import LazyTensor
from anyshard.interop.translate.fitting import Fit
from anyshard.interop.translate.positions import LiveGroup, Positions
from anyshard.interop.translate.weights import NamedWeights
from anyshard.interop.translate.wrappers import unwrapped
from anyshard.state import optimizer_dicts as dicts
from anyshard.state.optimizer_dicts.metadata import NUMBER, Metadata, Placement, metadata_of

# Adams that count steps in a Python number: torch's before 1.12, DeepSpeed's and transformers'.
_COUNTING = {"amsgrad", "bias_correction", "correct_bias"}


class NamedGroup(NamedTuple):
    """A saved parameter group, whose parameters have been given entry names."""

    algorithm: str  # empty if unknown
    settings: Settings
    states: dict[str, dict[str, Any]]  # by parameter, in the group's order
    names: list[str]  # sorted, and with all names of tied parameters


class NamedOptimizer(NamedTuple):
    """A saved optimizer, whose parameters have been given entry names."""

    groups: list[NamedGroup]
    rest: dict[str, Any]  # what belongs to no parameter
    metadata: Metadata


def with_names(
    prefix: str, saved: Any, models: Sequence[NamedWeights], fit: Fit
) -> list[NamedOptimizer] | None:
    """One for a state dict of any structure, and several for a list of them.

    None if the state goes by position, and there is no live optimizer to say whose it is.
    """
    if fit.live is not None and fit.live.groups.get(fit.live_name(prefix) or "") == []:
        return None  # the live one shows no groups, and takes its state dict as it is
    is_list = isinstance(saved, list | tuple) and bool(saved) and all(map(is_optimizer, saved))
    if not is_list and not is_optimizer(saved):
        positions = Positions(prefix, {"param_groups": []}, models, fit)
        names = positions.live_names(fit.live_name(prefix) or "")
        return [_named(prefix, saved, names, models, fit)]
    each = [{"state": {}, **one} for one in (saved if is_list else [saved])]
    for one in each:
        msgspec.convert([group["params"] for group in one["param_groups"]], list[set[Any]])
        for id_ in (id_ for group in one["param_groups"] for id_ in group["params"]):
            if not isinstance(one["state"].get(id_), list | tuple | LazyTensor):
                parameter_state(one["state"], id_)  # raises if it is no dict either
    owners = _owners(prefix, _as_one(each) if is_list else each[0], models, fit)
    if owners is None:
        return None
    remaining = iter(owners)
    named = [
        _named(prefix, one, [next(remaining) for _ in one["param_groups"]], models, fit)
        for one in each
    ]
    stepped = ({name for g in one.groups for name in g.states if g.states[name]} for one in named)
    if shared := [name for name, count in Counter(chain(*stepped)).items() if count > 1]:
        raise StateMismatchError(
            f"{printable(prefix)} in {printable(fit.where)} has several optimizers with state for "
            f"{some(sorted(shared))}. Leave it out of the state, and call their load_state_dict"
        )
    return named


def _as_one(optimizers: list[dict[str, Any]]) -> dict[str, Any]:
    """The state dict of an optimizer that has the groups of all these."""
    state: dict[Any, Any] = {}
    groups = []
    for number, one in enumerate(optimizers):
        for group in one["param_groups"]:
            ids = {id_: id_ if isinstance(id_, str) else (number, id_) for id_ in group["params"]}
            state |= {new: one["state"][old] for old, new in ids.items() if old in one["state"]}
            groups.append({**group, "params": [ids[id_] for id_ in group["params"]]})
    return {"state": state, "param_groups": groups}


def _owners(
    prefix: str, saved: Mapping[str, Any], models: Sequence[NamedWeights], fit: Fit
) -> list[list[str | None]] | None:
    """For each group, the name of each of its parameters. None for one that is not needed here."""
    groups, key = saved["param_groups"], fit.live_name(prefix) or ""
    live = fit.live.groups.get(key) if fit.live else None
    labels = [
        required(g, "param_names" if "param_names" in g else "params", Iterable) for g in groups
    ]
    names = None
    if all(isinstance(label, str) for group in labels for label in group):
        names = _by_label(labels, models, live, fit)
        # Labels are the user's to choose, and may mean nothing to the model.
        known = {name for weights in models for name in weights.tensors}
        if known and any("param_names" in group for group in groups):
            names = names if all(name in known for group in names for name in group) else None
    if names is None and live is None:
        return None
    ids = [group["params"] for group in groups]
    if names is None:
        owners = Positions(prefix, saved, models, fit).owners(key)
    else:
        owners = [dict(paired(*p, "parameters and names")) for p in zip(ids, names, strict=True)]
    return [list(map(owner.get, group)) for group, owner in zip(ids, owners, strict=True)]


def _named(
    prefix: str,
    saved: Any,
    owners: Sequence[Sequence[str | None]],
    models: Sequence[NamedWeights],
    fit: Fit,
) -> NamedOptimizer:
    """Take a state dict apart. Until the end, a parameter's key is its group and its position."""
    weights = {name: tensor for model in models for name, tensor in model.tensors.items()}
    ties = {name: first for model in models for name, first in model.ties.items()}
    places = [[(g, i) for i in range(len(group))] for g, group in enumerate(owners)]
    names = {(g, i): name for group in places for g, i in group if (name := owners[g][i])}
    tensors: dict[Hashable, LazyTensor] = {
        key: tensor for key, n in names.items() if isinstance(tensor := weights.get(n), LazyTensor)
    }
    parts = _split(prefix, saved, places, names, tensors, fit)
    metadata = metadata_of(parts, tensors, _placement)
    # DCP lists a tie under both names. Two positions are two parameters, even in one memory.
    listed = saved["param_groups"] if is_optimizer(saved) else ()
    if any(isinstance(id_, str) for group in listed for id_ in group["params"]):
        names = {key: ties.get(name, name) for key, name in names.items()}
    else:
        firsts = {name for name in names.values() if name not in ties}
        names = {k: n if ties.get(n) in firsts else ties.get(n, n) for k, n in names.items()}
    result = NamedOptimizer([], parts.rest, {None: metadata[None]} if None in metadata else {})
    apart = set(names.values())
    for group, settings in zip(places, parts.settings, strict=True):
        states: dict[str, dict[str, Any]] = {}
        for key in filter(names.__contains__, group):
            if not states.get(name := names[key]):
                own = metadata.get(key, {})
                states[name] = _with_step(parts.fields.get(key, {}), settings or {}, own)
                result.metadata[name] = own
        tied = [name for name, first in ties.items() if first in states and name not in apart]
        algorithm = _algorithm(listed[len(result.groups)]) if is_optimizer(saved) else UNUSUAL
        result.groups.append(
            NamedGroup(algorithm, settings or {}, states, sorted([*states, *tied]))
        )
    return result


def _split(
    prefix: str,
    saved: Any,
    places: list[list[tuple[int, int]]],
    names: Mapping[tuple[int, int], str],
    tensors: Mapping[Hashable, LazyTensor],
    fit: Fit,
) -> dicts.SplitDict:
    live = fit.live.shapes if fit.live else {}
    shapes: dict[Hashable, Any] = {key: live[name] for key, name in names.items() if name in live}
    keys = {tensor.identity: key for key, tensor in tensors.items()}
    known = dicts.Parameters(
        groups=places,
        shapes=shapes | {key: tensor.shape for key, tensor in tensors.items()},
        shape_of=lambda value: value.shape if isinstance(value, LazyTensor) else None,
        key_of=lambda value: keys.get(value.identity) if isinstance(value, LazyTensor) else None,
    )
    parts = dicts.split(saved, known, unnest=True)
    everything = dicts.leaves([parts.rest, *parts.fields.values()])
    if any(isinstance(key, LazyTensor) for path, _ in everything for key in path):
        raise StateMismatchError(
            f"{printable(prefix)} in {printable(fit.where)} has a dict that is keyed by tensors, "
            "and the file does not tell which parameters those are. Leave it out of the state"
        )
    if dicts.COLLECTIONS not in parts.rest and fit.contents.format != "torch.save":
        parts.labels.clear()  # they are that tool's, and not the optimizer's own
    return parts


def _algorithm(group: Mapping[str, Any]) -> str:
    return algorithm_of(group) if "foreach" in group else ""


def _placement(value: object) -> Placement | None:
    if not isinstance(value, LazyTensor) or value.view is None:
        return None
    return Placement(id(value), value.shape, value.view.strides)


def _with_step(
    state: dict[str, Any], settings: Settings, metadata: dict[str, Any]
) -> dict[str, Any]:
    """One parameter's state, with its step as the tensor that today's Adam expects."""
    step = state.get(STEP, settings.get(STEP))
    if type(step) in (int, float) and SECOND_MOMENT in state and _COUNTING & settings.keys():
        if type(state.get(STEP)) is int:
            metadata[NUMBER] = True
        return {**state, STEP: LazyTensor.of_array(np.array(step, np.float32))}
    return state


def _by_label(
    labels: list[list[str]], models: Sequence[NamedWeights], live: list[LiveGroup] | None, fit: Fit
) -> list[list[str]]:
    """The entry names of these paths, in the module that has most of them."""
    paths = [label for group in labels for label in group]
    wanted = [name for group in live or () for name, _ in group]

    def rank(weights: NamedWeights) -> tuple[int, bool, bool]:
        prefix = f"{fit.live_name(weights.prefix)}/"
        found = sum(path in weights.paths or unwrapped(path) in weights.paths for path in paths)
        return found, any(name.startswith(prefix) for name in wanted), weights.prefix == fit.main

    if models:
        best = max(models, key=rank)
        prefix, known = best.prefix, best.paths
    else:
        prefix, known = wanted[0].rpartition("/")[0] if wanted and fit.guide else "model", {}
    return [[known.get(p) or join(prefix, unwrapped(p)) for p in group] for group in labels]


def schedule_record(
    name: str, state: dict[str, Any], optimizers: list[NamedOptimizer]
) -> ScheduleRecord | None:
    """A scheduler's state with the names of its groups, if only one optimizer can be its own."""
    if "last_batch_iteration" in state:  # torch's would take it, and start from the beginning
        raise StateMismatchError(
            f"{printable(name)} was one of DeepSpeed's own schedulers, whose state means nothing "
            "to this one. Leave it out of the state, and advance it to the report's step"
        )
    rates = state.get("base_lrs", state.get("_last_lr"))
    groups = [group.names for optimizer in optimizers for group in optimizer.groups]
    if len(optimizers) != 1 or not isinstance(rates, list) or len(rates) != len(groups):
        return None
    return ScheduleRecord(groups=groups, state=state)
