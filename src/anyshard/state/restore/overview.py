"""What the ranks tell each other about their states before a load calls any code in them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from anyshard.format import values
from anyshard.format.schema import digest
from anyshard.ranks.team import Team
from anyshard.state.categories import front_end_of
from anyshard.state.nodes import GeneratorNode, Node, ViewNode, all_nodes, nodes_of
from anyshard.state.order import CallOrder, merge_orders, names_with_code
from anyshard.state.unique import key_of, marked_by_any, reduce_unique


class _Summary(NamedTuple):
    """One rank's state in brief, or those of all ranks joined."""

    order: list[str]
    has_paddle: bool
    renames: bool
    generators: dict[str, str]  # a hash of each one's state; when joined, the lowest rank's


class Overview(NamedTuple):
    """What a rank knows of all ranks' states.

    Attributes:
        order: The order in which the load calls the code of modules, optimizers and other objects.
        has_paddle: Whether any rank has a Paddle layer.
        renames: Whether any rank was given `rename`.
        generators: For all ranks' random generators, whether this rank's state differs from the
            lowest rank's. It is empty unless one rank saved and several load.
    """

    order: CallOrder
    has_paddle: bool
    renames: bool
    generators: dict[str, bool]


def gather_overview(
    team: Team, state: Mapping[Any, Any], *, saved_ranks: int, renames: bool
) -> Overview:
    """Collective: one round if the ranks have the same objects, and else two."""
    top = nodes_of(state)
    nodes = list(all_nodes(top))
    modules = [node for node in nodes if isinstance(node, ViewNode) and node.category == "module"]
    mine = _Summary(
        order=names_with_code(top),
        has_paddle=any(front_end_of(s).name == "paddle" for node in modules for s in node.stages),
        renames=renames,
        generators=_hash_generators(nodes) if saved_ranks == 1 and team.size > 1 else {},
    )
    key = key_of(mine._replace(generators=dict.fromkeys(mine.generators, "")))
    joined = reduce_unique(team, {key: mine}, _Summary, _join, _Summary)
    return Overview(
        order={name: position for position, name in enumerate(joined.order)},
        has_paddle=joined.has_paddle,
        renames=joined.renames,
        generators={n: mine.generators.get(n, h) != h for n, h in joined.generators.items()},
    )


def _hash_generators(nodes: list[Node]) -> dict[str, str]:
    return {
        name: digest(values.encode(generator.get(), name))
        for node in nodes
        if isinstance(node, GeneratorNode)
        for name, generator in node.generators().items()
    }


def _join(everyone: list[_Summary]) -> _Summary:
    return _Summary(
        order=list(merge_orders([one.order for one in everyone])),
        has_paddle=any(one.has_paddle for one in everyone),
        renames=any(one.renames for one in everyone),
        generators={n: h for one in reversed(everyone) for n, h in one.generators.items()},
    )


def agree_on_choices(
    team: Team, overview: Overview, loaders: set[str]
) -> tuple[set[str], set[str]]:
    """Collective: the modules that need their loading code on any rank; the generators to reseed.

    Those are the ones that differ between these ranks. A checkpoint of one rank cannot show whether
    ranks are meant to share a stream, but this job's seeds can.
    """
    differing = {name for name, differs in overview.generators.items() if differs}
    chosen = marked_by_any(team, [*overview.order, *overview.generators], loaders | differing)
    return chosen.intersection(overview.order), chosen.intersection(overview.generators)
