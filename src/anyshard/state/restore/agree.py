"""Joins what all ranks found, and decides whether the state and the checkpoint fit."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from anyshard.errors import StateMismatchError, log, printable, some
from anyshard.format.names import top
from anyshard.ranks.team import Team
from anyshard.state.restore.leftovers import Leftovers
from anyshard.state.restore.plan import RestorePlan
from anyshard.state.restore.view import CheckpointView
from anyshard.state.tree import StateTree

_Names = tuple[list[str], list[str]]  # the missing names, and the unexpected ones


class _Findings(NamedTuple):
    """What one rank made of a checkpoint."""

    missing: list[str]
    unexpected: list[str]  # within values, so that no entry stands for them
    misshapen: list[str]
    optimizers: list[str]
    problems: list[str]
    warnings: dict[str, list[str]]
    used: bytes  # a bit for each entry
    expected: bytes  # likewise: no tie, and under a key that this rank has


def check_fit(team: Team, plan: RestorePlan, tree: StateTree, strict: bool) -> _Names:
    """Collective: raise unless they fit. Returns the missing names and the unexpected ones."""
    saved, entries, keys = plan.saved, plan.saved.source.entries, set(tree.keys)
    expected = (not saved.index.tied_to(n) and top(saved.new.get(n, n)) in keys for n in entries)
    mine = _Findings(
        missing=plan.missing,
        unexpected=plan.unexpected,
        misshapen=plan.misshapen[:20],
        optimizers=list(tree.optimizers),
        problems=plan.problems[:20],
        warnings={sentence: about[:20] for sentence, about in plan.warnings.items()},
        used=np.packbits(np.fromiter((name in saved.used for name in entries), bool)).tobytes(),
        expected=np.packbits(np.fromiter(expected, bool)).tobytes(),
    )
    return team.all_reduce(mine, _Findings, partial(_decide, saved, strict), _Names)


def _on_any_rank(names: Iterable[str], bitmaps: Iterable[bytes]) -> dict[str, None]:
    joined = np.bitwise_or.reduce([np.frombuffer(bitmap, np.uint8) for bitmap in set(bitmaps)])
    return dict.fromkeys(compress(names, np.unpackbits(joined).tolist()))


def _decide(saved: CheckpointView, strict: bool, everyone: list[_Findings]) -> _Names:
    """Runs on rank 0."""
    names = saved.source.entries
    missing = sorted({name for one in everyone for name in one.missing})
    problems = list(dict.fromkeys(problem for one in everyone for problem in one.problems))
    used = _on_any_rank(names, (one.used for one in everyone))
    left = [n for n in _on_any_rank(names, (one.expected for one in everyone)) if n not in used]
    unexpected = [saved.new[name] for name in left if name in saved.new]  # not those dropped
    within = sorted({name for one in everyone for name in one.unexpected})
    optimizers = {name for one in everyone for name in one.optimizers}
    leftovers = Leftovers(saved, optimizers, missing, [*unexpected, *within])
    matched = {top(saved.new.get(name, "")) for name in used}
    unmatched = (set(map(top, missing)) & set(map(top, unexpected))) - matched
    if missing and (unmatched or not used):
        theirs = [name for name in unexpected if top(name) in unmatched] or list(names)
        ours = [name for name in missing if top(name) in unmatched] or missing
        problems.append(
            f"no name matches: the state has {some(ours, 3)}, the checkpoint has "
            f"{some(theirs, 3)} (`rename` maps one to the other)"
        )
    elif strict:
        # A problem leaves its entries unused.
        problems += leftovers.lacking(with_unexpected=not everyone[0].problems)
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        misshapen = [name for one in everyone for name in one.misshapen]
        cure = f" ({leftovers.cure_for_shapes(misshapen)})" if misshapen else ""
        raise StateMismatchError(
            f"{printable(saved.source.path)} does not fit the state, and nothing was loaded: "
            f"{'; '.join(problems[:5])}{more}{cure}"
        )
    if (warning := leftovers.warning()) is not None:
        log.warning("loading %s %s", printable(saved.source.path), warning)
    _log_warnings(everyone)
    return missing, sorted([*(saved.new.get(name, name) for name in left), *within])


def _log_warnings(everyone: list[_Findings]) -> None:
    warnings: dict[str, set[str]] = defaultdict(set)
    for one in everyone:
        for sentence, about in one.warnings.items():
            warnings[sentence].update(about)
    for sentence, subjects in warnings.items():
        log.warning("%s: %s", sentence, some(sorted(subjects)))
