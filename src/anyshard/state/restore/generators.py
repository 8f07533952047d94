"""Restores random generators, or gives them new seeds if the number of ranks has changed."""

from collections.abc import Collection
from functools import partial

from anyshard.format import values
from anyshard.format.schema import checksum, digest
from anyshard.ranks.team import Team
from anyshard.state.restore.plan import RestorePlan
from anyshard.state.tree import GeneratorNode, StateTree


def generators_to_reseed(team: Team, tree: StateTree, saved_ranks: int) -> list[str]:
    """Collective: the generators that were saved by one rank, and ought to differ between these.

    One rank cannot show whether ranks are meant to share a stream. This job's seeds can.
    """
    if saved_ranks != 1 or team.size == 1:
        return []

    def differing(everyone: list[dict[str, str]]) -> list[str]:
        seen: dict[str, str] = {}
        return sorted({n for one in everyone for n, h in one.items() if seen.setdefault(n, h) != h})

    generators = (item for node in tree.generators for item in node.generators().items())
    hashes = {name: digest(values.encode(generator.get(), name)) for name, generator in generators}
    return team.all_reduce(hashes, dict[str, str], differing, list[str])


def plan_generators(plan: RestorePlan, node: GeneratorNode, reseed: Collection[str]) -> None:
    saved, generators = plan.saved, node.generators()
    if not any(name in saved for name in generators):
        plan.missing.append(node.name)
        return
    for name in {*generators, *saved.names.children(node.name)}:
        if name not in saved or name not in generators:  # another framework or device
            plan.warn("generators that only one of the two runs has are left", name)
            saved.pass_over(name)
        elif saved.is_mine(name) and name not in reseed:
            state = values.decode(saved.encoded(name, saved.whose_copy(name)), name)
            plan.set_generators.append(partial(generators[name].set, state))
        else:
            lowest = saved.encoded(name, saved.index.lowest_rank(saved.old[name]))
            # Consecutive, because some generators take only 32 bits and hashes could collide.
            seed = (checksum(lowest) + saved.rank) % (1 << 32)
            plan.set_generators.append(partial(generators[name].seed, seed))
            plan.warn("the number of ranks changed, so generators get new seeds", name)
