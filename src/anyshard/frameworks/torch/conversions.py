"""Asks transformers what `from_pretrained` would make of a folder, for a model that is live.

All knowledge of architectures is transformers' own: the renames, the conversion operations, the
ties, and the keys to ignore. This is the one module that uses the private interface of its loader.
"""

import copy
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from anyshard.errors import StateMismatchError, printable, some
from anyshard.frameworks.torch import parallel, private
from anyshard.frameworks.torch.tracing import UntraceableError, trace
from anyshard.layout import Assembly, Shape
from anyshard.state.declare import child_names
from anyshard.state.frontend.pretrained import Conversion, Pretrained
from anyshard.state.registry import generators_kept

_OLDEST = (5, 27)  # the first version of transformers whose loader is known here
_MODELING = "transformers.modeling_utils"
_LOADING = "transformers.core_model_loading"
# What PEFT puts into the paths of the base model's tensors.
_PEFT_LAYERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def find(module: nn.Module) -> Pretrained | None:
    """The one transformers model in a module, if transformers is recent enough to be asked."""
    if _MODELING not in sys.modules:
        return None
    if tuple(map(int, re.findall(r"\d+", sys.modules["transformers"].__version__)[:2])) < _OLDEST:
        return None
    found = _walk(module, stop_at_models=True)
    models = [(path, model) for path, model in found if is_model(model)]
    return TransformersModel(*models[0]) if len(models) == 1 else None


def is_model(module: nn.Module) -> bool:
    return private.derives(type(module), _MODELING, "PreTrainedModel")


def _walk(module: Any, path: str = "", stop_at_models: bool = False) -> Iterator[tuple[str, Any]]:
    """`named_modules`, with the paths that there would be without wrappers."""
    module = parallel.unwrap(module)
    yield path, module
    if stop_at_models and is_model(module):
        return
    children = private.children(module)
    for name, child in zip(
        child_names(module, list(children), path), children.values(), strict=True
    ):
        if child is not None:
            yield from _walk(child, f"{path}.{name}" if path else name, stop_at_models)


def own_class(model: nn.Module) -> Any:
    """FSDP2 and `replicate` swap the class for a subclass of their own."""
    return next(kind for kind in type(model).__mro__ if not kind.__module__.startswith("torch."))


def _library_class(model: nn.Module) -> Any:
    """The class of transformers that a user's derives from."""
    return next(kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers."))


class _Unsharded:
    """What transformers' loader asks of a model, answered as if it were whole and unwrapped."""

    def __init__(
        self, model: Any, shapes: Mapping[str, Shape], class_of: Callable[[Any], Any] = own_class
    ) -> None:
        self._model, self.shapes, self._class_of = model, shapes, class_of

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        """Conversions are looked up by the class's name."""
        for path, module in _walk(self._model):
            if is_model(module) and (kind := self._class_of(module)) is not type(module):
                twin = object.__new__(kind)
                vars(twin).update(vars(module))
                yield path, twin
            else:
                yield path, module

    def get_parameter(self, name: str) -> torch.Tensor:
        return torch.empty(self.shapes[name], device="meta")


class _Route(NamedTuple):
    """Where a saved key goes. If it is converted, `target` is the converter's first output."""

    target: str
    converter: Any = None
    pattern: str | None = None  # which of the converter's inputs it is


def _routes(
    model: _Unsharded, keys: Collection[str], targets: Collection[str]
) -> dict[str, _Route]:
    """The first half of `convert_and_load_state_dict_in_model`, which goes by names alone."""
    loading, known = import_module(_LOADING), dict.fromkeys(targets, True)
    rules = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    routes, base = {}, model.base_model_prefix
    for key in sorted(keys, key=loading.dot_natural_key):  # which numbers the experts
        target, pattern = loading.rename_source_key(key, renamings, converters, base, known)
        if target not in known and key in known:
            target, pattern = loading.rename_source_key(key, [], [], base, known)
        routes[key] = _Route(target, by_pattern.get(pattern), pattern)
    return routes


def _run(model: _Unsharded, routes: Mapping[str, _Route], inputs: dict[str, Any]) -> dict[str, Any]:
    """The second half, for the inputs of one converter."""
    target, rule, _ = routes[next(iter(inputs))]
    converter = copy.deepcopy(rule)
    for key, tensor in inputs.items():
        converter.add_tensor(target, key, routes[key].pattern, tensor)
    outputs = converter.convert(target, model=model, config=model.config)
    return {name: out[0] if isinstance(out, list) else out for name, out in outputs.items()}


def _converted(
    model: _Unsharded, routes: Mapping[str, _Route], shapes: Mapping[str, Shape]
) -> dict[str, Assembly]:
    """What becomes of the saved tensors that have one target."""
    first = next(iter(shapes))
    target, converter, _ = routes[first]
    if converter is None:
        return {target: Assembly.whole(first, shapes[first])}
    try:
        outputs = trace(partial(_run, model, routes), shapes)
        if any(sum(p.box.size for p in out.pieces) < prod(out.shape) for out in outputs.values()):
            raise UntraceableError("it adds zeros to the values")
        return outputs
    except UntraceableError as error:
        reason = f"{error}, and anyshard only moves them. Load the folder with from_pretrained"
    except Exception as error:  # `from_pretrained` reports any failure of an operation, too
        reason = f"{error!r}. Check that the folder is whole, and that its config is the model's"
    raise StateMismatchError(
        f"transformers' conversion of {some(shapes, 3)} into {printable(target)} cannot be done, "
        f"and nothing was loaded: {printable(reason)}"
    )


class TransformersModel(Pretrained):
    """A `PreTrainedModel`, which may be sharded, wrapped, cut into stages or adapted by PEFT.

    A *path* is a tensor's in the live module, and a *name* the one that transformers knows it by.
    """

    def __init__(self, path: str, model: Any) -> None:
        self.prefix, self._model = path and f"{path}.", model

    def convert(
        self, saved: Mapping[str, Shape], live: Mapping[str, Shape], own: Collection[str]
    ) -> Conversion:
        paths: dict[str, list[str]] = defaultdict(list)
        for path in live:
            if path.startswith(self.prefix):
                paths[_PEFT_LAYERS.sub("", path.removeprefix(self.prefix))].append(path)
        model = _Unsharded(self._model, {name: live[same[0]] for name, same in paths.items()})
        ties = self._ties()
        targets = set(paths).union(*ties)  # another stage's end of a tie may be nowhere
        routes = self._best_routes(model, saved, targets)
        inputs: dict[str, dict[str, Shape]] = defaultdict(dict)
        for key, route in routes.items():
            if route.target in targets:
                inputs[route.target][key] = saved[key]
        made: dict[str, Assembly] = {}
        for shapes in inputs.values():
            made |= _converted(model, routes, shapes)
        for names in ties:
            if stored := next((name for name in names if name in made), None):
                made |= {name: made.get(name, made[stored]) for name in names if name in paths}
        tensors = {
            path: tensor
            for name, tensor in made.items()
            for path in paths.get(name, [self.prefix + name])
            if path in own or path not in live
        }

        unmatched = {key: r.target for key, r in routes.items() if r.target not in targets}
        missing = paths.keys() - made.keys()
        still = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unmatched.values()))
        self._model._adjust_missing_and_unexpected_keys(still)
        unexpected = [key for key, target in unmatched.items() if target in still.unexpected_keys]
        optional = {path for name in missing - still.missing_keys for path in paths[name]}
        return Conversion(
            tensors=tensors,
            ignored=sorted(saved.keys() - set(unexpected) - _sources(made)),
            other_heads=self._other_heads(unexpected),
            optional=self._initialised(optional),
        )

    def _best_routes(
        self, model: _Unsharded, keys: Collection[str], targets: Collection[str]
    ) -> dict[str, _Route]:
        """transformers converts nothing for a user's subclass, so its base class is asked too."""

        def matched(routes: dict[str, _Route]) -> int:
            return sum(route.target in targets for route in routes.values())

        own = _routes(model, keys, targets)
        if matched(own) == len(keys) or own_class(self._model) is _library_class(self._model):
            return own
        base = _routes(_Unsharded(self._model, model.shapes, _library_class), keys, targets)
        return max(own, base, key=matched)

    def _ties(self) -> list[list[str]]:
        """The sets of names that are one tensor. The name that is usually saved comes first."""
        groups: dict[str, list[str]] = {}
        for target, source in getattr(self._model, "all_tied_weights_keys", {}).items():
            groups.setdefault(source, [source]).append(target)
        return list(groups.values())

    def _initialised(self, paths: Collection[str]) -> list[str]:
        """`from_pretrained` initialises what a folder lacks, whereas `to_empty` leaves noise."""
        modules = dict(_walk(self._model, self.prefix[:-1])) if paths else {}
        owners = {path: modules.get(path.rpartition(".")[0]) for path in sorted(paths)}
        return [
            p for p, owner in owners.items() if owner is not None and private.is_initialised(owner)
        ]

    def _other_heads(self, keys: list[str]) -> list[str]:
        """The keys that the model's class has no use for, but another of its architecture has."""
        kind = _library_class(self._model)
        config, module = self._model.config, sys.modules[kind.__module__]
        classes = [getattr(module, name) for name in getattr(module, "__all__", ())]
        others = [
            other
            for other in classes
            if other is not kind and getattr(other, "config_class", None) is kind.config_class
        ]
        others.sort(key=lambda other: other.__name__ not in (config.architectures or ()))
        if (own := _taken(kind, config, keys)) is None:
            return []  # nothing tells a head from layers that the model was cut short of
        left, found = set(keys) - own, set[str]()
        for other in others:
            found |= _taken(other, config, left - found) or set()
        return sorted(found)


def _sources(tensors: Mapping[str, Assembly]) -> set[str]:
    return {piece.source for tensor in tensors.values() for piece in tensor.pieces}


def _taken(kind: Any, config: Any, keys: Collection[str]) -> set[str] | None:
    """Which of these saved keys a model of that class would load. None if it cannot be built."""
    if not keys:
        return set()
    with suppress(Exception):  # not every class can be built from every config
        with generators_kept(), torch.device("meta"):
            model = kind(copy.deepcopy(config))
        names = model.state_dict().keys()
        routes = _routes(_Unsharded(model, {}), keys, names)
        return {key for key, route in routes.items() if route.target in names}
    return None
