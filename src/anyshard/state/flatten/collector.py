"""Collects write items, and makes them of tensors and plain values."""

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property, partial
from typing import Any

from anyshard.engine.shards import EntrySpec, Kind, LocalShard, SaveRequest, Timing, WriteItem
from anyshard.errors import CheckpointError, StateMismatchError, printable
from anyshard.format import values
from anyshard.format.dtypes import VALUE
from anyshard.format.names import EXTRA, escape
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
from anyshard.state.options import SaveOptions, selector
from anyshard.state.tree import StateTree


class Collector:
    """Collects the write items of one save."""

    def __init__(self, tree: StateTree, options: SaveOptions, rehearsal: bool) -> None:
        self.request = SaveRequest()
        self.items: dict[str, WriteItem] = {}
        # For each tensor that is copied later: its name, a way to get its version, and that now.
        self.versions: list[tuple[str, Callable[[], Hashable], Hashable]] = []
        self.tree, self.options, self.rehearsal = tree, options, rehearsal
        self.weights = None if options.weights is None else escape(options.weights)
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

    def add_data(self, name: str, value: Any, kind: Kind = "state") -> None:
        """Tensors and plain values, nested in any way."""
        category = category_of(value)
        if category in ("tensor", "piece"):
            tensor, kind = (value.tensor, "piece") if category == "piece" else (value, kind)
            local = shard_of(value, name)
            origin = front_end_of(tensor).origin(tensor)
            self.add_item(EntrySpec(name, local.dtype, kind, origin), local)
        elif category == "branch":
            inline = inline_keys(value)
            self.add_value(name, skeleton(value, inline))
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
