"""Runs the modules' own loading code, as the last part of planning a load.

Only that code knows which keys it takes, so it must run before the ranks decide whether the state
fits. Its plain copies from the checkpoint become read requests of the plan. What it needs in order
to compute is read at once, and what it changes is put back if the load is then refused.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from anyshard.errors import StateMismatchError
from anyshard.format.names import join
from anyshard.ranks.team import Team
from anyshard.state.frontend.modules import ModuleView
from anyshard.state.frontend.protocol import Loader, LoadOutcome
from anyshard.state.restore.early_reads import EarlyReads
from anyshard.state.restore.plan import RestorePlan
from anyshard.state.restore.state_dicts import CheckpointStateDict, Matching
from anyshard.state.restore.view import CheckpointView
from anyshard.state.tree import StateTree

_OVERWRITTEN = "a module's own loading code has overwritten part of it, so do not train on it"


def wanted_loaders(tree: StateTree, saved: CheckpointView) -> set[str]:
    """The modules whose loading code must run before this rank can tell if the state fits.

    Hooks that only follow a load can wait until the members have been read directly.
    """
    views = ((name, view) for name, stages in tree.modules.items() for view in stages)
    return {name for name, view in views if _must_decide(saved, name, view)}


def set_loaders(tree: StateTree, chosen: set[str]) -> None:
    """Set the views' `needs_loader`, for the modules that any rank has chosen.

    Their code may hold collectives, so all ranks must run it at the same point.
    """
    tree.has_loaders = bool(chosen)
    for name, stages in tree.modules.items():
        for view in stages:
            view.needs_loader = view.code is not None and name in chosen


def _must_decide(saved: CheckpointView, name: str, view: ModuleView) -> bool:
    if view.code is None:
        return False
    if not view.code.only_post_hooks:
        return True
    # Such code may excuse names that do not match.
    paths = [*(member.path for member in view.members), *view.objects]
    return {join(name, path) for path in paths} != set(saved.names.children(name))


@contextmanager
def run_loaders(
    team: Team, plan: RestorePlan, tree: StateTree, matching: Matching, touched: set[str]
) -> Iterator[None]:
    """Collective: complete the plan, and undo what that has changed if the block raises.

    What cannot be undone is added to `touched`.
    """
    if not tree.has_loaders:
        yield
        return
    views = [(name, view) for name, stages in tree.modules.items() for view in stages]
    coded = [(name, view.code) for name, view in views if view.code and view.needs_loader]
    refused = team.any(bool(plan.problems or (matching.strict and plan.missing)))
    reads = EarlyReads(team, plan.saved.source)
    loaders: list[Loader] = []
    overwritten = False
    try:
        outcomes = []
        with reads.serving():
            for name, code in coded:
                is_shared = team.size > 1 or len(tree.modules[name]) > 1
                saved = CheckpointStateDict(
                    plan, tree, name, matching, execute=reads.read, is_shared=is_shared
                )
                if refused:
                    outcomes.append((saved, LoadOutcome()))
                else:
                    loaders.append(code.loader(saved))
                    outcomes.append((saved, loaders[-1].run()))
        _add_outcomes(plan, outcomes)
        plan.missing[:] = [name for name in plan.missing if name not in matching.optional]
        overwritten = team.any(not all(loader.can_undo for loader in loaders))
        yield
    except Exception as error:
        for loader in reversed(loaders):
            loader.undo()
        if not all(loader.can_undo for loader in loaders):
            touched.update(name for name, _ in coded)
        if overwritten and isinstance(error, StateMismatchError):
            text = re.sub("nothing was loaded", _OVERWRITTEN, str(error), flags=re.IGNORECASE)
            raise StateMismatchError(text) from None
        raise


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
