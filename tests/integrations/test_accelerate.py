"""What Accelerate prepares goes into a state, loaders in the middle of an epoch included."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import anyshard
from support.oracle import assert_same, gathered
from support.ranks import run

from .launch import Numbers, as_if_launched, backend_for, force_fsdp, is_sharded, joined

pytestmark = pytest.mark.slow


class Stream(IterableDataset):
    def __iter__(self):
        numbers = Numbers()
        return (numbers[i] for i in range(len(numbers)))


def _train(root, stop, seed, fsdp=False, stream=False, workers=0, stock=False, **options):
    import accelerate

    from anyshard.integrations.accelerate import Accelerator

    as_if_launched()
    accelerator = (accelerate.Accelerator if stock else Accelerator)(
        cpu=True,
        gradient_accumulation_steps=2,
        dataloader_config=accelerate.DataLoaderConfiguration(**options),
    )
    if fsdp:
        force_fsdp(accelerator)
    accelerate.utils.set_seed(seed)
    model = nn.Sequential(nn.Linear(6, 9), nn.Dropout(0.2), nn.Linear(9, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.8)
    data = Stream() if stream else Numbers(noise=0 if workers else 0.1)
    loader = DataLoader(
        data,
        batch_size=2,
        shuffle=not stream,
        num_workers=workers,
        persistent_workers=bool(workers),
    )
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    assert is_sharded(model) == fsdp
    torch.manual_seed(seed + accelerator.process_index)

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": anyshard.RNG()}
    state |= {} if stock else {"data": loader}
    seen = []
    with anyshard.Checkpointer(root) as checkpoints:
        step = checkpoints.restore(state).step
        restored = gathered(model, optimizer)
        for _ in range(loader.iteration, 3):
            for index, inputs in loader:
                seen += index.tolist()
                with accelerator.accumulate(model):
                    accelerator.backward(model(inputs).pow(2).mean())
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                step += accelerator.sync_gradients
                if step == stop:
                    checkpoints.save(step, state)
                    return {"state": gathered(model, optimizer), "seen": seen}
    final = gathered(model, optimizer) | {"rates": scheduler.get_last_lr()}
    return {"state": final, "seen": seen, "restored": restored}


def train(world, root, stop=None, seed=0, **options):
    return run(world, _train, root, stop, seed, backend=backend_for(world), **options)


@pytest.mark.parametrize(
    ("world", "stop", "options"),
    [
        (1, 15, {}),
        (2, 8, {"fsdp": True}),
        (2, 8, {}),
        (2, 12, {}),  # after the last batch of an epoch
        (2, 8, {"use_seedable_sampler": True}),
        (2, 8, {"use_stateful_dataloader": True}),
        (2, 15, {"split_batches": True}),
        (2, 8, {"dispatch_batches": True}),
        (2, 8, {"stream": True}),
        (2, 8, {"stream": True, "dispatch_batches": False}),
        (1, 15, {"workers": 1}),
    ],
)
def test_a_run_stopped_in_its_second_epoch_resumes_exactly(world, stop, options, tmp_path):
    unbroken = train(world, tmp_path / "unbroken", **options)
    stopped = train(world, tmp_path / "run", stop, **options)
    resumed = train(world, tmp_path / "run", seed=5, **options)
    for whole, first, second in zip(unbroken, stopped, resumed, strict=True):
        assert first["seen"] + second["seen"] == whole["seen"]
        assert_same(second["state"], whole["state"])


@pytest.mark.parametrize(("before", "stop", "after"), [(2, 9, 3), (1, 15, 2), (2, 8, 1)])
def test_another_number_of_ranks_sees_each_sample_once_an_epoch(before, stop, after, tmp_path):
    stopped = train(before, tmp_path, stop)
    resumed = train(after, tmp_path, seed=5, fsdp=after > 1)
    assert_same(resumed[0]["restored"], stopped[0]["state"])
    assert sorted(joined(stopped) + joined(resumed)) == sorted([*range(48)] * 3)


def test_several_ranks_train_as_with_the_stock_accelerator(tmp_path):
    assert_same(train(2, tmp_path / "ours"), train(2, tmp_path / "stock", stock=True))


def _save_a_stock_loader(path):
    from accelerate import Accelerator

    as_if_launched()
    loader = Accelerator(cpu=True).prepare(DataLoader(Numbers()))
    with pytest.raises(anyshard.CheckpointError, match=r"integrations\.accelerate\.Accelerator"):
        anyshard.save(path, {"data": loader})


def test_a_loader_that_has_no_position_names_the_cure(tmp_path):
    run(1, _save_a_stock_loader, tmp_path, backend=None)
