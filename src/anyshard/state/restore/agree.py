"""Joins what all ranks found, and decides whether the state and the checkpoint fit."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from anyshard.errors import StateMismatchError, log, printable, some
from anyshard.format.names import MASTER, lineage, top, unescape
from anyshard.ranks.team import Team
from anyshard.state.restore.leftovers import Leftovers
from anyshard.state.restore.plan import RestorePlan
from anyshard.state.restore.view import CheckpointView
from anyshard.state.tree import StateTree
from anyshard.state.unique import bitmap_of, key_of, marked, reduce_unique, split_names


class AgreedFit(NamedTuple):
    """What all ranks learn of a load that may go on."""

    missing: list[str]
    unexpected: list[str]
    removed: list[str]
    has_ties: bool  # some rank must compare entries that would fill one tensor


class _Findings(NamedTuple):
    """What one rank made of a checkpoint, apart from its long lists of names."""

    misshapen: list[str]
    optimizers: list[str]
    problems: list[str]
    warnings: dict[str, list[str]]
    has_ties: bool
    used: bytes  # a bit for each entry
    expected: bytes  # likewise: no tie, and under a key that this rank has


class _Part(NamedTuple):
    """A rank's report comes in parts, so that those which ranks have in common travel once."""

    findings: _Findings | None = None
    missing: Sequence[str] = ()
    unexpected: Sequence[str] = ()  # within values, so that no entry stands for them
    removed: Sequence[str] = ()


def require_only_weights(plan: RestorePlan, tree: StateTree, fqns: Iterable[object]) -> None:
    """For a shrunk checkpoint: raise if more is asked of it. `strict=False` does not excuse that.

    `fqns` are the keys of a state that is loaded by DCP's rules.
    """
    kept = {unescape(top(name)) for name in plan.saved.old}
    modules = {top(name) for name in tree.modules}
    asked = {unescape(key) for key in map(top, plan.missing) if key not in modules}
    asked.update(str(fqn).partition(".")[0] for fqn in fqns)
    lacking = {*tree.optimizers, *(asked - kept - {key.partition(".")[0] for key in kept})}
    beside = (name for name in plan.missing if top(name) in modules)  # nested with a module
    lacking.update(n for n in beside if not any(above in tree.modules for above in lineage(n)))
    if lacking:
        raise StateMismatchError(
            f"{printable(plan.saved.source.path)} is weights only, and nothing was loaded: it was "
            f"shrunk to {some(sorted(kept - {MASTER}))}, and has no {some(sorted(lacking))}. Leave "
            "that out of the state, or resume from another checkpoint"
        )


def check_fit(team: Team, plan: RestorePlan, tree: StateTree, strict: bool) -> AgreedFit:
    """Collective: raise unless the state and the checkpoint fit."""
    saved, entries, keys = plan.saved, plan.saved.source.entries, set(tree.keys)
    expected = (not saved.index.tied_to(n) and top(saved.new.get(n, n)) in keys for n in entries)
    findings = _Findings(
        misshapen=plan.misshapen[:20],
        optimizers=list(tree.optimizers),
        problems=plan.problems[:20],
        warnings={sentence: sorted(about)[:20] for sentence, about in plan.warnings.items()},
        has_ties=bool(plan.ties),
        used=bitmap_of(name in saved.used for name in entries),
        expected=bitmap_of(expected),
    )
    parts = [_Part(findings)]
    parts += [_Part(missing=names) for names in split_names(sorted(plan.missing))]
    parts += [_Part(unexpected=names) for names in split_names(sorted(plan.unexpected))]
    parts += [_Part(removed=names) for names in split_names(sorted(plan.removed))]
    by_key = {key_of(part): part for part in parts}
    return reduce_unique(team, by_key, _Part, partial(_decide, saved, strict), AgreedFit)


def _decide(saved: CheckpointView, strict: bool, parts: list[_Part]) -> AgreedFit:
    """Runs on rank 0, whose findings come first."""
    names, everyone = saved.source.entries, [part.findings for part in parts if part.findings]
    missing = sorted({name for part in parts for name in part.missing})
    problems = list(dict.fromkeys(problem for one in everyone for problem in one.problems))
    used = set(marked(names, (one.used for one in everyone)))
    left = [n for n in marked(names, (one.expected for one in everyone)) if n not in used]
    unexpected = [saved.new[name] for name in left if name in saved.new]  # not those dropped
    within = sorted({name for part in parts for name in part.unexpected})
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
    if removed := sorted({name for part in parts for name in part.removed}):
        log.warning(
            "a saved value replaces the live one, and so removes: %s. To keep this run's own "
            "settings, leave their key out of the state that is loaded",
            some(removed),
        )
    unread = sorted([*(saved.new.get(name, name) for name in left), *within])
    return AgreedFit(missing, unread, removed, has_ties=any(one.has_ties for one in everyone))


def _log_warnings(everyone: list[_Findings]) -> None:
    warnings: dict[str, set[str]] = defaultdict(set)
    for one in everyone:
        for sentence, about in one.warnings.items():
            warnings[sentence].update(about)
    for sentence, subjects in warnings.items():
        log.warning("%s: %s", sentence, some(sorted(subjects)))
