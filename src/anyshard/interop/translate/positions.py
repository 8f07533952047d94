"""Finds whose state it is, for an optimizer that knows its parameters only by position."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from anyshard.errors import StateMismatchError, printable
from anyshard.format.adam import FIRST_MOMENT, SECOND_MOMENT
from anyshard.format.records import algorithm_of
from anyshard.interop.tensors import LazyTensor
from anyshard.interop.translate.fitting import Fit
from anyshard.interop.translate.weights import NamedWeights
from anyshard.layout import Shape
from anyshard.state.optimizer_dicts import leaves

LiveGroup = list[tuple[str, bool]]  # names, and whether they are trainable

_MOMENTS = (FIRST_MOMENT, SECOND_MOMENT, "momentum_buffer", "square_avg")


class Positions:
    """Matches the saved groups to the live ones, item by item, and checks all that it can."""

    def __init__(
        self, prefix: str, saved: Mapping[str, Any], models: Sequence[NamedWeights], fit: Fit
    ) -> None:
        assert fit.live is not None
        self._prefix, self._fit, self._shapes = prefix, fit, fit.live.shapes
        self._groups = [group["params"] for group in saved["param_groups"]]
        self._is_torchs = any(map(algorithm_of, saved["param_groups"]))
        self._states = saved.get("state", {})
        self._weights = {name: value for model in models for name, value in model.tensors.items()}
        self._order = {name: i for i, name in enumerate(self._weights)}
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

    def live_names(self, key: str) -> list[list[str]]:
        """The groups of the live optimizer, for a state dict that shows none of its own."""
        first, *others = [stage.groups[key] for stage in self._fit.stages if key in stage.groups]
        if any(groups != first for groups in others):
            raise self._refuse("the ranks have different parameters")
        return [[self._before.get(name, name) for name, _ in group] for group in first]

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
        others = set(map(self._shape, names))
        for id_, name in zip(ids, names, strict=True):
            shape, state = self._shape(name), self._states.get(id_)
            if shape is not None and (misfit := _misfit(state, shape, others, self._is_torchs)):
                raise self._refuse(f"{misfit} at position {id_}, where {name} has shape {shape}")
        return {id_: self._before.get(name, name) for id_, name in zip(ids, names, strict=True)}

    def _shape(self, name: str) -> Shape | None:
        """A lazy module's parameter shows no dimensions yet, and is to get the saved weight's."""
        shape, saved = self._shapes.get(name), self._weights.get(self._before.get(name, name))
        return saved.shape if shape == () and isinstance(saved, LazyTensor) else shape


def _misfit(state: object, shape: Shape, others: set[Shape | None], is_torchs: bool) -> str | None:
    """The field that shows this state to be another parameter's. `others` are the group's shapes.

    Unless the algorithm `is_torchs`, a field may be a projection or span all parameters, as in
    GaLore and LBFGS. It then tells only if it has the shape of another parameter.
    """
    found = ((path, leaf) for path, leaf in leaves(state) if isinstance(leaf, LazyTensor))
    shapes = {"/".join(map(str, path)): tensor.shape for path, tensor in found}
    factors = {
        "row_var": (*shape[:-1], 1),
        "col_var": (*shape[:-2], 1, *shape[-1:]),
        "exp_avg_sq_row": shape[:-1],
        "exp_avg_sq_col": (*shape[:-2], *shape[-1:]),
    }
    known = {k: v for k, v in (dict.fromkeys(_MOMENTS, shape) | factors).items() if k in shapes}
    wrong = [key for key, expected in known.items() if shapes[key] != expected]
    sizes = set() if is_torchs else set(map(prod, shapes.values()))  # some reshape a vector
    if not known and shape not in shapes.values() and prod(shape) not in sizes:
        wrong = [key for key, found in shapes.items() if len(found) >= max(len(shape), 1)]
    if not is_torchs:
        wrong = [key for key in wrong if key in factors or shapes[key] in others]
    return f"has {wrong[0]} of shape {shapes[wrong[0]]}" if wrong else None
