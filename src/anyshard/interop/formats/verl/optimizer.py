"""Joins the ranks' optimizer states, and finds the parameters that their positions stand for.

Under FSDP2 a moment is a DTensor. Under FSDP1 it is a plain, flat tensor: a rank's run of one
parameter with `use_orig_params`, and else of all the parameters of a unit, with padding at the end.
"""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import msgspec

from anyshard.errors import StateMismatchError, printable
from anyshard.format.adam import STEP
from anyshard.format.names import unescape
from anyshard.interop.contents import is_optimizer, parameter_state
from anyshard.interop.files import MalformedError
from anyshard.interop.pickles.refused import Refused, contents
from anyshard.interop.pickles.sharded import UnsupportedShardingError, is_sharded, join_shards
from anyshard.interop.tensors import LazyTensor, concat, unflatten
from anyshard.interop.translate.fitting import Fit
from anyshard.interop.translate.weights import weights_of
from anyshard.layout import Shape


class _Flat(NamedTuple):
    """The ranks' runs of a flat tensor, in order."""

    runs: list[LazyTensor]

    def fits(self, size: int) -> bool:
        """Whether it has that many elements, exactly or padded to equal runs."""
        sizes = [run.shape[0] for run in self.runs]
        return sum(sizes) == size or set(sizes) == {-(-size // len(sizes))}

    def cut(self, start: int, shape: Shape) -> LazyTensor:
        taken = []
        for run in self.runs:
            taken.append((run, start, run.shape[0] - start))
            start = max(0, start - run.shape[0])
        return unflatten(shape, taken, self.runs[0].dtype)


class _Parameter(NamedTuple):
    """One of the live optimizer's. `key` is what the saved state dict calls it."""

    key: str
    shape: Shape
    trainable: bool


_Unit = tuple[_Parameter, ...]  # what one position of the saved optimizer stands for


class SavedOptimizer:
    """All ranks' `optimizer.state_dict()` as one."""

    def __init__(
        self, ranks: list[dict[Any, Any]], holders: list[int] | None, units: list[list[str]]
    ) -> None:
        """`holders` are the ranks with distinct shards, if known. `units` are FSDP1's keys."""
        if not all(map(is_optimizer, ranks)):
            raise UnsupportedShardingError("the optimizer has no `state` and `param_groups`")
        self._groups, self._holders, self._units = ranks[0]["param_groups"], holders, units
        ids = [[group["params"] for group in rank["param_groups"]] for rank in ranks]
        msgspec.convert(ids[0], list[list[int]])
        if any(of_rank != ids[0] for of_rank in ids):
            raise UnsupportedShardingError("the ranks' optimizers have different parameters")
        self._states: dict[int, dict[Any, Any]] = {}
        for id_ in (id_ for group in ids[0] for id_ in group):
            states = [parameter_state(rank.get("state", {}), id_) for rank in ranks]
            if fields := {field: None for state in states for field in state}:
                self._states[id_] = {
                    field: self._join(field, [state.get(field) for state in states])
                    for field in fields
                }

    def _join(self, field: Any, saved: list[Any]) -> Any:
        """One field. With `use_orig_params`, ranks without a part of the parameter have none."""
        if any(map(is_sharded, saved)):
            try:
                return join_shards(saved, {})
            except UnsupportedShardingError as error:
                raise UnsupportedShardingError(f"the optimizer's {field} {error}") from None
        first = next((value for value in saved if value is not None), None)
        if isinstance(first, Refused):
            raise UnsupportedShardingError(f"the optimizer's {field} is a {first.name}")
        if field == STEP or not any(map(_has_elements, saved)):
            return first
        if self._holders is None:
            raise UnsupportedShardingError(
                f"only the model's files, which are absent, tell how the optimizer's {field} is cut"
            )
        runs = [saved[rank] for rank in self._holders if saved[rank] is not None]
        if runs and all(isinstance(run, LazyTensor) and len(run.shape) == 1 for run in runs):
            if len({run.dtype for run in runs}) > 1:
                raise MalformedError(f"the ranks disagree on the dtype of the optimizer's {field}")
            return _Flat(runs)
        if len(self._holders) > 1:
            raise UnsupportedShardingError(f"the optimizer's {field} is each rank's own")
        return first

    def by_position(self) -> dict[str, Any]:
        """The state dict of one rank that held everything. FSDP1's tensors stay flat."""
        state = {
            id_: {k: concat(v.runs, 0) if isinstance(v, _Flat) else v for k, v in fields.items()}
            for id_, fields in self._states.items()
        }
        return {"state": state, "param_groups": self._groups}

    def by_name(self, fit: Fit) -> dict[str, Any] | None:
        """The state dict by the model's keys. None if the live state has no optimizer for it."""
        assert fit.live is not None
        live = fit.live.groups
        key = next(iter(live)) if len(live) == 1 and fit.guide else fit.live_name("optimizer")
        if key is None or key not in live:
            return None
        if len(live[key]) != len(self._groups):
            found = f"{len(self._groups)} groups where the live one has {len(live[key])}"
            raise _misfit(fit, f"it has {found}")
        keys, state, groups = _saved_keys(fit), dict[str, Any](), []
        for number, (group, members) in enumerate(zip(self._groups, live[key], strict=True)):
            parameters = [
                _Parameter(keys.get(name) or _path(name), fit.live.shapes.get(name, ()), trainable)
                for name, trainable in members
            ]
            owners = self._owners(fit, number, parameters, list(keys.values()))
            for id_, unit in owners.items():
                state |= _cut(self._states[id_], unit)
            settings = {name: value for name, value in group.items() if name != "param_names"}
            groups.append({**settings, "params": [parameter.key for parameter in parameters]})
        return {"state": state, "param_groups": groups}

    def _owners(
        self, fit: Fit, number: int, parameters: list[_Parameter], order: list[str]
    ) -> dict[int, _Unit]:
        """The parameters behind each position of a group that has state.

        The live order need not be the saved one, since FSDP1 lists its units' parameters together.
        So each possible reading is tried, and all that fit must agree.
        """
        ids, by_key = self._groups[number]["params"], {p.key: p for p in parameters}
        if not any(id_ in self._states for id_ in ids):
            return {}
        readings = [[[key] for key in order], self._units]
        # Without the wrappers, flat state of equal sizes could be in any order.
        if self._units or not self._is_flat():
            readings.append([[key] for key in by_key])
        fitting = []
        for reading in readings:
            units = [tuple(by_key[key] for key in keys if key in by_key) for keys in reading]
            owners = self._matched(ids, [unit for unit in units if unit])
            if owners is not None and owners not in fitting:
                fitting.append(owners)
        if not fitting:
            raise _misfit(fit, f"the sizes in its group {number} are not those of the live one")
        if len(fitting) > 1:
            raise _misfit(fit, f"its group {number} fits the live parameters in several orders")
        return fitting[0]

    def _is_flat(self) -> bool:
        values = (value for fields in self._states.values() for value in fields.values())
        return any(isinstance(value, _Flat) and len(value.runs) > 1 for value in values)

    def _matched(self, ids: list[int], units: list[_Unit]) -> dict[int, _Unit] | None:
        if len(units) != len(ids):  # only one of the two has its frozen parameters
            units = [unit for unit in units if any(p.trainable for p in unit)]
        if len(units) != len(ids):
            ids = [id_ for id_ in ids if id_ in self._states]
        if len(units) != len(ids):
            return None
        owners = {id_: unit for id_, unit in zip(ids, units, strict=True) if id_ in self._states}
        return owners if all(_fits(self._states[id_], owners[id_]) for id_ in owners) else None


def _has_elements(value: object) -> bool:
    """Whether it is, or holds, a tensor that is no scalar."""
    if isinstance(value, LazyTensor):
        return bool(value.shape)
    return is_sharded(value) or any(map(_has_elements, contents(value) or ()))


def _fits(fields: dict[Any, Any], unit: _Unit) -> bool:
    size = sum(prod(parameter.shape) for parameter in unit)
    for field, value in fields.items():
        if isinstance(value, _Flat):
            if not value.fits(size):
                return False
        elif field != STEP and isinstance(value, LazyTensor) and value.shape:
            if len(unit) > 1 or not _is_reduction(value.shape, unit[0].shape):
                return False
    return True


def _is_reduction(shape: Shape, of: Shape) -> bool:
    """Whether it is the same shape, but for dimensions that Adafactor or the like has reduced."""
    return len(shape) == len(of) and all(n in (1, m) for n, m in zip(shape, of, strict=True))


def _cut(fields: dict[Any, Any], unit: Sequence[_Parameter]) -> dict[str, dict[Any, Any]]:
    starts = accumulate((prod(parameter.shape) for parameter in unit), initial=0)
    return {
        parameter.key: {
            field: value.cut(start, parameter.shape) if isinstance(value, _Flat) else value
            for field, value in fields.items()
        }
        for parameter, start in zip(unit, starts, strict=False)
    }


def _saved_keys(fit: Fit) -> dict[str, str]:
    """The saved model's keys in their order, by the names that they will have in the live state."""
    saved = fit.contents.tree.get("model", {})
    paths = weights_of(fit.main, saved, fit).paths if saved else {}
    names = {key: paths[key] for key in saved if key in paths}
    return {(fit.rename(name) if fit.rename else name) or "": key for key, name in names.items()}


def _path(name: str) -> str:
    return unescape(name.rpartition("/")[2])


def _misfit(fit: Fit, reason: str) -> StateMismatchError:
    return StateMismatchError(
        f"optimizer in {printable(fit.where)} knows parameters only by position, and {reason}. "
        "Build the model and the optimizer as they were when verl saved them, or leave the "
        "optimizer out of the state. Nothing was loaded"
    )
