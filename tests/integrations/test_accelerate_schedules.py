"""Accelerate steps a scheduler once for each process. On other ranks, the schedule continues."""

import logging
from functools import partial
from logging.handlers import BufferingHandler

import pytest
import torch
from torch.optim import lr_scheduler as lr

import anyshard
from support.ranks import run

from .launch import as_if_launched, backend_for

pytestmark = pytest.mark.slow

STOP, STEPS = 4, 10
NEW_PACE, JUMP = "at the new pace", "the rate jumps"


def _level_then_down(step, *, level, total):
    return min(1, (total - step) / (total - level))


def _warm_then_down(step, *, warm, total):
    return min(step / warm, (total - step) / (total - warm))


def _warm_then_level(step, *, warm):
    return min(step / warm, 1)


class OwnLengths(lr.LRScheduler):
    def __init__(self, optimizer, total):
        self.total = total
        super().__init__(optimizer)

    def get_lr(self):
        return [base * (1 - self.last_epoch / self.total) for base in self.base_lrs]


class OwnCounter(OwnLengths):
    calls = 0

    def get_lr(self):
        self.calls += 1
        return [base * (1 - (self.calls - 1) / self.total) for base in self.base_lrs]


class Function:
    def __init__(self, total):
        self.total = total

    def __call__(self, step):
        return 1 - step / self.total


def _sequence(optimizer, warm, total):
    first = lr.LambdaLR(optimizer, lambda step: (step + warm) / (2 * warm))
    return lr.SequentialLR(optimizer, [first, lr.CosineAnnealingLR(optimizer, total)], [warm])


# Each takes the optimizer and the pace.
SIZED = {
    "lambda": lambda o, n: lr.LambdaLR(o, lambda step: 1 - step / (10 * n)),
    "level": lambda o, n: lr.LambdaLR(o, partial(_level_then_down, level=9 * n, total=12 * n)),
    "cosine": lambda o, n: lr.CosineAnnealingLR(o, 10 * n, eta_min=0.01),
    "restarts": lambda o, n: lr.CosineAnnealingWarmRestarts(o, 3 * n, T_mult=2),
    "step": lambda o, n: lr.StepLR(o, 3 * n, 0.5),
    "milestones": lambda o, n: lr.MultiStepLR(o, [2 * n, 6 * n], 0.5),
    "exponential": lambda o, n: lr.ExponentialLR(o, 0.8 ** (1 / n)),
    "polynomial": lambda o, n: lr.PolynomialLR(o, 10 * n, power=2),
    "cyclic": lambda o, n: lr.CyclicLR(o, 0.1, 1.0, step_size_up=3 * n),
    "one cycle": lambda o, n: lr.OneCycleLR(o, 1.0, total_steps=12 * n),
    "warming": lambda o, n: _sequence(o, 6 * n, 8 * n),
    "warmed": lambda o, n: _sequence(o, 2 * n, 8 * n),
    "chain": lambda o, n: lr.ChainedScheduler(
        [lr.LinearLR(o, 0.1, total_iters=6 * n), lr.StepLR(o, 3 * n, 0.5)]
    ),
    "own class": lambda o, n: OwnLengths(o, 10 * n),
}
UNSIZED = {
    "fixed lambda": lambda o, n: lr.LambdaLR(o, lambda step: 1 - step / 40),
    "fixed level": lambda o, n: lr.LambdaLR(o, partial(_level_then_down, level=13, total=40)),
    "fixed cosine": lambda o, n: lr.CosineAnnealingLR(o, 40),
    "fixed exponential": lambda o, n: lr.ExponentialLR(o, 0.9),
    "fixed cycle": lambda o, n: lr.OneCycleLR(o, 1.0, total_steps=60),
    "half sized": lambda o, n: lr.SequentialLR(
        o, [lr.LinearLR(o, total_iters=2 * n), lr.CosineAnnealingLR(o, 40)], [2 * n]
    ),
    "own counter": lambda o, n: OwnCounter(o, 30 * n),
    "function object": lambda o, n: lr.LambdaLR(o, Function(30 * n)),
}
MIXED = {"mixed": lambda o, n: lr.LambdaLR(o, partial(_warm_then_down, warm=n, total=40))}
CONSTANT = {"constant": lambda o, n: lr.LambdaLR(o, partial(_warm_then_level, warm=n))}
ALL = SIZED | UNSIZED | MIXED | CONSTANT


def _schedules(folder, saves, names, stock_folder=False, accumulate=1, **options):
    """Each schedule's rates, with a save after `STOP` steps or a load before the next."""
    import accelerate

    accelerate.state.GradientState._reset_state()
    split = accelerate.DataLoaderConfiguration(split_batches=options.pop("split", False))
    accelerator = accelerate.Accelerator(
        cpu=True, gradient_accumulation_steps=accumulate, dataloader_config=split, **options
    )
    is_plain = split.split_batches or not accelerator.step_scheduler_with_optimizer
    state, heard = {}, BufferingHandler(100)
    suffixes = {name: f"_{i}" if i else "" for i, name in enumerate(names)}
    model = state["model"] = torch.nn.ParameterList([torch.zeros(1) for _ in names])
    accelerator._models = [model]
    for parameter, (name, suffix) in zip(model, suffixes.items(), strict=True):
        optimizer = torch.optim.SGD([parameter], 1.0, momentum=0.9)
        scheduler = ALL[name](optimizer, 1 if is_plain else accelerator.num_processes)
        prepared = accelerator.prepare(optimizer, scheduler)
        state[f"optimizer{suffix}"], state[f"scheduler{suffix}"] = prepared
    if not saves:
        logging.getLogger("anyshard").addHandler(heard)
        try:
            anyshard.load(folder, state)
        except anyshard.StateMismatchError as error:
            return {"error": str(error)}
    rates = {name: [] for name in names}
    for step in range(0 if saves else STOP, STEPS):
        if saves and step == STOP:
            accelerator.save_state(folder) if stock_folder else anyshard.save(folder, state)
        for name, suffix in suffixes.items():
            rates[name].append(state[f"optimizer{suffix}"].param_groups[0]["lr"])
        for _ in range(accumulate):
            with accelerator.accumulate():
                for suffix in suffixes.values():
                    state[f"optimizer{suffix}"].step()
                    state[f"scheduler{suffix}"].step()
    return {"rates": rates, "warnings": [record.getMessage() for record in heard.buffer]}


def _jobs(root, saves):
    as_if_launched()
    return {key: _schedules(root / key, saves, **pair[not saves]) for key, pair in CASES.items()}


# Accelerate cannot accumulate with a scheduler of schedulers, and ends a cycle early.
ACCUMULATED = {"names": ["lambda", "cosine", "step"], "accumulate": 2}
NUMBERED = {"names": ["lambda", "cosine", "milestones", "warmed"], "stock_folder": True}
CASES = {  # the options of the job that saves, and of the one that loads
    "sized": ({"names": SIZED},) * 2,
    **{name: ({"names": [name]},) * 2 for name in UNSIZED | MIXED},
    "accumulated": (ACCUMULATED,) * 2,
    "split": ({"names": SIZED | UNSIZED, "split": True},) * 2,
    "by hand": ({"names": SIZED | UNSIZED, "step_scheduler_with_optimizer": False},) * 2,
    "now split": ({"names": SIZED}, {"names": SIZED, "split": True}),
    "was split": ({"names": SIZED, "split": True}, {"names": SIZED}),
    "stock folder": (NUMBERED,) * 2,
    **{f"stock {n}": ({"names": [n], "stock_folder": True},) * 2 for n in ("level", "constant")},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("schedules")
    return root, run(2, _jobs, root, True)[0]


@pytest.fixture(scope="module", params=[1, 3])
def outcome(request, saved):
    (root, unbroken), world = saved, request.param
    return unbroken, run(world, _jobs, root, False, backend=backend_for(world))[0], (2, world)


@pytest.mark.parametrize(
    "case", ["sized", "accumulated", "split", "by hand", "now split", "was split"]
)
def test_each_step_gets_the_rate_of_the_unbroken_run(outcome, case):
    unbroken, resumed, _ = outcome
    for name, rates in unbroken[case]["rates"].items():
        assert resumed[case]["rates"][name] == pytest.approx(rates[STOP:], rel=1e-9), name
    assert resumed[case]["warnings"] == []


@pytest.mark.parametrize("name", UNSIZED)
def test_other_schedules_go_on_from_their_count_with_a_warning(outcome, name):
    _, resumed, (before, after) = outcome
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0, momentum=0.9)
    scheduler, curve = ALL[name](optimizer, before), []
    optimizer.step()
    for _ in range(STOP * before + (STEPS - STOP) * after):
        curve.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    assert resumed[name]["rates"][name] == curve[STOP * before :: after]
    [warning] = resumed[name]["warnings"]
    assert NEW_PACE in warning
    assert warning.endswith(": scheduler")


def test_a_function_that_changed_in_another_way_is_named(outcome):
    [warning] = outcome[1]["mixed"]["warnings"]
    assert warning.endswith(f"{JUMP}: scheduler")


def test_without_a_record_the_saved_ranks_give_the_pace(outcome):
    unbroken, resumed = (result["stock folder"] for result in outcome[:2])
    for name in NUMBERED["names"]:
        assert resumed["rates"][name] == pytest.approx(unbroken["rates"][name][STOP:], rel=1e-9)
    assert resumed["warnings"] == []


def test_without_a_record_a_level_rate_is_refused_if_it_is_to_change(outcome):
    assert "could change at the wrong step" in outcome[1]["stock level"]["error"]
    assert outcome[1]["stock constant"]["rates"]["constant"] == [1] * (STEPS - STOP)
