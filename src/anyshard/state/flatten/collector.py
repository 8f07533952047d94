"""Collects write items, and makes them of tensors and plain values."""

from collections.abc import Callable, Collection, Hashable, Mapping
from functools import cached_property, partial
from typing import Any

from anyshard.engine.shards import EntrySpec, Kind, LocalShard, SaveRequest, Timing, WriteItem
from anyshard.errors import CheckpointError, StateMismatchError, printable
from anyshard.format import values
from anyshard.format.dtypes import VALUE
from anyshard.format.names import EXTRA, escape, join
from anyshard.state import registry
from anyshard.state.categories import (
    category_of,
    front_end_of,
    inline_keys,
    items_of,
    shard_of,
    skeleton,
)
from anyshard.state.frontend.modules import ModuleTensor
from anyshard.state.frontend.objects import Stateful
from anyshard.state.markers import Unlisted
from anyshard.state.options import SaveOptions, selector
from anyshard.state.tree import StateTree

_NOT_NESTED = ("tensor", "piece", "plain", "own")


class Collector:
    """Collects the write items of one save."""

    def __init__(self, tree: StateTree, options: SaveOptions, rehearsal: bool) -> None:
        self.request = SaveRequest()
        self.items: dict[str, WriteItem] = {}
        # For each tensor that is copied later: its name, a way to get its version, and that now.
        self.versions: list[tuple[str, Callable[[], Hashable], Hashable]] = []
        self.tree, self.options, self.rehearsal = tree, options, rehearsal
        self.weights = (
            None if options.weights is None else "/".join(map(escape, options.weights_path))
        )
        self.model_keys: dict[str, str] = {}  # by name, if the weights are a dict of tensors
        self.select = selector(options.only)
        self.selected: dict[str, bool] = {}  # by name, what a function has answered
        if callable(options.only):
            self.select = partial(_recorded, self.select, self.selected)
        self.stored: dict[Hashable, str] = {}  # the name that each member is stored under

    @cached_property
    def stepped(self) -> set[Hashable]:
        """The parameters whose optimizer will wait for the copy."""
        if not self.options.overlap:
            return set()
        views = (view for views in self.tree.optimizers.values() for view in views)
        return set[Hashable]().union(*(group.parameters for v in views for group in v.groups()))

    def add_items(self, items: Mapping[str, WriteItem]) -> None:
        if not self.items.keys().isdisjoint(items.keys()):
            for item in items.values():  # raises
                self.add_item(*item)
        self.items.update(items)

    def add_item(self, spec: EntrySpec, local: LocalShard) -> None:
        item = WriteItem(spec, local)
        if self.items.setdefault(spec.name, item) is not item:
            raise StateMismatchError(
                f"two different things in the state are both named {printable(spec.name)}. "
                "Give them keys of their own"
            )

    def add_value(self, name: str, value: object, kind: Kind = "state") -> None:
        encoded = values.encode(value, name, registry.pack)
        self.add_item(EntrySpec(name, VALUE, kind), LocalShard.of_value(encoded))

    def add_object(self, name: str, stateful: Stateful) -> object:
        """Returns its state dict."""
        state_dict = None if self.rehearsal else stateful.state_dict()
        self.add_data(name, state_dict)
        return state_dict

    def add_container(self, name: str, container: Any) -> Collection[Hashable]:
        """The container's own entry. Returns the keys of the children that this includes."""
        if type(container) is Unlisted:
            return ()
        inline = inline_keys(container)
        self.add_value(name, skeleton(container, inline))
        if name == self.weights and _is_dict_of_tensors(container):
            self.model_keys = {join(name, key): key for key in container}
        return inline

    def add_data(self, name: str, value: Any, kind: Kind = "state") -> None:
        """Tensors and plain values, nested in any way."""
        category = category_of(value)
        if category in ("tensor", "piece"):
            tensor, kind = (value.tensor, "piece") if category == "piece" else (value, kind)
            local = shard_of(value, name)
            origin = front_end_of(tensor).origin(tensor)
            model_key = self.model_keys.get(name)
            if model_key and origin.startswith("paddle"):
                self.request.format_tag = "np"
            self.add_item(EntrySpec(name, local.dtype, kind, origin, model_key), local)
        elif category == "branch":
            inline = self.add_container(name, value)
            for key, segment, child in items_of(value):
                if key not in inline:
                    self.add_data(f"{name}/{segment}", child, kind)
        elif (packed := _packed(name, value)) and category_of(packed.content) == "branch":
            self.add_value(name, packed._replace(content=values.Ref(EXTRA)))
            self.add_data(f"{name}/{EXTRA}", packed.content, kind)
        else:
            self.add_value(name, value)

    def copied_later(self, name: str, local: LocalShard) -> LocalShard:
        """Put the copy off, and remember enough to notice a change."""
        if local.timing is not Timing.NOW:
            return local
        if (tensor := local.owner) is not None:
            now = partial(front_end_of(tensor).version, tensor)
            self.versions.append((name, now, now()))
        # Not `_replace`, which is slow, and this runs for every tensor.
        return LocalShard(local.data, local.dtype, local.layout, local.device, Timing.LATER, tensor)


def _is_dict_of_tensors(container: Any) -> bool:
    """Whether it is like a module's state dict, so that model files can have all its tensors."""
    return isinstance(container, dict) and all(
        type(key) is str
        and key not in ("", "__metadata__")  # which safetensors has no place for
        and (key.endswith("_extra_state") or category_of(child) in _NOT_NESTED)
        for key, child in container.items()
    )


def _recorded(
    select: Callable[[str, ModuleTensor], bool],
    answers: dict[str, bool],
    name: str,
    member: ModuleTensor,
) -> bool:
    answers[name] = select(name, member)
    return answers[name]


def _packed(name: str, value: object) -> values.Packed | None:
    try:
        return registry.pack_framework(value)
    except values.UnstorableError as error:
        raise CheckpointError(f"{printable(name)} {error}") from None
