"""An optimizer step that is replayed from a graph runs no Python, and knows only addresses."""

import gc
import threading
import time

import torch

import anyshard
from anyshard.frameworks.torch import devices
from support.accelerators import captured, let_sgd_overlap
from support.oracle import assert_same, gathered


def build(device, name="adamw"):
    """Its gradients are constant, and its optimizer has made no step."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3))).to(device)
    for parameter in model.parameters():
        parameter.grad = torch.randn(parameter.shape).to(device)
    if name == "sgd":  # it can be captured, and has no setting that says so
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, capturable=True)
    return {"model": model, "optimizer": optimizer}


def _with_graph(device, name="adamw"):
    state = build(device, name)
    state["optimizer"].step()
    return state, captured(device, state["optimizer"].step)


def _delay_downloads(device):
    """So that training gets ahead of a save that does not hold it back."""
    copier = devices.device_for(device)
    download = copier.download

    def late(view, into):
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.005)
        download(view, into)

    copier.download = late


def _check_saves(folder, state, steps):
    """Save before each of the `steps`, which are functions."""
    expected = []
    with anyshard.Checkpointer(folder, overlap=True) as checkpoints:
        for number, step in enumerate(steps):
            expected.append(gathered(**state))
            checkpoints.save(number, state)
            step()
            torch.accelerator.synchronize()
            checkpoints.wait()
    for number, tensors in enumerate(expected):
        saved = anyshard.open(folder / f"checkpoint-{number}")
        assert_same({name: saved[name] for name in tensors}, tensors, f"save {number}")


def overlap_saves_the_state_before_a_replay(device, folder, name):
    state, replay = _with_graph(device, name)
    _delay_downloads(device)
    _check_saves(folder, state, [replay] * 3)


def overlap_saves_the_state_when_eager_steps_and_replays_mix(device, folder):
    let_sgd_overlap()
    _delay_downloads(device)
    state, replay = _with_graph(device, "adamw")
    _check_saves(folder / "adamw", state, [state["optimizer"].step, replay] * 2)
    state, replays = build(device, "sgd"), []

    def capture():
        state["optimizer"].step()
        replays.append(captured(device, state["optimizer"].step))

    steps = [capture, lambda: replays[0](), state["optimizer"].step, lambda: replays[0]()]
    _check_saves(folder / "sgd", state, steps)


def overlap_knows_of_a_capture_before_the_first_save(device, folder, frozen):
    state, replay = _with_graph(device, "sgd")
    if frozen:
        gc.freeze()
    else:
        let_sgd_overlap()
    _delay_downloads(device)
    _check_saves(folder, state, [state["optimizer"].step, replay])


def a_graph_continues_after_a_load(device, folder, hooked):
    """With a hook, the load goes through the optimizer's `load_state_dict`."""
    state, replay = _with_graph(device)
    for _ in range(9):
        replay()
    anyshard.save(folder / "run", state)
    replay()
    resumed, replay = _with_graph(device)
    if hooked:
        resumed["optimizer"].register_load_state_dict_post_hook(lambda _: None)
    anyshard.load(folder / "run", resumed)
    bystanders = [torch.zeros((), device=device) for _ in range(50)]  # would take freed memory
    replay()
    assert [one.item() for one in bystanders] == [0] * 50
    assert {fields["step"].item() for fields in resumed["optimizer"].state.values()} == {11}
    assert_same(gathered(**resumed), gathered(**state))


def a_graph_can_be_captured_beside_the_warmup(device, folder):
    """The first step starts the warmup, which here allocates its buffer during the capture."""
    state, copier = build(device), devices.device_for(device)
    capturing, allocated, allocate = threading.Event(), threading.Event(), copier.allocate

    def during_capture(size):
        assert capturing.wait(60)
        memory = allocate(size)
        allocated.set()
        return memory

    def step():
        capturing.set()
        assert allocated.wait(60)
        state["optimizer"].step()

    copier.allocate = during_capture
    with anyshard.Checkpointer(folder) as checkpoints:
        checkpoints.restore(state)
        state["optimizer"].step()
        captured(device, step)()
        checkpoints.save(2, state)
    saved, expected = anyshard.open(folder / "checkpoint-2"), gathered(**state)
    assert_same({name: saved[name] for name in expected}, expected)
