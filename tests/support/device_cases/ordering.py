"""Our copies take their place among the work that training has queued."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch

import anyshard
from anyshard.frameworks.torch import devices
from support import held_copy
from support.accelerators import captured, keep_busy, let_sgd_overlap


def _descending(device):
    """Each step subtracts 1 from every weight."""
    model = torch.nn.ParameterDict({"weight": torch.zeros(1024, 1024, device=device)})
    model.weight.grad = torch.ones_like(model.weight)
    torch.accelerator.synchronize()
    return model.weight, {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=1.0)}


def _saved(path):
    return np.unique(anyshard.open(path)["model/weight"]).tolist()


@torch.no_grad()
def copies_come_between_queued_and_later_work(device, folder, own_stream):
    weight, state = _descending(device)
    if own_stream:
        torch.accelerator.set_stream(torch.Stream(device))
    with anyshard.Checkpointer(folder / "run") as checkpoints:
        for step in (1, 2):
            keep_busy(device)
            weight.fill_(step)  # still queued when the save begins
            checkpoints.save(step, state)
            state["optimizer"].step()  # must not reach the checkpoint
            torch.accelerator.synchronize()
        checkpoints.wait()
        keep_busy(device)
        weight.fill_(7)  # must not land after the load
        checkpoints.restore(state)
        assert (weight == 2).all(), "the load was out of order"
    keep_busy(device)
    weight.fill_(3)
    paths = [folder / "run/checkpoint-1", folder / "run/checkpoint-2"]
    paths.append(anyshard.save(folder / "plain", state))
    assert list(map(_saved, paths)) == [[1], [2], [3]], "a save was out of order"


def an_overlapped_copy_comes_before_the_next_step(device, folder, beside_graph):
    """The copies of later saves begin only once `save` has returned, or else the case fails."""
    weight, state = _descending(device)
    if beside_graph:  # it cannot have the step of an Adam that is not capturable
        _replay = captured(device, weight.grad.zero_)
        state["optimizer"] = torch.optim.Adam([weight], lr=1.0, betas=(0.0, 0.0), eps=0.0)
    else:
        let_sgd_overlap()
    copier, returned = devices.device_for(device), threading.Event()
    download = copier.download

    def after_save(view, into):
        assert returned.wait(30), "the save did not overlap"
        download(view, into)

    with anyshard.Checkpointer(folder, overlap=True) as checkpoints:
        for step in (1, 2, 3):
            keep_busy(device)
            state["optimizer"].step()
            returned.clear()
            checkpoints.save(step, state)
            returned.set()
            copier.download = after_save
        state["optimizer"].step()
        torch.accelerator.synchronize()
    saved = [_saved(folder / f"checkpoint-{step}") for step in (1, 2, 3)]
    assert saved == [[-1], [-2], [-3]], "a save was out of order"


def shards_are_written_only_once_their_copies_have_ended(device, folder):
    """The last copies are held back, so the first are written before the stream is waited for."""
    model = torch.nn.ParameterList(torch.zeros(1 << 16, device=device) for _ in range(4))
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def step(gradient):
        for weight in model:
            weight.grad = torch.full_like(weight, gradient)
        state["optimizer"].step()

    with held_copy.small_batches(), anyshard.Checkpointer(folder, overlap=True) as checkpoints:
        step(1)
        checkpoints.save(1, state).result()
        step(2)
        expected = state["optimizer"].state[model[0]]["exp_avg"][0].item()
        with held_copy.holding(checkpoints) as held:
            keep_busy(device)
            future = checkpoints.save(2, state)
            held.wait_for_writer()
            assert held.hashed
        step(3)
        saved = anyshard.open(future.result())
    moments = []
    with suppress(anyshard.CorruptCheckpointError):  # if they arrived between hashing and writing
        moments = [saved[f"optimizer/model/{number}/exp_avg"] for number in range(4)]
    assert np.unique(moments).tolist() == [expected], "a shard was written before it had arrived"


def a_dropped_tensor_is_not_overwritten(device, folder, pinned):
    """Its memory is freed while the copy is queued, straight to a pinned array or to the ring."""
    copier, size = devices.device_for(device), 1 << 24
    copier.begin()
    into = copier.allocate(size) if pinned else np.zeros(size, np.uint8)
    source, last = (torch.ones(n, dtype=torch.int8, device=device) for n in (size, 1))
    copier.begin()
    with copier._stream.queueing():
        keep_busy(device)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(copier.download, source, into).result()
    copier.download(last, np.zeros(1, np.uint8))  # this sends the ring's full buffer
    del source
    torch.full((size,), 9, dtype=torch.int8, device=device)  # would take the same memory
    torch.accelerator.current_stream().synchronize()
    copier.wait()
    assert (into == 1).all(), "the copy read memory that was reused"
