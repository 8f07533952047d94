"""Offloaded optimizer state crosses the bus in every step."""

import torch

import anyshard
from anyshard.frameworks.torch.devices import ring
from anyshard.frameworks.torch.offload import buckets
from support.offloading import OPTIMIZERS, assert_alike, give_gradients, make, shrink_buckets, step


def _place(to, folder):
    return "cpu" if to == "cpu" else folder / "scratch"


def training_is_bit_identical(device, folder, name, to):
    def optimizer():
        parameters = make([(37, 29), (5,), (700,), (32, 32)], device=device)
        if name == "fused":
            return OPTIMIZERS["adamw"](parameters, fused=True)
        return OPTIMIZERS[name](parameters)

    shrink_buckets(4096)
    ours, plain = optimizer(), optimizer()
    step(anyshard.offload(ours, to=_place(to, folder)), 0, 1, 2)
    step(anyshard.reload(ours), 3)
    step(plain, 0, 1, 2, 3)
    assert_alike(ours, plain)


def _growth(action):
    """How far the peak of the device's memory rises above where it stands now."""
    torch.accelerator.synchronize()
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    action()
    torch.accelerator.synchronize()
    return torch.accelerator.max_memory_allocated() - before


def the_state_is_never_on_the_device(device, folder, to):
    """A unit is a MiB. On the simulated device it is smaller, and so are all buffers."""
    shrunk = 32 if device.type == "sim" else 1
    unit = (1 << 20) // shrunk
    buckets.DEVICE_BUCKET //= shrunk
    ring.BUFFER_BYTES //= shrunk
    size = 128 * unit

    def build():  # one large tensor, with 12 bytes of state for each element
        model = torch.nn.ParameterList(make([(size // 1024, 1024)], torch.bfloat16, device=device))
        give_gradients(model, 1)
        optimizer = torch.optim.AdamW(model.parameters())
        anyshard.offload(optimizer, to=_place(to, folder), master_weights=True)
        return {"model": model, "optimizer": optimizer}

    before = torch.accelerator.memory_allocated()
    state, fresh = build(), build()
    assert _growth(state["optimizer"].step) < 256 * unit  # of 1536
    held = torch.accelerator.memory_allocated() - before
    assert held < 8 * size + unit  # two models and their gradients
    assert _growth(lambda: anyshard.save(folder / "saved", state)) < 64 * unit
    assert _growth(lambda: anyshard.load(folder / "saved", fresh)) < 64 * unit
    for optimizer in (state["optimizer"], fresh["optimizer"]):
        assert _growth(optimizer.step) < 256 * unit
    assert_alike(fresh["optimizer"], state["optimizer"])
    moment = next(iter(fresh["optimizer"].state.values()))["exp_avg"]
    can_pin = hasattr(torch.get_device_module(device), "cudart")
    assert moment.is_cpu and moment.is_pinned() == (to == "cpu" and can_pin)
    del moment
    assert _growth(lambda: anyshard.reload(fresh["optimizer"])) >= 12 * size
