"""What offloading AdamW to a folder saves in memory and costs in time, on SmolLM2-135M's shapes.

python benchmarks/offload.py [--folder DIR] [--threads N] [--quick]

Each job runs in a process of its own. Memory is the resident set, as Linux reports it.
"""

import argparse
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import harness
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import anyshard

MB = 1e6


def smollm(dtype, quick):
    torch.manual_seed(0)
    small = {"num_hidden_layers": 2, "vocab_size": 1024} if quick else {}
    return LlamaForCausalLM._from_config(LlamaConfig(**harness.SMOLLM2_135M | small), dtype=dtype)


def resident(field="VmRSS"):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def peak(action):
    Path("/proc/self/clear_refs").write_text("5")
    action()
    return resident("VmHWM")


def optimizer_for(model, folder, **options):
    """bf16 weights get masters, which without a folder stay in memory."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, **options)
    masters = model.dtype is torch.bfloat16
    if folder is not None:
        return anyshard.offload(optimizer, to=folder, master_weights=masters)
    if masters:
        anyshard.reload(anyshard.offload(optimizer, master_weights=True))
    return optimizer


def backward(model):
    tokens = torch.randint(model.config.vocab_size, (1, 2))  # activations would only add slack
    model(tokens, labels=tokens, use_cache=False).loss.backward()


def train(state):
    state["optimizer"].zero_grad()
    backward(state["model"])
    state["optimizer"].step()


def build(dtype, quick, folder):
    model = smollm(dtype, quick)
    return {"model": model, "optimizer": optimizer_for(model, folder)}


def training_job(dtype, quick, root, offloaded):
    state = build(dtype, quick, root / "scratch" if offloaded else None)
    train(state)
    found = {"steady": peak(lambda: train(state)), "between": resident()}
    saved = state["optimizer"].state_dict()
    tensors = [value for fields in saved["state"].values() for value in fields.values()]
    found["state"] = sum(t.nbytes for t in [*tensors, *saved.get("master_weights", {}).values()])
    found["weights"] = sum(parameter.nbytes for parameter in state["model"].parameters())

    def save():
        with anyshard.Checkpointer(root / "run") as checkpoints:
            checkpoints.save(3, state)
            train(state)

    return found | ({"save": peak(save)} if offloaded else {})


def resuming_job(dtype, quick, root):
    state = build(dtype, quick, root / "other scratch")

    def resume():
        with anyshard.Checkpointer(root / "run") as checkpoints:
            assert checkpoints.restore(state).step == 3
        train(state)

    return peak(resume)


def timing_job(dtype, quick, root, threads, options):
    """Median seconds of a step in memory and of one from files. They take turns."""
    model = smollm(dtype, quick)
    backward(model)
    torch.set_num_threads(threads)
    optimizers = [optimizer_for(model, to, **options) for to in (None, root / "scratch")]
    seconds = [[], []]
    for _ in range(6):
        for optimizer, taken in zip(optimizers, seconds, strict=True):
            began = time.perf_counter()
            optimizer.step()
            taken.append(time.perf_counter() - began)
    return [statistics.median(taken[1:]) for taken in seconds]


def alone(job, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(job, *args).result()


def measure(dtype, quick, root, threads):
    """Rows of: the measure, its value, its target, and whether that is met."""
    plain, ours = (
        alone(training_job, dtype, quick, root, offloaded) for offloaded in (False, True)
    )
    for key, when in (("steady", "at the peak of a step"), ("between", "between steps")):
        saved = plain[key] - ours[key]
        share = saved / ours["state"]
        value = f"{saved / MB:.0f} MB, {share:.0%} of {ours['state'] / MB:.0f} MB"
        yield f"Memory saved {when}", value, "at least 80%", share >= 0.8
    extra = alone(resuming_job, dtype, quick, root) - ours["steady"]
    name, target = "Peak from restore through the first step", "at most +256 MB"
    yield name, f"{extra / MB:+.0f} MB", target, extra <= 256 * MB
    extra = ours["save"] - ours["steady"] - ours["weights"]
    yield "Peak in a save, less the weights", f"{extra / MB:+.0f} MB", target, extra <= 256 * MB
    for options in ({}, {"fused": True}) if dtype is torch.float32 else ({},):
        before, after = alone(timing_job, dtype, quick, root, threads, options)
        value = f"{after / before:.2f}x ({after:.2f} s against {before:.2f} s)"
        if options:  # a fused step is one pass over the state, and the files add two
            yield "Step, warm cache, fused=True", value, "", None
        else:
            yield "Step, warm cache", value, "at most 2x", after <= 2 * before


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary one")
    parser.add_argument("--quick", action="store_true", help="a tiny model, and no verdicts")
    parser.add_argument("--threads", type=int, default=1, help="torch's, in the timed steps")
    args = parser.parse_args()
    multiprocessing.set_forkserver_preload(["__main__"])
    print("| State | Measure | Result | Target | |\n| --- | --- | --- | --- | --- |")
    missed = False
    for label, dtype in (("fp32", torch.float32), ("bf16 with masters", torch.bfloat16)):
        with tempfile.TemporaryDirectory(dir=args.folder) as root:
            for name, value, target, met in measure(dtype, args.quick, Path(root), args.threads):
                verdict = "" if args.quick or met is None else "met" if met else "MISSED"
                missed |= verdict == "MISSED"
                print(f"| {label} | {name} | {value} | {target} | {verdict} |", flush=True)
    return missed


if __name__ == "__main__":
    sys.exit(main())
