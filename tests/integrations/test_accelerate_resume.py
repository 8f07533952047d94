"""Runs that stop at `save_state` and go on from `load_state`, against an unbroken one."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from support.oracle import assert_same
from support.ranks import run

from .accelerate_jobs import STEPS, Job, warnings_of_anyshard
from .launch import as_if_launched, backend_for, joined

pytestmark = pytest.mark.slow


def _there_and_back(root, fsdp):
    import accelerate

    unbroken = Job(stock=True, fsdp=fsdp).train()
    first = Job(stock=True, fsdp=fsdp).train(3)
    first.accelerator.save_state(root / "stock")
    first.accelerator.wait_for_everyone()
    with warnings_of_anyshard() as warnings:
        second = Job(1, fsdp=fsdp)
        second.accelerator.load_state(root / "stock")
        assert second.train(8).accelerator.save_state(root / "ours") == root / "ours"
        assert (root / "ours" / "anyshard.json").exists()
        third = Job(2, fsdp=fsdp)
        third.accelerator.load_state(root / "ours")
        accelerate.Accelerator.save_state(third.train(10).accelerator, root / "back")
    third.accelerator.wait_for_everyone()
    last = Job(3, stock=True, fsdp=fsdp)
    with pytest.raises(CheckpointException if fsdp else FileNotFoundError, match="pytorch_model"):
        last.accelerator.load_state(root / "ours")
    last.accelerator.load_state(root / "back")
    assert_same(last.train().state(), unbroken.state())
    assert first.seen + second.seen + third.seen + last.seen == unbroken.seen
    assert first.rates + second.rates + third.rates + last.rates == unbroken.rates
    assert warnings == []


@pytest.mark.parametrize(("world", "fsdp"), [(1, False), (2, False), (2, True)])
def test_stock_to_anyshard_to_stock_matches_an_unbroken_run(world, fsdp, tmp_path):
    run(world, _there_and_back, tmp_path, fsdp, backend=backend_for(world))


def _resume_twice(root):
    for name, stops, loaders in [
        ("skipped", (7, 9), {}),
        ("at the end", (6, 12), {}),
        ("stateful", (7, 9), {"use_stateful_dataloader": True}),
    ]:
        unbroken, seen = Job(shuffle=True, loaders=loaders).train(), []
        for seed, stop in enumerate((*stops, STEPS)):
            job = Job(seed, shuffle=True, loaders=loaders)
            if seed:
                job.accelerator.load_state(root / name)
            seen += job.train(stop).seen
            job.accelerator.save_state(root / name)
        assert seen == unbroken.seen, name
        assert_same(job.state(), unbroken.state())


def test_shuffled_data_resumes_exactly_twice_in_an_epoch(tmp_path):
    run(2, _resume_twice, tmp_path)


def _skip_by_hand(root):
    import accelerate

    first = Job(shuffle=True).train(8)
    first.accelerator.save_state(root)
    rest = Job(shuffle=True).train(12).seen[len(first.seen) :]
    for skip in (lambda it: list(it)[8:], lambda it: accelerate.skip_first_batches(it, 8)):
        job = Job(1, shuffle=True)
        job.accelerator.load_state(root)
        assert [i for index, _ in skip(job.loader) for i in index.tolist()] == rest
        assert len(list(job.loader)) == len(job.loader)


def test_a_program_that_skips_batches_in_its_own_way_skips_them_once(tmp_path):
    run(1, _skip_by_hand, tmp_path, backend=None)


def _from_a_stock_stateful_loader(root):
    import accelerate

    loaders = {"use_stateful_dataloader": True}
    first = Job(stock=True, loaders=loaders).train(2)
    with first.accelerator.main_process_first():  # all ranks write the loader's one file
        first.accelerator.save_state(root)
    first.accelerator.wait_for_everyone()
    second = Job(1, loaders=loaders)
    second.accelerator.load_state(root)
    assert first.seen + second.train(7).seen == Job(stock=True).train(7).seen
    with second.accelerator.main_process_first():
        accelerate.Accelerator.save_state(second.accelerator, root / "back")
    second.accelerator.wait_for_everyone()
    first.accelerator.load_state(root / "back")
    with pytest.raises(AssertionError, match="_num_yielded"):  # it cannot misread our position
        first.train(8)


def test_the_position_of_a_stock_stateful_loader_is_read(tmp_path):
    run(2, _from_a_stock_stateful_loader, tmp_path)


def _leg(root, loads, until, saves=None, **options):
    job = Job(int(loads is not None), noisy=False, **options)
    if loads:
        job.accelerator.load_state(root / loads)
    restored = job.state()
    job.train(until)
    if saves:
        job.accelerator.save_state(root / saves)
    return {"seen": job.seen, "rates": job.rates, "restored": restored, "state": job.state()}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((2, {"fsdp": True, "shuffle": True}), (1, {"shuffle": True})),
        ((1, {"shuffle": True}), (2, {"fsdp": True, "shuffle": True})),
        ((2, {"stock": True}), (1, {})),
    ],
)
def test_on_other_ranks_the_rates_and_the_samples_go_on(before, after, tmp_path):
    (world, options), (new_world, new_options) = before, after
    # After 7 steps, two ranks have had half the batches that one would take for a step.
    first = run(world, _leg, tmp_path, None, 7, "saved", backend=backend_for(world), **options)
    rest = run(
        new_world, _leg, tmp_path, "saved", 12, backend=backend_for(new_world), **new_options
    )
    assert_same(rest[0]["restored"]["trained"], first[0]["state"]["trained"])
    due = [0.01 * (1 - step / 20) for step in range(12)]
    assert first[0]["rates"] + rest[0]["rates"] == pytest.approx(due)
    assert sorted(joined(first) + joined(rest)) == sorted([*range(48)] * 2)


def _main_process_only(root):
    from anyshard.integrations.accelerate import callers

    job, patience = Job().train(2), callers.PATIENCE
    job.accelerator.save_state(root / "together")
    job.accelerator.save_state(root / f"named on rank {dist.get_rank()}")
    assert sorted(os.listdir(root)) == ["named on rank 0", "together"]
    dist.barrier()
    callers.PATIENCE, other = 0.1, Job(1)
    if job.accelerator.is_main_process:
        with warnings_of_anyshard() as warnings:
            other.accelerator.load_state(root / "together")
            job.accelerator.save_state(root / "together")
        assert_same(other.state(), job.state())
        assert "generators are not restored" in warnings[0]
        assert "did not call `save_state` together" in warnings[1]
        assert not (root / "together" / "anyshard.json").exists()
    dist.barrier()
    job.train(3).accelerator.save_state(root / "all again")  # the ranks' counts of calls now differ
    dist.barrier()
    callers.PATIENCE = patience / 10
    with warnings_of_anyshard() as warnings:
        other.accelerator.load_state(root / "together")
        assert other.progress.step == 2
        other.accelerator.load_state(root / "all again")
    assert_same(other.state(), job.state())
    assert warnings == []


def test_calls_on_the_main_process_alone_work_as_the_stock_ones_do(tmp_path):
    run(2, _main_process_only, tmp_path)


def _on_two_hosts():
    from anyshard.integrations.accelerate import callers

    is_local_main, patience = dist.get_rank() != 1, callers.PATIENCE
    answers = [callers.all_are_calling("all", is_local_main, 60)]
    callers.PATIENCE = patience / 50
    if is_local_main:
        answers.append(callers.all_are_calling("some", is_local_main, 60))
    dist.barrier()
    return answers


def test_each_hosts_main_process_is_not_taken_for_all():
    assert run(3, _on_two_hosts) == [[True, False], [True], [True, False]]


def _with_deepspeed(root):
    import accelerate

    from anyshard.integrations.accelerate import Accelerator
    from support import engines

    engines.deepspeed()
    as_if_launched()

    def prepared(seed):
        config = {"zero_optimization": {"stage": 2}, "zero_allow_untested_optimizer": True}
        config |= {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}
        plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config) if seed == 0 else None
        accelerator = Accelerator(deepspeed_plugin=plugin)
        torch.manual_seed(seed)
        model = torch.nn.Linear(6, 4)
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        model = accelerator.prepare(model, optimizer, scheduler)[0]
        assert engines.is_engine(model)
        return accelerator, model

    def train(accelerator, model):
        for _ in range(2):
            accelerator.backward(model(torch.randn(6)).pow(2).sum())
        return engines.gathered({"model": model, "optimizer": None})

    first = prepared(0)
    train(*first)
    first[0].save_state(root)
    assert (root / "anyshard.json").exists()
    unbroken, second = train(*first), prepared(1)
    second[0].load_state(root)
    assert_same(train(*second), unbroken)
    with pytest.raises(AssertionError):
        accelerate.Accelerator.load_state(second[0], root)


@pytest.mark.deepspeed
def test_deepspeed_resumes_exactly(tmp_path):
    run(2, _with_deepspeed, tmp_path)
