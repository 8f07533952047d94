"""Joins what all ranks found, and decides whether the state and the checkpoint fit."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from anyshard.errors import StateMismatchError, log, printable, some
from anyshard.format.names import top
from anyshard.ranks.team import Team
from anyshard.state.restore.plan import RestorePlan
from anyshard.state.restore.view import CheckpointView

_Leftovers = tuple[list[str], list[str]]  # the missing names, and the unexpected ones


class _Findings(NamedTuple):
    """What one rank made of a checkpoint."""

    missing: list[str]
    problems: list[str]
    warnings: dict[str, list[str]]
    used: bytes  # a bit for each entry
    expected: bytes  # likewise: no tie, and under a key that this rank has


def check_fit(team: Team, plan: RestorePlan, keys: Collection[str], strict: bool) -> _Leftovers:
    """Collective: raise unless they fit. Returns the missing names and the unexpected ones."""
    saved, entries = plan.saved, plan.saved.source.entries
    expected = (not saved.index.tied_to(n) and top(saved.new.get(n, n)) in keys for n in entries)
    mine = _Findings(
        missing=plan.missing,
        problems=plan.problems[:20],
        warnings={sentence: about[:20] for sentence, about in plan.warnings.items()},
        used=np.packbits(np.fromiter((name in saved.used for name in entries), bool)).tobytes(),
        expected=np.packbits(np.fromiter(expected, bool)).tobytes(),
    )
    return team.all_reduce(mine, _Findings, partial(_decide, saved, strict), _Leftovers)


def _on_any_rank(names: Iterable[str], bitmaps: Iterable[bytes]) -> dict[str, None]:
    joined = np.bitwise_or.reduce([np.frombuffer(bitmap, np.uint8) for bitmap in set(bitmaps)])
    return dict.fromkeys(compress(names, np.unpackbits(joined).tolist()))


def _decide(saved: CheckpointView, strict: bool, everyone: list[_Findings]) -> _Leftovers:
    """Runs on rank 0."""
    names = saved.source.entries
    missing = sorted({name for one in everyone for name in one.missing})
    problems = list(dict.fromkeys(problem for one in everyone for problem in one.problems))
    used = _on_any_rank(names, (one.used for one in everyone))
    left = [n for n in _on_any_rank(names, (one.expected for one in everyone)) if n not in used]
    unexpected = [saved.new[name] for name in left if name in saved.new]  # not those dropped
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
        cure = "(strict=False leaves them out; `rename` maps names)"
        if missing:
            problems.append(f"the checkpoint lacks {some(missing)} {cure}")
        if unexpected and not everyone[0].problems:  # a problem leaves its entries unused
            problems.append(f"the state lacks {some(unexpected)} {cure}")
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise StateMismatchError(
            f"{printable(saved.source.path)} does not fit the state, and nothing was loaded: "
            f"{'; '.join(problems[:5])}{more}"
        )
    warnings: dict[str, set[str]] = defaultdict(set)
    for one in everyone:
        for sentence, about in one.warnings.items():
            warnings[sentence].update(about)
    for sentence, subjects in warnings.items():
        log.warning("%s: %s", sentence, some(sorted(subjects)))
    return missing, sorted(saved.new.get(name, name) for name in left)
