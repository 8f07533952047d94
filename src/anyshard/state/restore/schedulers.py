"""Matches saved scheduler records to live schedulers."""

from functools import partial

from msgspec.structs import replace

from anyshard.errors import printable, some
from anyshard.format import values
from anyshard.format.names import SCHEDULE
from anyshard.format.records import ScheduleRecord
from anyshard.state import registry
from anyshard.state.restore.objects import plan_object
from anyshard.state.restore.plan import RestorePlan
from anyshard.state.schedules import regroup, unknown_settings
from anyshard.state.tree import StateTree


def plan_scheduler(plan: RestorePlan, tree: StateTree, name: str) -> None:
    records = [
        replace(record, groups=list(map(plan.saved.renamed, record.groups)))
        for record in plan.saved.records(ScheduleRecord, f"{name}/{SCHEDULE}")
    ]
    for view in tree.schedulers[name]:
        if not records and name in plan.saved:  # saved as an ordinary object
            plan_object(plan, name, view.scheduler)
            continue
        state = regroup(tree, view, records, name)
        if state is None:
            plan.missing.append(name)
            continue
        if (keys := unknown_settings(state, view.scheduler.state_dict())) is not None:
            plan.problems.append(
                f"{printable(name)} is another kind of scheduler in the checkpoint, with "
                f"{some(keys)} (leave it out of the state to start it afresh)"
            )
        encoded = values.encode(state, name, registry.pack)
        state = values.decode(encoded, name, unpack=registry.unpack)
        plan.load_objects.append(partial(view.scheduler.load_state_dict, state))
