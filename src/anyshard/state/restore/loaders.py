"""Runs the modules' own loading code, as the last part of planning a load.

Only that code knows which keys it takes, so it must run before the ranks decide whether the state
fits. Its plain copies from the checkpoint become read requests of the plan. What it needs in order
to compute is read at once, and what it changes is put back if the load is then refused.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from anyshard.engine.read.plan import plan_load
from anyshard.errors import StateMismatchError, printable
from anyshard.format.names import join
from anyshard.ranks.team import Team
from anyshard.state.frontend.protocol import Loader, LoadOutcome
from anyshard.state.restore.modules import needs_loader
from anyshard.state.restore.plan import RestorePlan
from anyshard.state.restore.state_dicts import CheckpointStateDict, Matching
from anyshard.state.tree import StateTree

_OVERWRITTEN = "a module's own loading code has overwritten part of it, so do not train on it"


class _Interrupt(BaseException):
    """Carries an error of ours through the user's code, which may catch any `Exception`."""


@contextmanager
def run_loaders(
    team: Team, plan: RestorePlan, tree: StateTree, matching: Matching, touched: set[str]
) -> Iterator[bool]:
    """Collective: complete the plan, and undo what that has changed if the block raises.

    Yields whether any rank may have ties to check, which saves a round. What cannot be undone is
    added to `touched`.
    """
    views = [(name, view) for name, stages in tree.modules.items() for view in stages]
    coded = [(name, view.code) for name, view in views if needs_loader(plan, name, view)]
    if not team.any(bool(coded or plan.ties)):
        yield False
        return
    refused = team.any(bool(plan.problems or (matching.strict and plan.missing)))
    loaders: list[Loader] = []
    overwritten = False
    try:
        outcomes = []
        for name, code in coded:
            assert code is not None
            saved = CheckpointStateDict(
                plan,
                tree,
                name,
                matching,
                execute=lambda reads: _read_now(team, reads),
                is_shared=team.size > 1 or len(tree.modules[name]) > 1,
            )
            if refused:
                outcomes.append((saved, LoadOutcome()))
            else:
                loaders.append(code.loader(saved))
                outcomes.append((saved, _run(loaders[-1])))
        while team.any(False):  # another rank's code still reads
            plan_load(team, plan.saved.source, []).run(team)
        _add_outcomes(plan, outcomes)
        plan.missing[:] = [name for name in plan.missing if name not in matching.optional]
        overwritten = team.any(not all(loader.can_undo for loader in loaders))
        yield True
    except Exception as error:
        for loader in reversed(loaders):
            loader.undo()
        if not all(loader.can_undo for loader in loaders):
            touched.update(name for name, _ in coded)
        if overwritten and isinstance(error, StateMismatchError):
            text = re.sub("nothing was loaded", _OVERWRITTEN, str(error), flags=re.IGNORECASE)
            raise StateMismatchError(text) from None
        raise


def _run(loader: Loader) -> LoadOutcome:
    try:
        return loader.run()
    except _Interrupt as interrupt:
        raise interrupt.args[0] from None


def _read_now(team: Team, reads: RestorePlan) -> None:
    """Each other rank meets this with a read of its own, or else with an empty one."""
    source = reads.saved.source
    try:
        if reads.problems:
            raise StateMismatchError(
                f"{printable(source.path)} does not fit the state: {'; '.join(reads.problems[:5])}"
            )
        team.any(True)
        reads.read(team, plan_load(team, source, reads.requests))
    except Exception as error:
        raise _Interrupt(error) from None


def _add_outcomes(
    plan: RestorePlan, outcomes: list[tuple[CheckpointStateDict, LoadOutcome]]
) -> None:
    """An entry counts as loaded unless the code of all stages left it."""
    view, taken, left = plan.saved, set[str](), set[str]()
    for saved, outcome in outcomes:
        unexpected = set(outcome.unexpected)
        for key, entry in saved.entries.items():
            (left if key in unexpected else taken).add(entry)
        plan.unexpected += [join(saved.name, key) for key in unexpected - saved.entries.keys()]
        plan.missing += [join(saved.name, key) for key in outcome.missing]
        plan.problems += outcome.problems
        for key in outcome.tolerated:
            plan.warn("a module's own code does not load", join(saved.name, key))
        plan.touched.add(saved.name)
        plan.after_read.insert(0, outcome.finish)
        for member in (*outcome.deferred, *outcome.written):
            plan.touched.update(saved.names_of(member))
        for member in outcome.written:
            if member not in outcome.deferred:
                saved.plan_master(member, outcome.copy_out)
    for entry in left - taken:
        view.used.difference_update(view.old[name] for name in view.names.below(entry))
    for entry in taken:
        view.use(entry)
        view.pass_over(entry)
    for saved, outcome in outcomes:
        saved.plan_members(plan, outcome.deferred, outcome.tied)
