"""Values reach the checkpoint and the device with their bits."""

import torch

import anyshard
from anyshard.frameworks.torch import devices, tensors
from anyshard.frameworks.torch.devices import ring
from support.oracle import assert_same


def samples(device, seed):
    """Random bits of every dtype, in every way of lying in memory."""
    generator, found = torch.Generator().manual_seed(seed), {}
    for dtype, name in tensors.NAMES.items():
        top, shape = 2 if dtype is torch.bool else 256, (6, 10 * dtype.itemsize)
        bits = torch.randint(top, (6, *shape), generator=generator, dtype=torch.uint8)
        dense, turned, spaced, scalar, single, empty = bits.to(device).view(dtype)
        forms = [dense, turned.T, spaced[::2, 1::3], scalar[0, 0], single[0, ::20], empty[:0]]
        found[name] = forms
    return found


def raw(samples):
    return {
        name: [tensor.view(devices.RAW[tensor.element_size()]).cpu() for tensor in forms]
        for name, forms in samples.items()
    }


def save(how, root, state):
    """From a snapshot, or in one of the two ways that take none."""
    if how == "save":
        anyshard.save(root, state)
        return
    with anyshard.Checkpointer(root, memory=0 if how == "memory" else None) as checkpoints:
        checkpoints.save(1, state)


def every_dtype_and_stride_returns(device, folder, how):
    saved, loaded, on_host = samples(device, 0), samples(device, 1), samples("cpu", 2)
    save(how, folder / "run", saved)
    anyshard.load(folder / "run", loaded)
    anyshard.load(folder / "run", on_host)
    assert_same(raw(loaded), raw(samples("cpu", 0)))
    assert_same(raw(on_host), raw(samples("cpu", 0)))


def tensors_larger_than_the_ring_return(device, folder):
    def build(where, seed):
        torch.manual_seed(seed)
        weights = {"rows": torch.randn(3001, 1001).to(where)}
        weights["turned"] = torch.randn(1001, 701).to(where).T
        state = {"long": torch.randn(5_000_003).to(where), "model": torch.nn.ParameterDict(weights)}
        return state | {"spaced": torch.randn(1500, 2002).to(where)[:, ::2]}

    def values(state):
        return [state["long"], state["spaced"], *state["model"].values()]

    ring.BUFFER_BYTES = 1 << 20
    for how in ("snapshot", "save"):
        save(how, folder / how, build(device, 0))
        for where in (device, "cpu"):
            anyshard.load(folder / how, loaded := build(where, 1))
            assert_same(values(loaded), values(build("cpu", 0)))


def one_pinned_buffer_serves_every_save(device, folder):
    copier, made = devices.device_for(device), []
    allocate = copier.allocate

    def record(size):
        made.append(allocate(size))
        return made[-1]

    copier.allocate = record
    state = {"weights": torch.zeros(1 << 22, device=device)}
    with anyshard.Checkpointer(folder) as checkpoints:
        for step in (1, 2, 3):
            state["weights"].fill_(step)
            checkpoints.save(step, state)
    (buffer,) = [memory for memory in made if len(memory) >= state["weights"].nbytes]
    can_pin = hasattr(torch.get_device_module(device), "cudart")
    assert torch.from_numpy(buffer).is_pinned() == can_pin
    for step in (1, 2, 3):
        assert (anyshard.open(folder / f"checkpoint-{step}")["weights"] == step).all()


def a_model_built_in_inference_mode_loads(device, folder):
    saved = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))
    anyshard.save(folder / "first", {"model": saved})
    for is_loaded_within in (True, False):
        with torch.inference_mode():
            layers = torch.nn.Linear(8, 8, device=device), torch.nn.BatchNorm1d(8, device=device)
        model = torch.nn.Sequential(*layers)
        with torch.inference_mode(is_loaded_within):
            anyshard.load(folder / "first", {"model": model})
            path = anyshard.save(folder / f"again-{is_loaded_within}", {"model": model})
        assert_same(model.state_dict(), saved.state_dict())
        assert_same(anyshard.open(path)["model/0.weight"], saved[0].weight)


def a_failed_copy_spoils_no_later_load(device, folder):
    values = torch.arange(16.0).view(4, 4)
    anyshard.save(folder / "run", {"values": values})
    model = torch.nn.Module()
    model.register_buffer("rows", torch.zeros(4, device=device).expand(4, 4))
    anyshard.save(folder / "rows", {"model": torch.nn.ParameterDict({"rows": values})})
    try:
        anyshard.load(folder / "rows", {"model": model})
    except anyshard.CheckpointError as error:
        assert "single memory location" in str(error), error
    else:
        raise AssertionError("four rows were loaded into the memory of one")
    anyshard.load(folder / "run", state := {"values": torch.zeros(4, 4, device=device)})
    assert_same(state["values"], values)


def generators_and_new_tensors_return_to_the_device(device, folder):
    torch.manual_seed(0)
    history = [torch.rand(5, device=device)]
    anyshard.save(folder / "run", {"rng": anyshard.RNG(), "history": history})
    expected = torch.rand(5, device=device)
    anyshard.load(folder / "run", state := {"rng": anyshard.RNG(), "history": None})
    assert_same(torch.rand(5, device=device), expected)
    assert_same(state["history"], history)
    assert state["history"][0].device == device


def the_drop_in_saves_what_the_device_has_now(device, folder):
    """Its second save reuses the first one's description, and the tied weights share a copy."""
    from anyshard.integrations import dcp

    weight, moment = torch.zeros(3, 2, device=device), torch.zeros(5, device=device)
    for step in (1, 2):
        model = {"embed": weight.fill_(step).detach(), "head": weight.detach()}
        state = {"model": model, "moment": moment.fill_(-step).detach()}
        future = dcp.async_save(state, checkpoint_id=folder / str(step))
        weight.zero_(), moment.zero_()
        future.result()
        head = torch.zeros(3, 2, device=device)
        dcp.load({"model.head": head, "moment": moment}, checkpoint_id=folder / str(step))
        assert head.cpu().eq(step).all() and moment.cpu().eq(-step).all()
