"""Copies to and from a device. All but the first test need a CUDA device."""

import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist

import anyshard
from anyshard.format.dtypes import DTYPES
from anyshard.frameworks.torch import devices, tensors
from support import models
from support.oracle import assert_same, gathered
from support.ranks import run

_BUSY = 1_000_000_000  # cycles for `torch.cuda._sleep`: about half a second


def _samples(device, seed):
    """Random bits of every dtype, in every way of lying in memory."""
    generator, found = torch.Generator().manual_seed(seed), {}
    for dtype, name in tensors.NAMES.items():
        top, shape = 2 if dtype is torch.bool else 256, (6, 10 * dtype.itemsize)
        bits = torch.randint(top, (5, *shape), generator=generator, dtype=torch.uint8)
        dense, turned, spaced, scalar, empty = bits.to(device).view(dtype)
        found[name] = [dense, turned.T, spaced[::2, 1::3], scalar[0, 0], empty[:0]]
    return found


def _raw(samples):
    return {
        name: [tensor.view(devices.RAW[tensor.element_size()]).cpu() for tensor in forms]
        for name, forms in samples.items()
    }


def test_the_blocking_copies_keep_the_bits_of_every_dtype_and_stride():
    device, expected, found = (
        devices.TorchAccelerator(),
        _raw(_samples("cpu", 0)),
        _raw(_samples("cpu", 1)),
    )
    for name, forms in expected.items():
        for source, target in zip(forms, found[name], strict=True):
            between = np.empty(source.shape, DTYPES[name].raw)
            device.download(source, between)
            between.flags.writeable = False
            device.upload(between, target)
    assert_same(found, expected)


def _round_trip(path):
    saved, loaded, on_host = _samples("cuda", 0), _samples("cuda", 1), _samples("cpu", 2)
    with anyshard.Checkpointer(path) as checkpoints:
        checkpoints.save(1, saved)
    anyshard.load(path, loaded)
    anyshard.load(path, on_host)
    assert_same(_raw(loaded), _raw(saved))
    assert_same(_raw(on_host), _raw(saved))


@pytest.mark.gpu
def test_every_dtype_and_stride_returns_to_the_device_and_to_the_host(tmp_path):
    run(1, _round_trip, tmp_path, backend=None)


def _pinned(root):
    made, allocate = [], devices.Cuda.allocate

    def record(self, size):
        made.append(allocate(self, size))
        return made[-1]

    devices.Cuda.allocate = record
    state = {"weights": torch.zeros(1 << 22, device="cuda")}
    with anyshard.Checkpointer(root) as checkpoints:
        for step in (1, 2, 3):
            state["weights"].fill_(step)
            checkpoints.save(step, state)
    large = [memory for memory in made if len(memory) >= state["weights"].nbytes]
    assert len(large) == 1
    assert torch.from_numpy(large[0]).is_pinned()


@pytest.mark.gpu
def test_one_pinned_buffer_serves_every_save(tmp_path):
    run(1, _pinned, tmp_path, backend=None)
    for step in (1, 2, 3):
        assert (anyshard.open(tmp_path / f"checkpoint-{step}")["weights"] == step).all()


def _ordered(root, own_stream):
    model = torch.nn.Linear(2048, 2048, bias=False, device="cuda")
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=1.0)}
    model.weight.grad = torch.ones_like(model.weight)
    torch.cuda.synchronize()
    stream = torch.cuda.Stream() if own_stream else torch.cuda.current_stream()
    with torch.cuda.stream(stream), torch.no_grad(), anyshard.Checkpointer(root) as checkpoints:
        for step in (1, 2):
            torch.cuda._sleep(_BUSY)
            model.weight.fill_(step)  # still queued when the save begins
            checkpoints.save(step, state)
            state["optimizer"].step()  # must not reach the checkpoint
        checkpoints.wait()
        torch.cuda._sleep(_BUSY)
        model.weight.fill_(7)  # must not land after the load
        checkpoints.restore(state)
        assert (model.weight == 2).all()


@pytest.mark.gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_copies_come_after_queued_work_and_before_later_work(own_stream, tmp_path):
    run(1, _ordered, tmp_path, own_stream, backend=None)
    for step in (1, 2):
        assert (anyshard.open(tmp_path / f"checkpoint-{step}")["model/weight"] == step).all()


def _freed_in_flight():
    device = devices.device_for(torch.device("cuda", 0))
    into = device.allocate(1 << 24)
    source = torch.ones(1 << 24, dtype=torch.int8, device="cuda")
    device.begin()
    with device._aside():
        torch.cuda._sleep(_BUSY)
    copier = threading.Thread(target=device.download, args=(source, into))
    copier.start()
    copier.join()
    del source, copier
    torch.full((1 << 24,), 9, dtype=torch.int8, device="cuda")  # would take the same memory
    device.wait()
    assert (into == 1).all()


@pytest.mark.gpu
def test_a_tensor_that_is_dropped_during_its_copy_is_not_overwritten():
    run(1, _freed_in_flight, backend=None)


def _beside_nccl(root):
    def build(seed):
        torch.manual_seed(seed)
        model = torch.distributed.fsdp.fully_shard(models.Net().cuda())
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    state, total = build(0), torch.zeros((), device="cuda")
    with anyshard.Checkpointer(root) as checkpoints:
        for step in range(1, 4):
            state["model"](torch.randint(13, (4, 5), device="cuda")).sum().backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()
            checkpoints.save(step, state)
            for _ in range(20):  # while the save is in flight
                dist.all_reduce(one := torch.ones((), device="cuda"))
                total += one
    assert total == 60 * dist.get_world_size()
    resumed = build(1)
    anyshard.load(root, resumed)
    assert_same(gathered(**resumed), gathered(**state))
    return [i for i in range(dist.get_world_size()) if torch._C._cuda_hasPrimaryContext(i)]


@pytest.mark.gpu
def test_saves_run_beside_an_nccl_default_group_and_touch_no_other_device(tmp_path):
    world = min(2, torch.cuda.device_count())
    assert run(world, _beside_nccl, tmp_path, backend="nccl") == [[r] for r in range(world)]
