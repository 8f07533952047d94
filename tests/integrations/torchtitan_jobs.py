"""What the ranks of test_torchtitan.py run, in torchtitan's environment."""

import errno
import hashlib
import os
import signal
from contextlib import closing, nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.tensor import DTensor

from support import faults, titan_cpu

# isort: split
# Only now, since torchtitan's modules choose their device as they are imported.
from torchtitan.components import checkpointer as stock

from anyshard.integrations import dcp
from anyshard.integrations.torchtitan import CheckpointManager

write_assets = titan_cpu.write_assets
STEPS = 8  # the schedule of the learning rate depends on it


def digest(tensor):
    whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    data = whole.detach().reshape(-1).contiguous().view(torch.uint8).numpy()
    return tuple(whole.shape), str(whole.dtype), hashlib.sha256(data).hexdigest()


def gather(run):
    """The state of all ranks, read from the live objects with no checkpoint code."""
    mine = {}
    for model in run.models:
        mine |= {f"model/{name}": digest(tensor) for name, tensor in model.named_parameters()}
    for optimizer in run.optimizers:
        for group in optimizer.param_groups:
            for name, parameter in zip(group["param_names"], group["params"], strict=True):
                mine[f"optimizer/{name}/lr"] = group["lr"]
                for key, tensor in sorted(optimizer.state.get(parameter, {}).items()):
                    mine[f"optimizer/{name}/{key}"] = digest(tensor)
    mine["step"] = run.engine.state_dict()["step"]
    mine["tokens"] = run.engine.ntokens_seen
    mine["epoch"] = run.schedulers[0].last_epoch
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    return {name: value for theirs in everyone for name, value in theirs.items()}


def _build(home, output, manager, seed, layout, options):
    os.environ.update(options.pop("variables", {}))
    if manager == "swapped":
        stock.dcp.dcp = dcp
        options_of = stock.dcp.StagingOptions  # torchtitan asks for what needs an accelerator
        on_cpu = {"use_pinned_memory": False, "use_non_blocking_copy": False}
        stock.dcp.StagingOptions = lambda **given: options_of(**given | on_cpu)
    if "purge_exempt" in options:
        from torchtitan.config import Function

        options["purge_exempt"] = Function.Config(fn=options["purge_exempt"].__contains__)
    kind = CheckpointManager if manager == "ours" else stock.CheckpointManager
    options = {"interval": 2, "last_save_model_only": False} | options
    return titan_cpu.build(home, output, kind, options, seed=seed, steps=STEPS, **layout)


def _kill_in_save(run, step):
    """Kill all ranks when rank 0 has written that step, and is about to rename its manifest."""
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, os.getpid())
    folder, rename = os.path.join(run.manager.folder, f"step-{step}"), os.replace

    def replace(source, target, **options):
        if os.fspath(target) == os.path.join(folder, "anyshard.json"):
            for process in reversed(everyone):
                os.kill(process, signal.SIGKILL)
        rename(source, target, **options)

    os.replace = replace


def train(
    home,
    output,
    manager,
    *,
    seed,
    stop=STEPS,
    kill=None,
    full=None,
    resave=None,
    layout=None,
    **options,
):
    """Run `Trainer.train` up to the step `stop`.

    The save of the step `kill` is killed, and that of the step `full` finds the disk full. `resave`
    names one more save at the end, since torchtitan's pipelines cannot train on this torch.

    Returns the state before each step and at the end, by step.
    """
    run, states = _build(home, output, manager, seed, layout or {}, options), {}

    def should_continue_training():
        state = gather(run)
        states[state["step"]] = state
        return state["step"] < stop

    run.trainer.should_continue_training = should_continue_training
    if kill is not None:
        _kill_in_save(run, kill)
    fault = nullcontext()
    if full is not None:
        no_space = faults.After(0, ["write"], faults.failing(errno.ENOSPC))
        fault = faults.intercept(os.path.join(run.manager.folder, f"step-{full}"), no_space)
    with fault, closing(run.trainer):
        run.trainer.train()
        if resave is not None:
            run.manager.save(resave, last_step=True)
    return states


def error_of_train(*args, **options):
    with pytest.raises((Exception, CheckpointException)) as caught:
        train(*args, **options)
    return str(caught.value)


def export(home, output, **options):
    """Resume, and make the last save. Returns what it should hold, and the model as rounded."""
    run = _build(home, output, "ours", 0, {}, {"last_save_model_only": True} | options)
    assert run.manager.load()
    weights = {name: t.to(torch.bfloat16) for name, t in run.models[0].state_dict().items()}
    if options.get("last_save_in_hf"):
        weights = run.manager.sd_adapter.to_hf(weights)
    expected = {name: digest(tensor) for name, tensor in weights.items()}
    assert run.manager.save(STEPS + 1, last_step=True)
    run.trainer.close()
    parameters = run.models[0].named_parameters()
    return expected, {f"model/{name}": digest(p.bfloat16().float()) for name, p in parameters}


def is_old():
    return titan_cpu.IS_OLD


def run_example(code):
    config = SimpleNamespace()
    exec(code, {"config": config})
    return config.checkpointer._owner is CheckpointManager
