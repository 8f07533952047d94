"""Gives the state of a foreign optimizer its parameters' names."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from anyshard.errors import StateMismatchError, printable
from anyshard.format.adam import FIRST_MOMENT, SECOND_MOMENT, STEP
from anyshard.format.names import join
from anyshard.format.records import ScheduleRecord, Settings
from anyshard.interop.contents import parameter_state
from anyshard.interop.files import paired, required
from anyshard.interop.tensors import LazyTensor
from anyshard.interop.translate.fitting import Fit
from anyshard.interop.translate.weights import NamedWeights
from anyshard.interop.translate.wrappers import unwrapped
from anyshard.layout import Shape

LiveGroup = list[tuple[str, bool]]  # names, and whether they are trainable

# What says where a parameter is, or how the step is computed on one machine.
_NOT_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
_ALGORITHMS = {
    "Adam": {"amsgrad", "betas", "maximize", "foreach"},
    "SGD": {"nesterov", "dampening", "maximize", "foreach"},
}
# Adams that count steps in a Python number: torch's before 1.12, DeepSpeed's and transformers'.
_COUNTING = {"amsgrad", "bias_correction", "correct_bias"}
_MOMENTS = (FIRST_MOMENT, SECOND_MOMENT, "momentum_buffer", "square_avg")


class NamedGroup(NamedTuple):
    """A saved parameter group, whose parameters have been given entry names."""

    algorithm: str  # empty if unknown
    settings: Settings
    states: dict[str, dict[str, Any]]  # by parameter, in the group's order
    names: list[str]  # sorted, and with all names of tied parameters


def with_names(
    prefix: str, saved: Mapping[str, Any], models: Sequence[NamedWeights], fit: Fit
) -> list[NamedGroup] | None:
    """None if the state goes by position, and there is no live optimizer to say whose it is."""
    groups, states = saved["param_groups"], saved.get("state", {})
    key = fit.live_name(prefix) or ""
    live = fit.live.groups.get(key) if fit.live else None
    ties = {name: first for weights in models for name, first in weights.ties.items()}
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
    msgspec.convert(ids, list[set[Any]])  # they are keys of the state
    if names is None:
        owners = _Positions(prefix, saved, models, fit).owners(key)
    else:
        owners = [dict(paired(*p, "parameters and names")) for p in zip(ids, names, strict=True)]
    result = []
    for group, owner in zip(groups, owners, strict=True):
        named: dict[str, dict[str, Any]] = {}
        for id_, name in owner.items():
            name = ties.get(name, name)
            named[name] = named.get(name) or _fields(parameter_state(states, id_), group)
        algorithm = next((a for a, marks in _ALGORITHMS.items() if marks <= group.keys()), "")
        settings = {key: value for key, value in group.items() if key not in _NOT_SETTINGS}
        tied = [name for name, first in ties.items() if first in named]
        result.append(NamedGroup(algorithm, settings, named, sorted([*named, *tied])))
    return result


def _fields(state: Mapping[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
    """One parameter's state, with its step as the tensor that today's Adam expects."""
    step = state.get(STEP, group.get(STEP))
    if type(step) in (int, float) and SECOND_MOMENT in state and _COUNTING & group.keys():
        return {**state, STEP: LazyTensor.of_array(np.array(step, np.float32))}
    return dict(state)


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


class _Positions:
    """Matches the saved groups to the live ones, item by item, and checks all that it can."""

    def __init__(
        self, prefix: str, saved: Mapping[str, Any], models: Sequence[NamedWeights], fit: Fit
    ) -> None:
        assert fit.live is not None
        self._prefix, self._fit, self._shapes = prefix, fit, fit.live.shapes
        self._groups = [group["params"] for group in saved["param_groups"]]
        self._states = saved.get("state", {})
        self._order = {n: i for i, n in enumerate(n for model in models for n in model.tensors)}
        self._ties = {name: first for weights in models for name, first in weights.ties.items()}
        # The load renames what we name, so a live name must be taken back to the saved one.
        self._before = {fit.rename(name): name for name in self._order} if fit.rename else {}

    def _refuse(self, reason: str) -> StateMismatchError:
        return StateMismatchError(
            f"{printable(self._prefix)} in {printable(self._fit.where)} knows parameters only by "
            f"position, and {printable(reason)}. Build the optimizer with the groups and the order "
            "that it was saved with, or leave it out of the state. Nothing was loaded"
        )

    def owners(self, key: str) -> list[dict[Any, str]]:
        """For each saved group, its parameters' names by their saved ids."""
        ranks = [stage.groups[key] for stage in self._fit.stages if key in stage.groups]
        pairs = zip(self._groups, self._whole_groups(ranks), strict=True)
        return [self._match(i, ids, live) for i, (ids, live) in enumerate(pairs)]

    def _whole_groups(self, ranks: list[list[LiveGroup]]) -> list[LiveGroup]:
        """The groups as they would be if one optimizer had the whole model."""
        count, stages = len(self._groups), []
        for groups in ranks:
            if not count or len(groups) % count:
                raise self._refuse(f"it has {count} groups where the live one has {len(groups)}")
            cut = (groups[at : at + count] for at in range(0, len(groups), count))
            stages += [stage for stage in cut if stage not in stages]
        if len(stages) == 1:
            return stages[0]
        return [self._joined([stage[i] for stage in stages]) for i in range(count)]

    def _joined(self, parts: list[LiveGroup]) -> LiveGroup:
        """The stages' parts of one group, in the order of the saved weights."""
        places: dict[int, tuple[str, bool]] = {}
        for part in parts:
            names = [self._before.get(name, name) for name, _ in part]
            seen = [self._order.get(name, -1) for name in names]
            found = [self._order.get(self._ties.get(name, name), -1) for name in names]
            if not self._fit.contents.ordered or -1 in seen or seen != sorted(seen):
                raise self._refuse(
                    "the live parameters are spread over several optimizers or groups, in an "
                    "order that the files do not give (load it once into a model that is not "
                    "split into stages, and save that)"
                )
            places |= zip(found, part, strict=True)
        return [places[place] for place in sorted(places)]

    def _match(self, index: int, ids: list[Any], live: LiveGroup) -> dict[Any, str]:
        # Only one of the two runs may have kept its frozen parameters in their groups.
        names = [name for name, _ in live]
        trainable = [name for name, trains in live if trains]
        stepped = [id_ for id_ in ids if self._states.get(id_)]
        if len(names) != len(ids):
            if len(trainable) not in (len(ids), len(stepped)):
                raise self._refuse(
                    f"its group {index} has {len(ids)} parameters where the live one has "
                    f"{len(names)}"
                )
            names, ids = trainable, ids if len(trainable) == len(ids) else stepped
        for id_, name in zip(ids, names, strict=True):
            shape = self._shapes.get(name)
            if shape is not None and (misfit := _misfit(parameter_state(self._states, id_), shape)):
                raise self._refuse(f"{misfit} at position {id_}, where {name} has shape {shape}")
        return {id_: self._before.get(name, name) for id_, name in zip(ids, names, strict=True)}


def _misfit(state: Mapping[str, Any], shape: Shape) -> str | None:
    """The field that shows this state to be another parameter's."""
    shapes = {key: v.shape for key, v in state.items() if isinstance(v, LazyTensor)}
    factors = {
        "row_var": (*shape[:-1], 1),
        "col_var": (*shape[:-2], 1, *shape[-1:]),
        "exp_avg_sq_row": shape[:-1],
        "exp_avg_sq_col": (*shape[:-2], *shape[-1:]),
    }
    known = {k: v for k, v in (dict.fromkeys(_MOMENTS, shape) | factors).items() if k in shapes}
    wrong = [key for key, expected in known.items() if shapes[key] != expected]
    if not known and shape not in shapes.values():
        wrong = [key for key, found in shapes.items() if found]
    return f"has {wrong[0]} of shape {shapes[wrong[0]]}" if wrong else None


def schedule_record(
    name: str, state: dict[str, Any], optimizers: list[list[NamedGroup]]
) -> ScheduleRecord | None:
    """A scheduler's state with the names of its groups, if only one optimizer can be its own."""
    if "last_batch_iteration" in state:  # torch's would take it, and start from the beginning
        raise StateMismatchError(
            f"{printable(name)} was one of DeepSpeed's own schedulers, whose state means nothing "
            "to this one. Leave it out of the state, and advance it to the report's step"
        )
    rates = state.get("base_lrs", state.get("_last_lr"))
    if len(optimizers) != 1 or not isinstance(rates, list) or len(rates) != len(optimizers[0]):
        return None
    return ScheduleRecord(groups=[group.names for group in optimizers[0]], state=state)
