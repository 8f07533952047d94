"""Matches saved scheduler records to live schedulers."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from anyshard.errors import printable, some
from anyshard.format import values
from anyshard.format.names import SCHEDULE
from anyshard.format.records import ScheduleRecord
from anyshard.state import registry
from anyshard.state.frontend.objects import Stateful
from anyshard.state.frontend.optimizers import SchedulerView
from anyshard.state.restore.objects import plan_object
from anyshard.state.restore.plan import RestorePlan
from anyshard.state.schedules import (
    numbered,
    plain_state,
    regroup,
    unknown_settings,
    with_live_objects,
)
from anyshard.state.tree import StateTree


def plan_scheduler(plan: RestorePlan, tree: StateTree, name: str) -> None:
    records = [
        replace(record, groups=list(map(plan.saved.renamed, record.groups)))
        for record in plan.saved.records(ScheduleRecord, f"{name}/{SCHEDULE}")
    ]
    if not records and name in plan.saved:
        _plan_by_position(plan, tree.schedulers[name], name)
        return
    live = list(numbered(tree, name))
    count = 1 + max(number for _, _, number in live)
    if any(record.number >= count for record in records):
        plan.problems.append(
            f"{printable(name)} has more schedulers for one optimizer in the checkpoint than here "
            "(build the same ones, or leave them out of the state)"
        )
    for view, groups, number in live:
        candidates = [one for one in records if one.number == number]
        state = regroup(view, groups, candidates, name)
        if state is None:
            plan.missing.append(name)
            continue
        _check_kind(plan, name, view, state)
        encoded = values.encode(state, name, registry.pack)
        state = plan.decode(encoded, name, live=view.scheduler.state_dict())
        names = {parameter for group in groups for parameter in group}
        record = next((one for one in candidates if names.intersection(one.params)), candidates[0])
        view = _retimed(plan, name, view, state, record)
        plan.load_objects.append(partial(_load, view, state))


def _plan_by_position(plan: RestorePlan, views: list[SchedulerView], name: str) -> None:
    """For a state that was saved as an ordinary object, or a list of them, with no names."""
    saved = values.decode(plan.saved.encoded(name, plan.saved.whose_copy(name)), name)
    is_list = isinstance(saved, list | tuple)
    if is_list and len(saved) != len(views):
        plan.problems.append(
            f"{printable(name)} has {len(views)} schedulers here and {len(saved)} in the checkpoint"
        )
        return
    for i, view in enumerate(views):
        if isinstance(state := saved[i] if is_list else saved, dict):
            _check_kind(plan, name, view, state)
            view = _retimed(plan, name, view, state, ScheduleRecord(groups=[], state=state))
        if is_list:
            whole = plan.rebuild(name)
            plan.load_objects.append(lambda view=view, i=i, get=whole: _load(view, get()[i]))  # type: ignore[misc]
        else:
            plan_object(plan, name, view.scheduler)


def _check_kind(plan: RestorePlan, name: str, view: SchedulerView, state: dict[str, Any]) -> None:
    if (keys := unknown_settings(state, plain_state(view.scheduler.state_dict()))) is not None:
        plan.problems.append(
            f"{printable(name)} is another kind of scheduler in the checkpoint, with "
            f"{some(keys)} (leave it out of the state to start it afresh)"
        )


def _retimed(
    plan: RestorePlan, name: str, view: SchedulerView, state: dict[str, Any], record: ScheduleRecord
) -> SchedulerView:
    """The view, made to convert the state that it loads if the scheduler's pace has changed."""
    if view.pacing is None or plan.problems:
        return view
    ranks = plan.saved.source.world_size
    convert, warning, problem = view.pacing.retime(state, record.pace, record.arguments, ranks)
    if problem is not None:
        plan.problems.append(f"{printable(name)} {problem}")
    if warning is not None:
        plan.warn(warning, name)
    if convert is None:
        return view
    live = view.scheduler
    converting = Stateful(live.state_dict, lambda saved: live.load_state_dict(convert(saved)))
    return view._replace(scheduler=converting)


def _load(view: SchedulerView, state: dict[str, Any]) -> None:
    view.scheduler.load_state_dict(with_live_objects(state, view.scheduler.state_dict()))
