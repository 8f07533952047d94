"""How the bus and pinned memory are used, which only the simulated device can tell."""

import logging
import shutil
import threading
from collections import Counter
from logging.handlers import BufferingHandler

import pytest
import torch

import anyshard
from anyshard.frameworks.torch.offload import buckets
from support.accelerators import LIKE_CUDA, LIKE_XPU, run
from support.device_cases import graphs
from support.offloading import OPTIMIZERS, give_gradients, make, parameters_of, shrink_buckets, step
from support.oracle import assert_same
from support.simulated.memory import RUNTIME
from support.simulated.operators import LAUNCHES, TRANSFERS

MB = 1 << 20


def _transfers(action):
    TRANSFERS.clear()
    LAUNCHES.clear()
    action()
    return list(TRANSFERS)


def _layers(device, count):
    """Each has 16 MiB in 15 tensors, whose rows mostly do not divide a block."""
    shapes = [(128, 14336), (500, 4096), *[(128, 128)] * 3, *[(4096,)] * 10]
    tensors = [torch.empty(shape, device=device) for _ in range(count) for shape in shapes]
    return {"model": torch.nn.ParameterList(tensors)}


def _load_a_gigabyte(device, folder):
    state = _layers(device, 68)
    bits = [weight.data.view(torch.int32).view(-1) for weight in state["model"]]

    def pattern(number):
        return torch.arange(number, number + len(bits[number]), dtype=torch.int32)

    for number, tensor in enumerate(bits):
        tensor.copy_(pattern(number))
    anyshard.save(folder, state)
    for tensor in bits:
        tensor.zero_()
    transfers = _transfers(lambda: anyshard.load(folder, state))
    launches = len(LAUNCHES)
    assert all(torch.equal(tensor.cpu(), pattern(n)) for n, tensor in enumerate(bits))
    shutil.rmtree(folder)
    return transfers, launches


@pytest.mark.slow
def test_a_gigabyte_is_loaded_in_at_most_100_asynchronous_copies(tmp_path):
    ((transfers, launches),) = run(LIKE_CUDA, _load_a_gigabyte, tmp_path / "run")
    assert sum(transfer.nbytes for transfer in transfers) >= 1 << 30
    assert len(transfers) <= 100 and launches <= 100
    assert all(transfer.inbound and transfer.is_async for transfer in transfers)


def _saves_and_a_load(device, folder):
    state, found = _layers(device, 1), {}
    for name, memory in (("snapshot", None), ("memory", 4 * MB)):
        with anyshard.Checkpointer(folder / name, memory=memory) as checkpoints:
            found[name] = _transfers(lambda: [checkpoints.save(n, state).result() for n in (1, 2)])
    found["save"] = _transfers(lambda: anyshard.save(folder / "save", state))
    found["load"] = _transfers(lambda: anyshard.load(folder / "save", state))
    return found


@pytest.mark.parametrize("kind", [LIKE_CUDA, LIKE_XPU])
def test_no_save_or_load_makes_a_blocking_copy(kind, tmp_path):
    """Two ranks hold replicas, so that those are compared too."""
    for found in run(kind, _saves_and_a_load, tmp_path, world=2, backend="gloo"):
        for name, transfers in found.items():
            assert transfers and all(transfer.is_async for transfer in transfers), name
        assert len(found["load"]) == 1


def _pins(device, folder):
    state = graphs.build(device)
    with anyshard.Checkpointer(folder / "warmed") as checkpoints:
        checkpoints.restore(state)
        state["optimizer"].step()
        for thread in threading.enumerate():
            if thread.name == "anyshard-warmup":
                thread.join()
        assert not RUNTIME.pins
        checkpoints.save(1, state)
    with anyshard.Checkpointer(folder / "cold") as checkpoints:
        checkpoints.save(1, state)
    anyshard.offload(state["optimizer"], to=folder / "scratch")
    for _ in range(2):
        state["optimizer"].step()
    return RUNTIME.pins


def test_memory_is_touched_and_then_pinned_on_the_training_thread(tmp_path):
    (pins,) = run(LIKE_CUDA, _pins, tmp_path)
    assert len(pins) == 4  # two staging buffers, and offload's for each direction
    assert {(pin.thread, pin.was_touched) for pin in pins} == {("MainThread", True)}


def _warnings():
    handler = BufferingHandler(100)
    logging.getLogger("anyshard").addHandler(handler)
    return lambda: [one.getMessage() for one in handler.buffer if one.levelno >= logging.WARNING]


def _cannot_pin(device, folder):
    RUNTIME.status, warnings = 2, _warnings()
    with anyshard.Checkpointer(folder) as checkpoints:
        checkpoints.save(1, {"values": torch.arange(9.0).to(device)})
    return warnings()


def test_a_buffer_that_cannot_be_pinned_is_only_slower(tmp_path):
    ((warning,),) = run(LIKE_CUDA, _cannot_pin, tmp_path)
    assert "could not pin" in warning
    assert_same(anyshard.open(tmp_path)["values"], torch.arange(9.0))


def _state_removed(device, folder):
    state, warnings = graphs.build(device), _warnings()
    anyshard.save(folder / "empty", state)
    state["optimizer"].step()
    anyshard.load(anyshard.save(folder / "stepped", state), state)
    assert not warnings()
    anyshard.load(folder / "empty", state)
    return warnings()


def test_a_load_that_cannot_keep_a_graphs_tensors_says_so(tmp_path):
    ((warning,),) = run(LIKE_CUDA, _state_removed, tmp_path)
    assert "AdamW" in warning and "capture that again" in warning


def _offloaded_step(device, name):
    shrink_buckets(4096)
    optimizer = anyshard.offload(OPTIMIZERS[name](make([(64, 64)] * 3, device=device)))
    step(optimizer, 1)
    give_gradients(parameters_of(optimizer), 2)
    return _transfers(optimizer.step)


def test_offload_uses_the_bus_in_both_directions_at_once():
    (transfers,) = run(LIKE_CUDA, _offloaded_step, "adamw")
    assert all(transfer.is_async for transfer in transfers)
    inbound = Counter(transfer.is_duplex for transfer in transfers if transfer.inbound)
    # All but the first two of 24 buckets, with two moments each, meet a write-back.
    assert inbound == {False: 2 * 2, True: 22 * 2}


def test_tensors_that_exceed_a_bucket_take_turns_and_so_need_no_third_buffer():
    (transfers,) = run(LIKE_CUDA, _offloaded_step, "muon")
    assert transfers and not any(transfer.is_duplex for transfer in transfers)
    assert 3 * buckets.DEVICE_BUCKET <= 128 * MB
