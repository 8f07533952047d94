"""For each trainer, the learning rates and samples on other ranks are those of an unbroken run.

A run on two ranks saves as it goes. Three ranks resume it and save again, and one rank and then two
resume that. All cases of a trainer share those four launches.
"""

from dataclasses import replace
from typing import NamedTuple

import pytest

from support.ranks import run

from . import stream_jobs
from .launch import backend_for
from .stream_jobs import EPOCH, FIRST, LATE, SECOND, SIZE, STEPS, Case

pytestmark = pytest.mark.datasets

SERVED = {
    "transformers": {
        "map": Case("map"),
        "files": Case(),
        "shuffled-workers": Case(shuffled=True, workers=2),
        "one-file": Case(shards=1, shuffled=True, accumulation=2),
        "dispatched-workers": Case(dispatch=True, workers=2),
        "own": Case("own", dispatch=True),
    },
    "accelerate": {
        "map": Case("map"),
        "shuffled": Case(shuffled=True),
        "stateful": Case(stateful=True),
        "stateful-dispatched": Case(stateful=True, dispatch=True),
        "stateful-shuffled": Case(stateful=True, dispatch=True, shuffled=True),
        "stateful-one-file": Case(stateful=True, shards=1),
        "stateful-workers": Case(stateful=True, dispatch=True, workers=2),
        "save-state": Case(shuffled=True, save_state=True),
        "save-state-stateful": Case(stateful=True, save_state=True),
        "released": Case(as_released=True),
    },
    "lightning": {
        "map": Case("map"),
        "files": Case(by_node=True, shuffled=True, workers=2),
        "one-file": Case(by_node=True, shards=1, shuffled=True),
    },
}
REFUSED = {
    "transformers": {"twice": Case(by_node=True, dispatch=True)},
    "accelerate": {
        "twice": Case(by_node=True, shards=1),
        "released-stateful": Case(stateful=True, as_released=True),
    },
    "lightning": {"undivided": Case(), "stateful": Case(by_node=True, stateful=True)},
}
# Their checkpoints are the stock classes', and so have no position that could move.
STOCK = {
    "transformers": {"stock": Case(shuffled=True)},
    "accelerate": {
        "stock": Case(save_state=True),
        "stock-stateful": Case(save_state=True, stateful=True),
        "stock-registered": Case(save_state=True, registers=True),
        "stock-dispatched": Case(save_state=True, dispatch=True),
    },
    "lightning": {},
}
# These are saved and resumed in one process.
SELF_RESTORING = {
    "skip": Case(moves_itself="skip"),
    "state": Case(moves_itself="state"),
    "fewer-files": Case(moves_itself="files", shards=EPOCH),
    "random": Case(noise="torch"),
    "random-worker": Case(noise="torch", workers=1),
    "unseeded": Case(noise="system"),
    "insisting": Case(noise="system", insists=True),
    "own": Case("own"),
}
# These are resumed twice in one process. At the second save, one worker has served nothing.
TWICE = {
    "transformers": {},
    "accelerate": {
        "twice-own": Case("own", stateful=True),
        "twice-workers": Case(stateful=True, workers=2),
    },
    "lightning": {
        "twice-own": Case("own", stateful=True),
        "twice-own-workers": Case("own", stateful=True, workers=2),
        "twice-workers": Case(stateful=True, workers=2),
        "twice-one-order": Case(stateful=True, sets_epoch=False),
    },
}
RESIZED = Case(save_state=True, dispatch=True)
RAGGED = Case(is_uneven=True, dispatch=True, workers=2, total_batch=8)
AT_EPOCH_END = Case(shuffled=True, saves_at_epoch_end=True)
# Each has its launch's index, name, label and case, what it resumes, and the steps that it saves.
SINGLE_JOBS = {
    "transformers": [
        (0, "uneven", "unbroken", Case(is_uneven=True), (), (FIRST,)),
        (2, "uneven", "one", Case(is_uneven=True), ("unbroken", FIRST), ()),
        (2, "stock", "resized", Case(shuffled=True, total_batch=4), ("unbroken", FIRST), ()),
    ],
    "accelerate": [
        (0, "resized", "unbroken", RESIZED, (), (FIRST,)),
        (2, "resized", "one", replace(RESIZED, total_batch=6), ("unbroken", FIRST), (SECOND,)),
        (2, "resized", "again", replace(RESIZED, total_batch=6), ("one", SECOND), ()),
        (0, "ragged", "unbroken", RAGGED, (), (FIRST,)),
        (3, "ragged", "no-workers", replace(RAGGED, workers=0), ("unbroken", FIRST), (7,)),
        (3, "ragged", "back", RAGGED, ("no-workers", 7), ()),
    ],
    "lightning": [
        (2, "epoch-end", "unbroken", AT_EPOCH_END, (), (EPOCH,)),
        (2, "epoch-end", "between", AT_EPOCH_END, ("unbroken", EPOCH), ()),
        (2, "torchdata", "unbroken", Case(stateful=True), (), (EPOCH, LATE)),
        (2, "torchdata", "between", Case(stateful=True), ("unbroken", EPOCH), ()),
        (2, "torchdata", "late", Case(stateful=True), ("unbroken", LATE), ()),
    ],
}


class Run(NamedTuple):
    rates: dict[int, float]
    samples: dict[int, list[int]]
    error: str | None
    is_untouched: bool
    warnings: str


def launch(trainer, world, jobs):
    job = getattr(stream_jobs, f"{trainer}_job")
    ranks = run(world, stream_jobs.run_jobs, job, jobs, backend=backend_for(world))
    runs = {}
    for name, (steps, *rest) in ranks[0].items():
        samples = {s: sorted(n for rank in ranks for n in rank[name][0][s][1]) for s in steps}
        runs[name] = Run({step: rate for step, (rate, _) in steps.items()}, samples, *rest)
    return runs


def all_runs(trainer, root):
    """By the case's name and what the run was. `runs["trainer"]` is the trainer's name."""
    served, refused, stock = SERVED[trainer], REFUSED[trainer], STOCK[trainer]
    alone = SELF_RESTORING if trainer == "lightning" else {}

    def jobs(label, cases, source=None, step=None, saves=(), **options):
        return {
            (name, label): (
                case,
                root / name / label,
                source and root / name / source / f"checkpoint-{step}",
                saves,
                options,
            )
            for name, case in cases.items()
        }

    held = {"registered": Case(save_state=True, registers=True)} if trainer == "accelerate" else {}
    in_process = {name: case for name, case in served.items() if not case.workers}
    shuffled = next(name for name, case in in_process.items() if case.shuffled)
    with_worker = {shuffled: replace(served[shuffled], workers=1)}
    launches = [
        (
            2,
            jobs("unbroken", served | refused | held, saves=(FIRST, EPOCH, LATE))
            | jobs("unbroken", stock, saves=(FIRST, LATE), stock=True),
        ),
        (3, jobs("three", served, "unbroken", FIRST, saves=(SECOND,))),
        (
            1,
            jobs("one", served, "three", SECOND)
            | jobs("late", in_process, "unbroken", LATE)
            | jobs("worker", with_worker, "unbroken", FIRST)
            | jobs("between", in_process, "unbroken", EPOCH)
            | jobs("refused", refused | held, "unbroken", FIRST)
            | jobs("over", refused, "unbroken", FIRST, over=True)
            | jobs("from-stock", stock, "unbroken", FIRST)
            | jobs("from-late-stock", stock, "unbroken", LATE)
            | jobs("unbroken", alone, saves=(FIRST,))
            | jobs("alone", alone, "unbroken", FIRST)
            | jobs("unbroken", TWICE[trainer], saves=(FIRST,))
            | jobs("once", TWICE[trainer], "unbroken", FIRST, saves=(FIRST + 1,))
            | jobs("twice", TWICE[trainer], "once", FIRST + 1),
        ),
        (
            2,
            jobs("same", served | refused, "unbroken", FIRST)
            | jobs("same-late", in_process, "unbroken", LATE)
            | jobs("back", in_process, "three", SECOND),
        ),
    ]
    for index, name, label, case, source, saves in SINGLE_JOBS[trainer]:
        launches[index][1].update(jobs(label, {name: case}, *source, saves=saves))
    found = {"trainer": trainer}
    for world, some in launches:
        found |= launch(trainer, world, some)
    return found


def resumed(runs, label, cases=SERVED):
    """Each run of that label, with its case's name and the unbroken run."""
    names = [name for name in cases[runs["trainer"]] if (name, label) in runs]
    assert names
    return [(name, runs[name, label], runs[name, "unbroken"]) for name in names]


def between(steps, first, last):
    return {step: steps.get(step) for step in range(first, last)}


def check_an_unbroken_run_sees_each_sample_once_an_epoch(runs):
    for name, whole, _ in resumed(runs, "unbroken"):
        for first in (0, EPOCH):
            epoch = between(whole.samples, first, first + EPOCH).values()
            assert sorted(n for batch in epoch for n in batch) == list(range(SIZE)), name


STARTS = {"three": FIRST, "one": SECOND, "back": SECOND, "late": LATE, "between": EPOCH}
STARTS["worker"] = FIRST


def check_other_ranks_get_the_same_samples(runs, label):
    """Step for step until the epoch ends. The next is in the new job's own order."""
    start = STARTS[label]
    for name, again, whole in resumed(runs, label):
        assert again.error is None, name
        assert list(again.samples) == list(range(start, STEPS)), name
        end = -(-start // EPOCH) * EPOCH
        assert between(again.samples, start, end) == between(whole.samples, start, end), name
        later = sorted(n for batch in between(again.samples, end, STEPS).values() for n in batch)
        assert later == (list(range(SIZE)) if end == EPOCH else []), name
        assert "batch size changed" not in again.warnings, name


def check_other_ranks_get_the_same_rates(runs, label):
    for name, again, whole in resumed(runs, label):
        assert len(set(whole.rates.values())) == STEPS
        assert again.rates == pytest.approx(between(whole.rates, STARTS[label], STEPS)), name


def check_the_same_ranks_go_on_step_for_step(runs):
    starts = [("same", FIRST, SERVED), ("same", FIRST, REFUSED), ("same-late", LATE, SERVED)]
    for label, start, cases in starts:
        for name, again, whole in resumed(runs, label, cases):
            assert again.samples == between(whole.samples, start, len(whole.samples)), name
            assert not again.warnings, name


def check_ranks_that_return_read_only_their_own_shares_again(runs):
    name = {"accelerate": "shuffled", "lightning": "one-file"}.get(runs["trainer"], "files")
    assert "reads all of it" in runs[name, "three"].warnings
    assert "reads all of it" not in runs[name, "back"].warnings


def check_what_cannot_move_is_refused_before_the_load_and_can_start_over(runs):
    way_out = {"transformers": "ignore_data_skip=True", "accelerate": "leaving it out"}
    for name, refused, _ in resumed(runs, "refused", REFUSED):
        assert way_out.get(runs["trainer"], '["resume_streams"] = False') in refused.error, name
        assert refused.is_untouched, name
    for name, over, whole in resumed(runs, "over", REFUSED):
        assert over.samples[FIRST] == list(range(12)), name
        assert over.rates[FIRST] == pytest.approx(whole.rates[FIRST]), name


def check_a_second_resume_goes_on_step_for_step(runs):
    for name, again, whole in resumed(runs, "twice", TWICE):
        assert again.samples == between(whole.samples, FIRST + 1, len(whole.samples)), name


def samples_of(run, first, last):
    return [n for step in range(first, last) for n in run.samples[step]]


def checked_runs(trainer, root):
    runs = all_runs(trainer, root)
    check_an_unbroken_run_sees_each_sample_once_an_epoch(runs)
    for label in STARTS:
        check_other_ranks_get_the_same_samples(runs, label)
        check_other_ranks_get_the_same_rates(runs, label)
    check_the_same_ranks_go_on_step_for_step(runs)
    check_ranks_that_return_read_only_their_own_shares_again(runs)
    check_what_cannot_move_is_refused_before_the_load_and_can_start_over(runs)
    return runs


def test_transformers(tmp_path):
    runs = checked_runs("transformers", tmp_path)
    # The stock Trainer's step places a stream, but only in its first epoch.
    again, whole = runs["stock", "from-stock"], runs["stock", "unbroken"]
    assert between(again.samples, FIRST, EPOCH) == between(whole.samples, FIRST, EPOCH)
    assert "saved by 2 ranks with no position" in runs["stock", "from-late-stock"].error
    assert "Unless its run had" not in again.warnings
    assert "Unless its run had 4 samples in a step" in runs["stock", "resized"].warnings
    # Rank 0's share ended at the save, and the other's goes on.
    assert samples_of(runs["uneven", "one"], FIRST, EPOCH) == list(range(36, SIZE))


def test_accelerate(tmp_path):
    runs = checked_runs("accelerate", tmp_path)
    check_a_second_resume_goes_on_step_for_step(runs)
    # The program skips its count of steps, of which the first were twice as large.
    assert samples_of(runs["resized", "one"], FIRST, 13) == list(range(36, SIZE))
    assert samples_of(runs["resized", "again"], SECOND, 13) == list(range(48, SIZE))
    # Only the rank that dispatches has seen a worker's short batch.
    before = samples_of(runs["ragged", "unbroken"], 0, FIRST)
    before += samples_of(runs["ragged", "no-workers"], FIRST, 7)
    assert sorted(before + samples_of(runs["ragged", "back"], 7, 12)) == list(range(SIZE))
    assert "the position of one rank's stream" in runs["registered", "refused"].error
    assert "the position of one rank's stream" in runs["stock-registered", "from-stock"].error
    # A stock folder resumes only where a count of batches suffices.
    assert "by not calling skip_first_batches" in runs["stock", "from-stock"].error
    assert "deleting dl_state_dict.bin" in runs["stock-stateful", "from-stock"].error
    again, whole = runs["stock-dispatched", "from-stock"], runs["stock-dispatched", "unbroken"]
    assert between(again.samples, FIRST, EPOCH) == between(whole.samples, FIRST, EPOCH)


@pytest.mark.lightning
def test_lightning(tmp_path):
    runs = checked_runs("lightning", tmp_path)
    check_a_second_resume_goes_on_step_for_step(runs)
    for name, label in (("epoch-end", "between"), ("torchdata", "late")):
        whole = runs[name, "unbroken"]
        assert runs[name, label].samples == between(whole.samples, STARTS[label], STEPS), name
    assert sorted(samples_of(runs["torchdata", "between"], EPOCH, STEPS)) == list(range(SIZE))
    # A stream that the program may have moved is left alone. Random transforms move none.
    for name in ("skip", "state", "fewer-files", "random", "random-worker", "insisting"):
        again, whole = runs[name, "alone"], runs[name, "unbroken"]
        assert between(again.samples, FIRST, EPOCH) == between(whole.samples, FIRST, EPOCH), name
        assert ("begins with another batch" in again.warnings) == (name == "fewer-files"), name
    assert '["resume_streams"] = True' in runs["unseeded", "alone"].warnings
    for name in ("own", "unseeded"):
        assert runs[name, "alone"].samples[FIRST] == list(range(12))
    assert "starts its epoch over" in runs["own", "alone"].warnings
