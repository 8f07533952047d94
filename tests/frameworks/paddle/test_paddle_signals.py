"""Paddle's loader keeps its workers through the signal that stops a job."""

import pytest

import anyshard
from support.paddle_ranks import run

pytestmark = pytest.mark.paddle


@pytest.mark.parametrize(("persistent", "signal_in"), [(False, 2), (False, 14), (True, 14)])
def test_a_signalled_job_resumes_at_the_next_sample(persistent, signal_in, tmp_path):
    stopped = run(2, "paddle_signals.train", tmp_path, persistent, signal_in)
    (step,) = anyshard.Checkpointer(tmp_path).steps()
    assert step in (signal_in, signal_in + 1)
    resumed = run(2, "paddle_signals.train", tmp_path, persistent)
    for rank in range(2):
        sampler = anyshard.Sampler(48, batch_size=2, rank=rank, num_replicas=2)
        order = [index for _ in range(2) for batch in sampler.batches() for index in batch]
        assert (stopped[rank], resumed[rank]) == (order[: 2 * step], order[2 * step :])


def test_workers_go_on_serving_and_can_still_be_terminated(tmp_path):
    assert run(1, "paddle_signals.serve_after_a_signal", tmp_path) == [([*range(25)], [0, 0])]
