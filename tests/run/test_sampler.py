"""Each sample once per epoch, whatever happens to the job in between."""

import random
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, DistributedSampler

import anyshard
from anyshard import Sampler
from support.ranks import run


def team(size, batch_size, replicas, state=None, **options):
    samplers = [
        Sampler(size, batch_size, rank=r, num_replicas=replicas, **options) for r in range(replicas)
    ]
    for sampler in samplers if state else ():
        sampler.load_state_dict(state)
    return samplers


def steps(samplers, limit=None):
    """Fails unless all ranks get as many batches."""
    return list(zip(*(list(islice(s.batches(), limit)) for s in samplers), strict=True))


def samples(steps):
    return [index for step in steps for batch in step for index in batch]


def test_any_sequence_of_world_sizes_serves_each_sample_once():
    draw = random.Random(0)
    for _ in range(100):
        size, served, state = draw.randint(1, 90), [], None
        while state is None or state["epoch"] == 0:
            batch_size, replicas = draw.randint(1, 4), draw.randint(1, 5)
            samplers, left = team(size, batch_size, replicas, state), size - len(served)
            taken = steps(samplers, draw.randint(1, 6))
            assert all(1 <= len(batch) <= batch_size for step in taken for batch in step)
            state = samplers[0].state_dict()
            assert all(sampler.state_dict() == state for sampler in samplers)
            served += samples(taken)
            if len(served) > size:  # only if no way of batching could have avoided it
                assert -(-left // (batch_size * replicas)) * replicas > left
                assert len(served) - size < replicas
                break
        assert set(served) == set(range(size))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("size", [12, 13, 17, 23])
def test_resuming_anywhere_gives_the_unbroken_batches(size, drop_last):
    unbroken = team(size, 2, 3, drop_last=drop_last)
    expected = steps(unbroken) + steps(unbroken)
    assert len(expected) == 2 * len(unbroken[0])
    assert len(set(samples(expected[: len(unbroken[0])]))) == (size // 6 * 6 if drop_last else size)
    assert expected[: len(expected) // 2] != expected[len(expected) // 2 :]
    for stop in range(len(unbroken[0]) + 1):
        first = team(size, 2, 3, drop_last=drop_last)
        taken = steps(first, stop)
        second = team(size, 2, 3, first[0].state_dict(), seed=5, drop_last=drop_last)
        assert taken + steps(second) + steps(second) == expected


def test_the_same_global_batch_has_the_same_samples_on_any_number_of_ranks():
    one, three = ([sorted(samples([s])) for s in steps(team(30, 6 // n, n))] for n in (1, 3))
    assert one == three
    assert samples(steps(team(7, 2, 1, shuffle=False))) == list(range(7))


def test_the_order_never_changes_between_versions():
    assert next(Sampler(100, 5, seed=1).batches()) == [34, 44, 66, 73, 74]


def test_repeating_a_sample_is_a_last_resort_that_is_logged(caplog):
    assert samples(steps(team(3, 1, 2, shuffle=False))) == [0, 1, 2, 0]
    assert "served twice" in caplog.text


def _job(root, tp, stop):
    mesh = init_device_mesh("cpu", (dist.get_world_size() // tp, tp), mesh_dim_names=("dp", "tp"))
    sampler = Sampler(range(41), 3, group=mesh["dp"] if tp > 1 else None)
    workers = {"num_workers": 1, "prefetch_factor": 4, "multiprocessing_context": "fork"}
    loader = DataLoader(range(41), batch_sampler=sampler, persistent_workers=True, **workers)
    served = [[], []]
    with anyshard.Checkpointer(root) as checkpoints:
        step = checkpoints.restore({"data": sampler}).step
        for epoch in range(sampler.epoch, 2):
            for batch in sampler.batches(loader):
                served[epoch] += batch.tolist()
                dist.barrier()  # as training would; it hangs unless all have as many batches
                if (step := step + 1) == stop:
                    checkpoints.save(step, {"data": sampler})
                    return served
    return served


def test_a_resume_in_the_second_epoch_on_other_ranks_with_workers_reading_ahead(tmp_path):
    before, after = run(4, _job, tmp_path, 2, 9), run(3, _job, tmp_path, 1, None)
    assert (before[0], before[2]) == (before[1], before[3])
    assert len(before[0][1]) == 6
    for epoch in (0, 1):
        served = [index for rank in before[::2] + after for index in rank[epoch]]
        assert sorted(served) == list(range(41))


def test_resuming_leaves_the_random_stream_as_it_was(tmp_path):
    def job(seed):
        torch.manual_seed(seed)
        sampler = Sampler(8, 2)
        state = {"data": sampler, "rng": anyshard.RNG()}
        with anyshard.Checkpointer(tmp_path) as checkpoints:
            step, drawn = checkpoints.restore(state).step, []
            for _ in range(sampler.epoch, 2):
                for batch in sampler.batches(DataLoader(range(8), batch_sampler=sampler)):
                    drawn.append((batch.tolist(), torch.rand(1).item()))
                    if (step := step + 1) == 3:
                        checkpoints.save(step, state)
        return drawn

    assert job(0)[3:] == job(1)


def test_a_rollback_from_inside_the_loop():
    sampler, seen = Sampler(8, 2, shuffle=False), []
    for batch in sampler.batches(DataLoader(range(8), batch_sampler=sampler)):
        seen.append(batch[0].item())
        if len(seen) == 1:
            saved = sampler.state_dict()
        if len(seen) == 4:
            sampler.load_state_dict(saved)
    assert seen == [0, 2, 4, 6, 2, 4, 6]


def test_ranks_that_took_no_batches_do_not_count():
    first, middle, resumed = Sampler(8, 2), Sampler(8, 2), Sampler(8, 2)
    next(first.batches())
    resumed.load_rank_state_dicts([middle.state_dict(), first.state_dict()])
    assert resumed.state_dict() == first.state_dict()
    steps([middle], 2)
    with pytest.raises(anyshard.StateMismatchError, match="different seeds, sizes or positions"):
        resumed.load_rank_state_dicts([middle.state_dict(), first.state_dict()])


def test_other_data_is_refused_except_between_epochs():
    sampler, grown = Sampler(8, 2), Sampler(9, 2)
    steps([sampler], 1)
    with pytest.raises(anyshard.StateMismatchError, match="8 samples, and now has 9"):
        grown.load_state_dict(sampler.state_dict())
    steps([sampler])
    grown.load_state_dict(sampler.state_dict())
    assert (grown.epoch, sorted(samples(steps([grown])))) == (1, list(range(9)))


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        (lambda s: DataLoader(range(8), batch_sampler=s), "loop over sampler.batches"),
        (lambda s: s.batches(DataLoader(range(8), batch_size=2)), "does not use this sampler"),
        (lambda s: s.batches(DataLoader(range(8), 2, sampler=s)), "loader has 2 batches"),
        (lambda s: s.batches(DataLoader(range(8), batch_sampler=s, in_order=False)), "in order"),
        (lambda s: s.batches(b for _ in "1" for b in islice(s, 3)), "the sampler's batches"),
        (lambda s: Sampler(1, 2, drop_last=True).batches(), "do not fill one step"),
        (lambda s: Sampler(0, 2), r"len\(data\)` must be"),
        (lambda s: Sampler(8, 2.0), "`batch_size` must be"),
        (lambda s: Sampler(8, 2, rank=0), "both `rank` and `num_replicas`"),
        (lambda s: Sampler(8, 2, rank=2, num_replicas=2), "`num_replicas` must be"),
    ],
)
def test_misuse(loop, words):
    with pytest.raises((ValueError, RuntimeError), match=words):
        list(loop(Sampler(8, 2)))


class Files:
    """A stream whose ranks each have files left to read."""

    def __init__(self, left):
        self.left = left

    def state_dict(self):
        return {"left": torch.tensor(self.left)}

    def load_state_dict(self, state):
        self.left = state["left"].tolist()

    def load_rank_state_dicts(self, states):
        left = [file for state in states for file in state["left"].tolist()]
        self.left = left[dist.get_rank() :: dist.get_world_size()]


def _stateful_loader(root, resume):
    from torchdata.stateful_dataloader import StatefulDataLoader

    sampler = DistributedSampler(range(20))
    workers = {"num_workers": 1, "multiprocessing_context": "fork"}
    loader = StatefulDataLoader(range(20), 2, sampler=sampler, **workers)
    state = {"data": loader, "files": Files([] if resume else [[1], [2, 3, 4]][dist.get_rank()])}
    if resume:
        anyshard.load(root, state)
    batches = iter(loader)
    if not resume:
        next(batches), next(batches)
        anyshard.save(root, state)
    return [batch.tolist() for batch in batches], state["files"].left


def _divide(root):
    files = Files([])
    anyshard.load(root, {"files": files})
    return files.left


def test_a_stateful_loader_resumes_and_an_object_can_divide_all_saved_states(tmp_path):
    unbroken = run(2, _stateful_loader, tmp_path, False)
    assert [len(batches) for batches, _ in unbroken] == [3, 3]
    assert run(2, _stateful_loader, tmp_path, True) == unbroken
    assert run(3, _divide, tmp_path) == [[1, 4], [2], [3]]
    with pytest.raises(AssertionError, match=r"anyshard\.Sampler"):
        run(1, _stateful_loader, tmp_path, True)
