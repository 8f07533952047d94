"""Several ranks, each with its state on a device."""

import torch
import torch.distributed as dist

import anyshard
from support import models
from support.accelerators import keep_busy, let_sgd_overlap
from support.oracle import assert_same, gathered


def replicas_are_compared(device, folder):
    """In full at the first save, and by a sample at later ones."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(600, 600), torch.nn.Linear(7, 5)).to(device)
    state = {"model": model, "own": torch.full((3,), dist.get_rank(), device=device)}
    with anyshard.Checkpointer(folder) as checkpoints, torch.no_grad():
        for step in (1, 2):
            checkpoints.save(step, state)
        expected = gathered(model)
        model[0].weight.add_(dist.get_rank())
        try:
            checkpoints.save(3, state)
        except anyshard.StateMismatchError as error:
            assert "different values for model/0.weight" in str(error), error
        else:
            raise AssertionError("replicas that had drifted were saved")
        state["own"].fill_(7)
        assert checkpoints.restore(state).step == 2
    assert_same(gathered(model), expected)
    assert state["own"].tolist() == [dist.get_rank()] * 3


def overlap_saves_the_buffers_of_the_call(device, folder):
    """A later save copies them aside, and the ranks meet in the background."""
    let_sgd_overlap()
    model = torch.nn.ParameterDict({"weight": torch.zeros(64, 64, device=device)})
    model.register_buffer("count", torch.zeros(4, 8, device=device).t())
    model.weight.grad = torch.ones_like(model.weight)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=1.0)}
    with anyshard.Checkpointer(folder, overlap=True) as checkpoints:
        for step in (1, 2, 3):
            keep_busy(device)
            model.count.add_(1)  # still queued when the save begins
            state["optimizer"].step()
            checkpoints.save(step, state)
        model.count.add_(1)
        torch.accelerator.synchronize()
    for step in (1, 2, 3):
        saved = anyshard.open(folder / f"checkpoint-{step}")
        assert (saved["model/count"] == step).all(), "a buffer was copied out of order"
        assert (saved["model/weight"] == -step).all(), "a weight was copied out of order"


def saves_run_beside_nccl_and_touch_no_other_device(device, folder):
    def build(seed):
        torch.manual_seed(seed)
        model = models.fully_shard(models.Net().to(device))
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    state, total = build(0), torch.zeros((), device=device)
    with anyshard.Checkpointer(folder) as checkpoints:
        for step in range(1, 4):
            state["model"](torch.randint(13, (4, 5), device=device)).sum().backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()
            checkpoints.save(step, state)
            for _ in range(20):  # while the save is in flight
                dist.all_reduce(one := torch.ones((), device=device))
                total += one
    assert total == 60 * dist.get_world_size()
    resumed = build(1)
    anyshard.load(folder, resumed)
    assert_same(gathered(**resumed), gathered(**state))
    used = [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)]
    assert used == [device.index]
