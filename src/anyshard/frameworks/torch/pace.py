"""Continues a schedule that now takes another number of steps for each of the optimizer's.

Accelerate steps a prepared scheduler once for each process, so programs multiply its lengths by
their number. Others leave the lengths alone, and their schedule counts the batches of all ranks.
Only in the first kind must the saved counts be converted. The live scheduler tells which it is.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import torch.distributed as dist
from torch.optim.lr_scheduler import LambdaLR

from anyshard.state.frontend.optimizers import Retiming

State = dict[str, Any]

_COUNTS = ("last_epoch", "T_cur", "T_i")
# Settings that count no steps, even if they are given as integers.
_FACTORS = {"T_mult", "power", "eta_min", "factor", "start_factor", "end_factor", "step_ratio"}
_RATES = {"base_lrs", "_last_lr", "min_lrs", "max_lrs", "base_momentums", "max_momentums"}
_NOT_LENGTHS = {*_COUNTS, *_FACTORS, *_RATES, "_step_count", "_schedule_phases", "_schedulers"}

_ANOTHER_PACE = (
    "a scheduler now takes {new} steps for each of the optimizer's, where it took {old}: "
    "Accelerate takes one for each process. Its lengths do not show that they follow that number, "
    "so it goes on from its saved count at the new pace (to keep the pace, multiply all its "
    "lengths by num_processes)"
)
_JUMP = (
    "a scheduler now takes {new} steps for each of the optimizer's, where it took {old}, and its "
    "function gives the saved learning rate neither at the saved count nor at the converted one. "
    "It goes on from the nearer, so the rate jumps"
)
_UNKNOWN = (
    "now takes {new} steps for each of the optimizer's, where it took {old}, and the checkpoint "
    "does not show whether its lengths follow that number, so its rate could change at the wrong "
    "step (load it on as many ranks as before and save it with anyshard; or call "
    "anyshard.load without the scheduler, and step that to its place)"
)


class TorchPacing:
    """A scheduler's `Pacing`. `wrapper` is what the program steps, which may be the scheduler."""

    def __init__(self, wrapper: Any, scheduler: Any) -> None:
        self._scheduler = scheduler
        # Accelerate's subclasses leave the stepping to an engine.
        stepper = getattr(getattr(type(wrapper), "step", None), "__module__", None)
        is_prepared = stepper == "accelerate.scheduler"
        self._per_process = (
            is_prepared and wrapper.step_with_optimizer and not wrapper.split_batches
        )
        self.pace = 1 if is_prepared else None
        if self._per_process and dist.is_available() and dist.is_initialized():
            self.pace = dist.get_world_size()

    def arguments(self) -> list[int]:
        if self.pace is None:
            return []
        functions = (f for s in _within(self._scheduler) for f in getattr(s, "lr_lambdas", ()))
        bound = ((*f.args, *f.keywords.values()) for f in functions if type(f) is partial)
        # Groups share their function, and the next run may have other groups.
        distinct = dict.fromkeys(tuple(v for v in found if type(v) is int) for found in bound)
        return [number for numbers in distinct for number in numbers]

    def retime(
        self, saved: State, pace: int | None, arguments: Sequence[int], ranks: int
    ) -> Retiming:
        new = self.pace or 1
        old = pace or (ranks if self._per_process else new)
        if old == new:
            return Retiming()
        evidence = _Evidence(old, new)
        evidence.add(self._scheduler, saved)
        convert = partial(_converted, self._scheduler, Fraction(new, old))
        if evidence.jumps:
            is_nearer = evidence.converted_error < evidence.kept_error and not evidence.against
            return Retiming(convert if is_nearer else None, _JUMP.format(old=old, new=new))
        if not (evidence.follows or evidence.against):  # the rate is level, and tells nothing
            if pace is None and self._changes_later(saved):
                return Retiming(problem=_UNKNOWN.format(old=old, new=new))
            evidence.add_lengths(arguments, self.arguments())
        if evidence.follows and not evidence.against:
            return Retiming(convert)
        return Retiming(None, _ANOTHER_PACE.format(old=old, new=new))

    def _changes_later(self, saved: State) -> bool:
        """Whether a function has left its level rate by the end of the lengths bound to it."""
        if "lr_lambdas" not in saved:
            return False
        end = sum(self.arguments())
        return 0 < saved["last_epoch"] < end and _rate_error(self._scheduler, saved, end) > 1e-6


class _Evidence:
    """Whether the live schedule is the saved one, with its lengths multiplied by `new / old`.

    Attributes:
        follows: Something has changed in that way.
        against: Something should have and has not, or cannot be converted.
        jumps: A function gives the saved rate at neither count.
    """

    def __init__(self, old: int, new: int) -> None:
        self._old, self._new = old, new
        self.follows = self.against = self.jumps = False
        self.kept_error = self.converted_error = 0.0

    def add(self, scheduler: Any, saved: State) -> None:
        live = scheduler.state_dict()
        for key in saved.keys() & live.keys() - _NOT_LENGTHS:
            if key == "lr_lambdas":
                self._add_functions(scheduler, saved)
            elif key in ("milestones", "_milestones"):
                self.add_lengths(sorted(saved[key]), sorted(live[key]))
            elif key == "gamma":
                if not live.keys() & {"step_size", "milestones"}:
                    self._add_decay(saved[key], live[key])
            else:
                self._add_setting(key, saved[key], live[key])
        if "_milestones" in saved:  # rounding must not carry it into another inner scheduler
            count = saved["last_epoch"]
            phase = bisect_right(live["_milestones"], count * self._new // self._old)
            self.against |= phase != bisect_right(saved["_milestones"], count)
        for inner, state in _inner(scheduler, saved):
            self.add(inner, state)

    def _note(self, follows: bool) -> None:
        self.follows |= follows
        self.against |= not follows

    def _add_setting(self, key: str, saved: Any, live: Any) -> None:
        if type(saved) is int and type(live) is int:
            self.add_lengths([saved], [live])
        elif type(saved) in (int, float) and type(live) in (int, float):
            if saved != live or key == "total_size":
                self.add_lengths([saved], [live])
        elif not (saved is None or isinstance(saved, bool | str)):
            self.against = True  # it may hold lengths or counts

    def add_lengths(self, saved: Sequence[float], live: Sequence[float]) -> None:
        self.against |= len(saved) != len(live)
        for before, now in zip(saved, live, strict=False):
            if before or now:
                # Within a step of the optimizer, since programs round their lengths.
                self._note(before != now and abs(before / self._old - now / self._new) < 1)

    def _add_decay(self, saved: float, live: float) -> None:
        if (saved, live) != (1, 1):
            self._note(saved != live and math.isclose(saved**self._old, live**self._new))

    def _add_functions(self, scheduler: Any, saved: State) -> None:
        """Functions are not in the state, but the rate that they last gave is."""
        if type(scheduler).get_lr is not LambdaLR.get_lr or any(saved["lr_lambdas"]):
            self.against = True  # an object's attributes are restored, lengths among them
            return
        count = saved["last_epoch"]
        converted, rest = divmod(count * self._new, self._old)
        if count <= 0 or rest:
            return
        kept, moved = (_rate_error(scheduler, saved, at) for at in (count, converted))
        self.kept_error += kept
        self.converted_error += moved
        if min(kept, moved) > 1e-6:
            self.jumps = True
        elif not math.isclose(kept, moved, abs_tol=1e-12):
            self._note(moved < kept)


def _rate_error(scheduler: LambdaLR, saved: State, count: int) -> float:
    """How far the live functions at `count` are from the saved rates, relative to the base ones."""
    groups = zip(scheduler.lr_lambdas, saved["base_lrs"], saved["_last_lr"], strict=False)
    try:
        errors = [abs(f(count) - float(last) / float(base)) for f, base, last in groups if base]
    except (ArithmeticError, LookupError, ValueError, AssertionError):  # it ends before `count`
        return math.inf
    return float(max(errors, default=0))


def _within(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _within(inner)


def _inner(scheduler: Any, saved: State) -> Iterator[tuple[Any, State]]:
    return zip(getattr(scheduler, "_schedulers", ()), saved.get("_schedulers", ()), strict=False)


def _converted(scheduler: Any, ratio: Fraction, saved: State) -> State:
    """The saved state with the live scheduler's lengths, and its counts multiplied by `ratio`."""
    live, state = scheduler.state_dict(), dict(saved)
    for key in saved.keys() & live.keys() - _NOT_LENGTHS:
        if isinstance(live[key], int | float) or key in ("milestones", "_milestones"):
            state[key] = live[key]
    for key in _COUNTS:
        if saved.get(key, 0) > 0:  # a scheduler that waits for its turn is at -1
            state[key] = math.floor(saved[key] * ratio)
    if "_step_count" in saved:  # Accelerate also adds the batches that it accumulates
        state["_step_count"] += state["last_epoch"] - saved["last_epoch"]
    if "_schedule_phases" in saved:  # not the live ones, which end a step early at any pace
        state["_schedule_phases"] = [
            phase | {"end_step": float(phase["end_step"] * ratio)}
            for phase in saved["_schedule_phases"]
        ]
    if "_schedulers" in saved:
        state["_schedulers"] = [_converted(s, ratio, one) for s, one in _inner(scheduler, saved)]
    return state
