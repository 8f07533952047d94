"""One order for all ranks in which to call the code of the objects in a state.

A `state_dict`, a `load_state_dict` or a hook may hold collectives, which ranks would cross if each
went by its own dict. Sorting the keys would prevent that too, but programs rely on their order, as
when one object's `load_state_dict` reads from another. So the ranks merge their orders.
"""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from anyshard.ranks.team import Team
from anyshard.state.nodes import Branch, Node, StatefulNode, ViewNode, all_nodes, nodes_of
from anyshard.state.unique import key_of, reduce_unique

CallOrder = Mapping[str, int]  # the position of each name


def agree_on_order(team: Team, state: Mapping[Any, Any]) -> CallOrder | None:
    """Collective: the order for `build_tree`. None for a rank that is alone."""
    if team.size == 1:
        return None
    mine = names_with_code(nodes_of(state))
    return reduce_unique(team, {key_of(mine): mine}, list[str], merge_orders, dict[str, int])


def names_with_code(nodes: Mapping[Hashable, Node]) -> list[str]:
    """The modules, optimizers and other objects, and the containers that lead to them."""
    return [node.name for node in all_nodes(nodes) if _has_code(node)]


def _has_code(node: Node) -> bool:
    if isinstance(node, Branch):
        return any(map(_has_code, node.children.values()))
    return isinstance(node, ViewNode | StatefulNode)


def merge_orders(orders: Sequence[Sequence[str]]) -> dict[str, int]:
    """An order that keeps all of these if there is one. In a conflict, the first list wins."""
    names = list(dict.fromkeys(name for order in orders for name in order))
    number = {name: i for i, name in enumerate(names)}
    pairs = {(number[a], number[b]) for order in orders for a, b in pairwise(order)}
    return {names[i]: position for position, i in enumerate(_sort(len(names), pairs))}


def _sort(count: int, pairs: set[tuple[int, int]]) -> Iterator[int]:
    """Sort numbers topologically. Unlike `graphlib`, this goes on at a cycle, with the lowest."""
    followers: dict[int, list[int]] = defaultdict(list)
    waits_for = [0] * count
    for before, after in pairs:
        followers[before].append(after)
        waits_for[after] += 1
    heap = sorted((waits_for[i] > 0, i) for i in range(count))  # those that are ready come first
    done = set()
    while heap:
        _, current = heapq.heappop(heap)
        if current not in done:
            done.add(current)
            yield current
            for after in followers[current]:
                waits_for[after] -= 1
                if not waits_for[after]:
                    heapq.heappush(heap, (False, after))


def in_order(nodes: Mapping[Hashable, Node], order: CallOrder) -> dict[Hashable, Node]:
    """Move the nodes with code into this order, at every depth. The others keep their places.

    Names that the order lacks, because the state has grown since it was agreed, come last, sorted.
    """
    movable = {key: node.name for key, node in nodes.items() if _has_code(node)}
    ordered = iter(sorted(movable, key=lambda k: (order.get(movable[k], len(order)), movable[k])))
    result: dict[Hashable, Node] = {}
    for place in nodes:
        key = next(ordered) if place in movable else place
        node = nodes[key]
        if key in movable and isinstance(node, Branch):
            node = node._replace(children=in_order(node.children, order))
        result[key] = node
    return result
