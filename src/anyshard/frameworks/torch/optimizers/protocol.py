"""Runs a torch optimizer's own `state_dict` and `load_state_dict`, where they may do more than
show and replace its state.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from anyshard.errors import refuse
from anyshard.format.records import SavedFrom
from anyshard.frameworks.torch.optimizers import graphs, memory
from anyshard.frameworks.torch.optimizers.groups import groups_kept, update_settings
from anyshard.frameworks.torch.optimizers.private import (
    AFTER_LOAD,
    AFTER_SAVE,
    BEFORE_LOAD,
    BEFORE_SAVE,
    hooks_of,
    inner_optimizers,
    overrides,
    state_of,
)
from anyshard.frameworks.torch.parallel import distributed
from anyshard.state import optimizer_dicts as dicts
from anyshard.state.bytecode import patches_of
from anyshard.state.frontend.optimizers import Extras, LoadedSettings, OptimizerCode, ParamGroup
from anyshard.state.optimizer_dicts import Fields, SplitDict, kernel_of, leaves, settings_of
from anyshard.state.optimizer_dicts.joining import join, nested
from anyshard.state.optimizer_dicts.metadata import CAST, LABELS, metadata_of

_WHOLE_STATE = "whole state dict"  # a key of the rest, if saved from "attributes"


class TorchOptimizerCode(OptimizerCode):
    """The state dict of one optimizer, for one save or load.

    Attributes:
        param_groups: The optimizer's groups, or those of all the optimizers that it contains.
        groups: The same for the view. `save` puts the state dict's settings in them.
        fields: Each parameter's, by identity, as `save` found them in the state dict. None if the
            live state is to be used.
        loaded: What `load` was given.
        prepared: Makes the context in which the optimizer's own methods can be called.
    """

    def __init__(self, optimizer: Any, param_groups: list[dict[str, Any]]) -> None:
        self.optimizer, self.param_groups = optimizer, param_groups
        self.groups = [
            ParamGroup(settings_of(g), list(map(id, g["params"])), kernel_of(g))
            for g in param_groups
        ]
        self.fields: Mapping[Hashable, Fields] | None = None
        self.loaded = Extras("attributes", {}, {})
        self.prepared: Callable[[], AbstractContextManager[object]] = nullcontext

    def _customises(self, method: str, *hooks: str) -> bool:
        optimizer = self.optimizer
        return overrides(optimizer, method) or any(hooks_of(optimizer, kind) for kind in hooks)

    def _customises_saving(self) -> bool:
        return self._customises("state_dict", BEFORE_SAVE, AFTER_SAVE)

    def has_loader(self) -> bool:
        return self._customises("load_state_dict", BEFORE_LOAD, AFTER_LOAD)

    def _parameters(self) -> dict[Hashable, Tensor]:
        parameters = [p for group in self.param_groups for p in group["params"]]
        return dict(zip(map(id, parameters), parameters, strict=True))

    def save(self, check: Callable[[object, object], None]) -> Extras:
        optimizer, custom = self.optimizer, self._customises_saving()
        if not custom and is_ordinary(optimizer):
            self._check_keys([group.settings for group in self.groups])
            if patches_of(optimizer, "step"):
                with self.prepared():
                    check(optimizer, self._plain_state_dict())
            return Extras("state dict", {}, {})
        with self.prepared():
            parameters = self._parameters()
            saved = optimizer.state_dict() if custom else self._plain_state_dict()
            check(optimizer, saved)
            parts = self._split(saved, parameters, unnest=custom)
        self.fields = parts.fields
        for group, settings in zip(self.groups, parts.settings, strict=True):
            if settings is not None:  # in place, since a wrapping view may hold the group
                group.settings.clear()
                group.settings.update(settings)
        self._check_keys([parts.rest, *parts.fields.values(), *parts.settings])
        if custom:
            self._add_own_fields(parts, parameters, saved)
        metadata = metadata_of(parts, parameters, memory.placement)
        if custom:
            for key in self._converted(parts, parameters):
                metadata.setdefault(key, {})[CAST] = True
            if left_out := _left_out(optimizer, saved):
                parts.rest = {"state": {}, **parts.rest, dicts.LEFT_OUT: left_out}
        is_custom = custom or dicts.COLLECTIONS in parts.rest
        return Extras("custom" if is_custom else "state dict", parts.rest, metadata)

    def _add_own_fields(
        self, parts: SplitDict, parameters: Mapping[Hashable, Tensor], saved: object
    ) -> None:
        """Keep the fields of a wrapper whose state dict shows only its inner optimizer's."""
        state, inner = state_of(self.optimizer), inner_optimizers(self.optimizer)
        if not state or not inner or any(state_of(one) is state for one in inner):
            return
        shown = {key for path, leaf in leaves(saved) for key in (*path, id(leaf))}
        for identity, parameter in parameters.items():
            for key, value in dicts.children(state.get(parameter)):
                is_plain = type(key) is str and isinstance(value, Tensor | int | float)
                if is_plain and key not in shown and id(value) not in shown:
                    parts.fields[identity][dicts.LEFT_OUT_FIELD + key] = value

    def _plain_state_dict(self) -> dict[str, Any]:
        """As torch's, which fails on state of a tensor that is in no group."""
        state, groups, positions = dict(state_of(self.optimizer)), [], dict[int, int]()
        for group in self.param_groups:
            ids = [positions.setdefault(id(p), len(positions)) for p in group["params"]]
            groups.append({**group, "params": ids})
        shared = {key: value for key, value in state.items() if not isinstance(key, Tensor)}
        own = {positions[id(key)]: value for key, value in state.items() if id(key) in positions}
        return {"state": own | shared, "param_groups": groups}

    def _split(
        self, saved: object, parameters: Mapping[Hashable, Tensor], unnest: bool
    ) -> SplitDict:
        known = dicts.Parameters(
            groups=[list(map(id, group["params"])) for group in self.param_groups],
            shapes={key: tuple(parameter.shape) for key, parameter in parameters.items()},
            shape_of=lambda value: tuple(value.shape) if isinstance(value, Tensor) else None,
            key_of=lambda value: id(value) if id(value) in parameters else None,
        )
        return dicts.split(saved, known, unnest)

    def _check_keys(self, values: Sequence[object]) -> None:
        """A tensor as a key would come back as another tensor, under which nobody looks."""
        if any(isinstance(key, Tensor) for path, _ in leaves(list(values)) for key in path):
            raise refuse(
                f"the state of {type(self.optimizer).__name__}",
                "a dict in it is keyed by tensors. That works only with its own parameters as "
                "keys, and outside its groups and its parameters' state. Use positions instead",
            )

    def _converted(
        self, parts: SplitDict, parameters: Mapping[Hashable, Tensor]
    ) -> Iterator[Hashable]:
        """The parameters with a saved tensor of a dtype that they have none of in memory."""
        states = [state_of(one) for one in (self.optimizer, *inner_optimizers(self.optimizer))]
        for key, fields in parts.fields.items():
            parameter = parameters[key]
            live = _dtypes([parameter, *(state.get(parameter) for state in states)], parameter)
            if not _dtypes(fields, parameter) <= live:
                yield key

    def template(self, saved_from: SavedFrom, has_tensors: bool) -> object:
        """Only a live tensor can tell how one that belongs to no parameter is distributed."""
        if not has_tensors or not any(distributed(type(p)) for p in self._parameters().values()):
            return None
        with self.prepared():
            custom = self._customises_saving()
            saved = self.optimizer.state_dict() if custom else self._plain_state_dict()
            if saved_from != "attributes":
                return self._split(saved, self._parameters(), unnest=False).rest
        return {**saved, _WHOLE_STATE: saved}

    def load(self, extras: Extras) -> None:
        self.loaded = extras

    def install(self, fields: dict[Hashable, Fields], settings: LoadedSettings) -> None:
        """Give the optimizer these parameters' state, by identity, and what `load` was given."""
        saved_from, rest, metadata = self.loaded
        with self.prepared(), graphs.addresses_kept(self.optimizer):
            parameters = self._parameters()
            parts = SplitDict(fields, list(settings), rest)
            memory.restore(parts, metadata)
            parts.labels = {key: one[LABELS] for key, one in metadata.items() if LABELS in one}
            saves = self._customises_saving()
            if saved_from == "attributes" and saves:
                self._install_attributes(parts, parameters)
            elif saves or saved_from == "custom" or dicts.COLLECTIONS in rest or self.has_loader():
                self._load_state_dict(parts, parameters)
            else:
                self._install_directly(parts, parameters)
                _set_state(self.optimizer, saved_from)

    def _install_directly(self, parts: SplitDict, parameters: Mapping[Hashable, Tensor]) -> None:
        """As torch's `load_state_dict`, without its copies and casts."""
        state = state_of(self.optimizer)
        if self.loaded.saved_from != "attributes":
            others = (key for key in state if type(key) is not Parameter)
            for key in [key for key in others if not isinstance(key, Tensor)]:
                del state[key]
        state.update(parts.rest.get("state", {}))
        is_nested = self.loaded.saved_from == "imported"
        for identity, fields in parts.fields.items():
            if fields:
                parameter, loaded = parameters[identity], nested(fields) if is_nested else fields
                state[parameter] = _ordered_like(state.get(parameter), loaded)
            else:
                state.pop(parameters.get(identity), None)
        update_settings(self.param_groups, parts.settings)

    def _install_attributes(self, parts: SplitDict, parameters: Mapping[Hashable, Tensor]) -> None:
        """The fields never passed through `state_dict`, so its counterpart must not see them."""
        optimizer = self.optimizer
        others = {key: value for key, value in parts.rest.items() if key != "state"}
        if others:
            with groups_kept([optimizer, *inner_optimizers(optimizer)]):
                whole = others.get(_WHOLE_STATE) or {**optimizer.state_dict(), **others}
                optimizer.load_state_dict(whole)
        self._install_directly(parts, parameters)
        _set_state(optimizer, "attributes")

    def _load_state_dict(self, parts: SplitDict, parameters: Mapping[Hashable, Tensor]) -> None:
        optimizer, saved_from = self.optimizer, self.loaded.saved_from
        everyone = [optimizer, *inner_optimizers(optimizer)]
        left_out, before = parts.rest.pop(dicts.LEFT_OUT, {}), dict(state_of(optimizer))
        collections = parts.rest.get(dicts.COLLECTIONS)
        if saved_from == "attributes" or (
            collections is not None and all(t["keys"] != "optimizer" for t in collections)
        ):
            # Another framework gives only some settings, and this state dict has none.
            update_settings(self.param_groups, parts.settings)
            parts.settings = [None] * len(parts.settings)
        own_fields = {parameters[key]: dicts.pop_left_out(f) for key, f in parts.fields.items()}
        exact = self._exact_tensors(parts, parameters)
        state_dict = join(parts, self.param_groups, id)
        with groups_kept(everyone), ExitStack() as stack:
            for one in everyone:
                if AFTER_LOAD in vars(one):
                    stack.enter_context(memory.casts_undone(one, exact))
            optimizer.load_state_dict(state_dict)
        state = state_of(optimizer)
        for key, value in left_out.items():
            if state.get(key, before.get(key)) is before.get(key):  # its loader has not set it
                state[key] = value
        for parameter, fields in own_fields.items():
            if fields:
                state.setdefault(parameter, {}).update(fields)
        for identity, parameter in parameters.items():
            if identity not in parts.fields and before.get(parameter):  # the checkpoint lacks it
                state[parameter] = before[parameter]

    def _exact_tensors(self, parts: SplitDict, parameters: Mapping[Hashable, Tensor]) -> set[int]:
        """The ids of the loaded tensors that are to keep their dtype, which torch would change."""
        saved_from, _, metadata = self.loaded
        exact = set()
        for key, fields in parts.fields.items():
            # There is no metadata on a flat buffer, or in another tool's file.
            unknown = saved_from == "imported" or key not in metadata
            may_be_packed = unknown and self._customises_saving()
            for _, value in leaves(fields):
                if isinstance(value, Tensor) and not metadata.get(key, {}).get(CAST):
                    narrower = value.element_size() < parameters[key].element_size()
                    if not (may_be_packed and narrower and value.is_floating_point()):
                        exact.add(id(value))
        return exact


def is_ordinary(optimizer: Any) -> bool:
    """Whether it is torch's own class, with only numbers and tensors in their parameter's order.

    Every save and load asks this, so it makes no call for each tensor if all are row-major.
    """
    if not type(optimizer).__module__.startswith("torch.optim."):
        return False
    state = optimizer.state
    if set(map(type, state.values())) - {dict}:
        return False
    values = [*state, *chain.from_iterable(map(dict.values, state.values()))]
    kinds = set(map(type, values))
    if not all(issubclass(kind, Tensor) for kind in set(map(type, state))):
        return False
    if not all(issubclass(kind, Tensor | int | float | None) for kind in kinds):
        return False
    plain = [value for value in values if type(value) in (Tensor, Parameter)]
    matrices = [tensor for tensor in plain if tensor.ndim > 1 and tensor.layout is torch.strided]
    return all(map(Tensor.is_contiguous, matrices)) or all(
        value.layout is torch.strided and value.stride() == parameter.stride()
        for parameter, fields in state.items()
        for value in fields.values()
        if type(value) is Tensor and value.ndim > 1
    )


def _dtypes(value: object, parameter: Tensor) -> set[torch.dtype]:
    """Those of the tensors in it, leaving out counters."""
    found = (leaf for _, leaf in leaves(value) if isinstance(leaf, Tensor))
    return {tensor.dtype for tensor in found if tensor.dim() or not parameter.dim()}


def _left_out(optimizer: Any, saved: object) -> dict[str, Any]:
    shared = {key: value for key, value in state_of(optimizer).items() if isinstance(key, str)}
    if not shared:
        return {}
    keys = dicts.string_keys(saved)
    return {key: value for key, value in shared.items() if key not in keys}


def _ordered_like(live: object, fields: Fields) -> Fields:
    """Keep the order of a parameter's fields, or the next save would have to be planned anew."""
    if type(live) is dict and type(fields) is dict and live.keys() == fields.keys():
        return {key: fields[key] for key in live}
    return fields


def _set_state(optimizer: Any, saved_from: SavedFrom) -> None:
    """Let the class mend what was loaded, as AdamW does with the settings of an Adam."""
    method, state = type(optimizer).__setstate__, state_of(optimizer)
    if method is Optimizer.__setstate__:
        return
    if not method.__module__.startswith("torch.optim."):
        method(optimizer, {"state": state, "param_groups": optimizer.param_groups})
        return
    # Torch's own also update the fields of old files, which a subclass may keep in another way.
    shown = state if saved_from == "imported" else {}
    try:
        with suppress(KeyError):
            method(optimizer, {"state": shown, "param_groups": optimizer.param_groups})
    finally:
        optimizer.state = state
