"""Adam's progress and a schedule's, which the two frameworks record differently.

PyTorch counts steps. Paddle keeps each beta to the power of the next step's number.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from anyshard.engine.read.index import EntryIndex
from anyshard.engine.read.source import Source
from anyshard.errors import StateMismatchError, printable
from anyshard.format.adam import POWERS, STEP
from anyshard.format.names import GROUP, SCHEDULE
from anyshard.format.records import ScheduleRecord, record_name
from anyshard.format.schema import damaged
from anyshard.interop.translate.recast import Recast, read_groups, read_small
from anyshard.ranks.team import Team

Betas = Sequence[float]

_USUAL_BETAS = (0.9, 0.999)
_FAINT = 1e-30  # well within float32's normal range, and far below any effect on an update
# Weight decay stays as it is: Paddle exempts parameters by a function, which no file records.
_SHARED_SETTINGS = ("lr", "betas", "eps")
# A schedule with these has a past that its step number does not tell.
_HISTORY = ("_schedulers", "T_cur", "best")


def steps_taken(powers: Sequence[float], betas: Betas, fallback: int) -> int | None:
    """None if the powers are not those of these betas after one number of steps."""
    rates = [math.log(np.float32(beta)) if 0 < beta < 1 else -math.inf for beta in betas]
    known = [(r, math.log(p)) for r, p in zip(rates, powers, strict=True) if _FAINT < p < 1]
    if not known:  # any larger number gives the same update
        return max(fallback, math.ceil(math.log(_FAINT) / max(rates)))
    slowest, logarithm = max(known)
    count = round(logarithm / slowest)
    fits = all(math.isclose(count * rate, log, rel_tol=2e-3) for rate, log in known)
    return count - 1 if fits and count else None


def translate_optimizers(
    team: Team, saved: Source, wanted: Callable[[str], bool], *, to_paddle: bool, betas: Betas = ()
) -> Recast:
    """Collective: the source with the other framework's counters, in the `wanted` groups.

    `betas` are for a checkpoint that does not record its own.
    """
    source, owners, slots = Recast(saved), EntryIndex(saved.entries).records(GROUP), {}
    for name, record in read_groups(team, saved, list(filter(wanted, owners))).items():
        if record.algorithm not in ("Adam", None, ""):
            raise StateMismatchError(
                f"{printable(owners[name])} is {printable(record.algorithm)}, and only the state "
                "of Adam and AdamW crosses frameworks. Leave it out to start it afresh"
            )
        settings = {k: v for k, v in record.settings.items() if k in _SHARED_SETTINGS}
        source.add_value(name, replace(record, settings=settings).to_value())
        for parameter in record.params:
            slots[f"{owners[name]}/{parameter}"] = settings.get("betas") or betas or _USUAL_BETAS
    fields = (STEP,) if to_paddle else POWERS
    slots = {s: b for s, b in slots.items() if all(f"{s}/{f}" in source.entries for f in fields)}
    counters = read_small(team, saved, [f"{slot}/{field}" for slot in slots for field in fields])
    for slot, own in slots.items():
        numbers = [float(np.ravel(counters[f"{slot}/{field}"])[0]) for field in fields]
        for field in fields:
            del source.entries[f"{slot}/{field}"]
        if to_paddle:
            for field, beta in zip(POWERS, own, strict=True):
                power = float(np.float32(beta)) ** (numbers[0] + 1)
                source.add_array(f"{slot}/{field}", np.array([power], np.float32))
        elif (count := steps_taken(numbers, own, source.step)) is not None:
            source.add_array(f"{slot}/{STEP}", np.array(count, np.float32))
        else:
            raise StateMismatchError(
                f"the powers of beta in {printable(slot)}, {numbers}, are not those of the betas "
                f"{tuple(own)}, so its step is unknown. Build the optimizer with the betas that it "
                "was trained with, or leave it out"
            )
    return source


def translate_schedule(
    team: Team, source: Recast, prefix: str, live: Mapping[str, Any], parameters: list[str]
) -> None:
    """Collective: move a schedule, whose state is `live`, to the saved step and rate."""
    names = list(EntryIndex(source.entries).records(SCHEDULE, prefix))
    saved = [_progress(r, n, source.path) for n, r in read_small(team, source, names).items()]
    if not saved:
        return
    step, (rate, *others) = saved[0][0], [rate for _, rates in saved for rate in rates]
    if any(key in live for key in _HISTORY):
        raise StateMismatchError(
            f"only a step number crosses frameworks, and {printable(prefix)} needs more. Leave it "
            f"out of the state, and step it {step} times before loading"
        )
    if "last_lr" in live:
        if any(other != rate for other in others):
            raise StateMismatchError(
                f"{printable(prefix)} gave PyTorch's groups different rates, and Paddle's "
                "schedulers give one. Give Paddle's groups their `learning_rate` factors, leave "
                f"the scheduler out of the state, and step it {step} times"
            )
        state = {**live, "last_epoch": step, "last_lr": rate}
    else:
        state = {"last_epoch": step, "_step_count": step + 1, "_last_lr": [rate]}
        if "lr_lambdas" in live:
            state["lr_lambdas"] = [None]
    for name in names:
        del source.entries[name]
    record = ScheduleRecord(groups=[parameters], state=state)
    source.add_value(record_name(prefix, SCHEDULE, label="crossed"), record.to_value())


def _progress(record: Any, name: str, where: str) -> tuple[int, list[float]]:
    """A saved schedule's step, and the rates that it gives."""
    try:
        state = record["state"]
        first, *others = [state["last_lr"]] if "last_lr" in state else state["_last_lr"]
        return int(state["last_epoch"]), [float(rate) for rate in (first, *others)]
    except (LookupError, TypeError, ValueError):
        raise damaged(where, f"{name} has no step and rate") from None
