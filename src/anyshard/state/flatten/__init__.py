"""The saving direction: turns the live state into this rank's save request."""

from collections.abc import Mapping

from anyshard.engine.shards import SaveRequest
from anyshard.errors import CheckpointError
from anyshard.format.manifest import ManifestEntry
from anyshard.format.names import master_name
from anyshard.state.flatten.cache import DescriptionCache
from anyshard.state.flatten.collector import Collector
from anyshard.state.flatten.modules import add_modules
from anyshard.state.flatten.optimizers import add_optimizer, add_scheduler
from anyshard.state.flatten.state_dicts import add_state_dicts
from anyshard.state.flatten.stepped import check_modules, check_object
from anyshard.state.nodes import Branch, GeneratorNode, Leaf, Node, StatefulNode, ViewNode
from anyshard.state.options import SaveOptions
from anyshard.state.tree import StateTree


def flatten(
    tree: StateTree,
    options: SaveOptions,
    *,
    rehearsal: bool = False,
    cache: DescriptionCache | None = None,
) -> SaveRequest:
    """This rank's write items. They refer to the live tensors, and copy none of them.

    This is not collective itself, but it calls the `state_dict` of the user's objects, which may
    be, or may have effects. A `rehearsal` does not call those, and only guesses at their entries.
    With a `cache`, the tensors of plain modules and optimizers are described only if they changed.
    """
    collector = Collector(tree, options, rehearsal)
    modules = add_modules(collector, cache)
    optimizers = [view for views in tree.optimizers.values() for view in views]
    if not modules.is_plain or not all(view.is_plain for view in optimizers):
        tree.make_views()
        cache = None
    for node in tree.nodes.values():
        _add_node(collector, node, cache)
    if tree.state_dicts is not None:
        add_state_dicts(collector, tree.state_dicts, cache)
    if not rehearsal:
        check_modules(tree)
    request, versions = collector.request, collector.versions
    request.weights = collector.weights
    request.items = list(collector.items.values())
    labels = modules.labels | {view.label for view in optimizers if view.label}
    request.layout = " + ".join(sorted(labels))
    request.checks.append(lambda: next((n for n, now, then in versions if now() != then), None))
    return request


def check_selection(entries: Mapping[str, ManifestEntry]) -> None:
    """Raise unless `only` has left a parameter among all ranks' entries."""
    masters = master_name("")  # how their names start
    stored = (name for name, e in entries.items() if e.alias is None and e.role == "parameter")
    if all(name.startswith(masters) for name in stored):
        raise CheckpointError(
            "`only` selects no parameter, so nothing was saved. It is matched against names "
            "such as 'model/layers.0.mlp.weight'"
        )


def _add_node(collector: Collector, node: Node, cache: DescriptionCache | None) -> None:
    """Add the entries of one value in the state. Modules are skipped: they come first."""
    match node:
        case ViewNode(name, "optimizer"):
            add_optimizer(collector, name, cache)
        case ViewNode(name, "scheduler"):
            add_scheduler(collector, name)
        case GeneratorNode():
            for name, generator in node.generators().items():
                collector.add_value(name, generator.get())
        case StatefulNode(name, target):
            state_dict = collector.add_object(name, target)
            if not collector.rehearsal:
                check_object(collector.tree, name, target, state_dict)
        case Branch(name, container, children):
            inline = collector.add_container(name, container)
            for key, child in children.items():
                if key not in inline:
                    _add_node(collector, child, cache)
        case Leaf(name, value):
            collector.add_data(name, value)
