"""How small checkpoints get, and what lossy moments do to training.

python benchmarks/compression.py [--model NAME] [--only size|loss] [--plot FILE] [--quick]

Sizes are of SmolLM2-135M's shapes after some real AdamW steps on text. Losses are of the demo's
model, resumed from each kind of checkpoint.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import harness
import matplotlib.figure
import torch
from offload import smollm

import anyshard

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))

import train as demo

SIZES = {
    "exact": {},
    "lossless": {"compress": "lossless"},
    "int8": {"compress": "int8"},
    "int4 without masters": {"compress": "int4", "omit": "masters"},
}
# Training amplifies any change. "last bit" shows how far the smallest possible one takes it.
LOSS_TARGETS = {"int8": 0.2, "int4": 1.0, "dropped moments": None, "last bit": None}


def fit(state, tokens, steps, batch=12):
    losses = []
    for step in steps:
        sequences = demo.batch_for(step, tokens, batch, 64)
        loss = state["model"](sequences, labels=sequences, use_cache=False).loss
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
        losses.append(loss.item())
    return losses


def state_of(model, rate):
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, foreach=False)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=10)
    return {"model": model, "optimizer": optimizer, "scheduler": warmup}


def mixed_precision_state(args, root):
    """Trained in fp32, which a CPU is quicker at, and loaded as bf16 weights with masters."""
    model, tokenizer = demo.build_model(args.model)
    if args.model is None:
        model = smollm(torch.float32, args.quick)
    state = state_of(model, 3e-5 if args.model else 3e-4)
    fit(state, demo.build_tokens(tokenizer), range(2 if args.quick else 8), batch=1)
    anyshard.save(root / "fp32", state)
    state = state_of(model.bfloat16(), 0.0)
    anyshard.reload(anyshard.offload(state["optimizer"], master_weights=True))
    anyshard.load(root / "fp32", state)
    return state


def measure_sizes(args, root):
    state, exact = mixed_precision_state(args, root), None
    print("| Checkpoint | All bytes | Smaller by | Save | Load |\n" + "| --- " * 5 + "|")
    for name, options in SIZES.items():
        with anyshard.Checkpointer(root / name, **options) as checkpoints:
            began = time.perf_counter()
            path = checkpoints.save(1, state).result()
            saved = time.perf_counter()
        size = sum(file.stat().st_size for file in Path(path).rglob("*") if file.is_file())
        exact = exact or size
        loading = time.perf_counter()
        anyshard.load(path, state)
        seconds = saved - began, time.perf_counter() - loading
        if name == "int8":  # or the next save would start from rounded moments
            anyshard.load(root / "exact", state)
        speeds = " | ".join(f"{s:.1f} s, {exact / s / 1e6:.0f} MB/s" for s in seconds)
        shrunk = f"{1 - size / exact:.1%} ({exact / size:.2f}x)"
        print(f"| {name} | {size / 1e6:.1f} MB | {shrunk} | {speeds} |", flush=True)
    return [("int4 without masters", "smaller by", 100 * (1 - size / exact), ">=", 77, "%")]


def measure_losses(args, root):
    start, count = (10, 10) if args.quick else (args.start, 200)
    model, tokenizer = demo.build_model()
    state, tokens = state_of(model, 3e-3), demo.build_tokens(tokenizer)
    fit(state, tokens, range(1, start + 1))
    for name in ("exact", "int8", "int4"):
        anyshard.save(root / name, state, compress=None if name == "exact" else name)
    steps, curves = range(start + 1, start + count + 1), {}
    for name in ("exact", *LOSS_TARGETS):
        state = state_of(demo.build_model()[0], 3e-3)
        anyshard.load(root / (name if name.startswith("int") else "exact"), state)
        if name == "dropped moments":
            state["optimizer"].state.clear()
        if name == "last bit":
            for fields in state["optimizer"].state.values():
                fields["exp_avg"].nextafter_(torch.tensor(0.0))
        curves[name] = fit(state, tokens, steps)
    gaps = {
        name: [100 * (a / b - 1) for a, b in zip(curves[name], curves["exact"], strict=True)]
        for name in LOSS_TARGETS
    }
    plot(steps, curves, gaps, args.plot)
    print("| Resume | Mean gap | Mean size of the gap | Largest gap |\n" + "| --- " * 4 + "|")
    rows = []
    for name, gap in gaps.items():
        size = statistics.fmean(map(abs, gap))
        print(
            f"| {name} | {statistics.fmean(gap):+.3f}% | {size:.3f}% | {max(gap, key=abs):+.2f}% |"
        )
        if (target := LOSS_TARGETS[name]) is not None:
            means = statistics.fmean(curves[name]) / statistics.fmean(curves["exact"])
            readings = {
                "gap of the mean losses": 100 * abs(means - 1),
                "mean size of the gap": size,
            }
            for about, value in readings.items():
                rows.append((f"Loss, {count} steps, {name}", about, value, "<=", target, "%"))
    return rows


def plot(steps, curves, gaps, path):
    figure = matplotlib.figure.Figure(figsize=(8, 5.5), layout="constrained")
    above, below = figure.subplots(2, sharex=True)
    colors = {"exact": "black", "int8": "#0072b2", "int4": "#009e73", "dropped moments": "#d55e00"}
    colors["last bit"] = "#999999"
    for name, color in reversed(colors.items()):
        above.plot(steps, curves[name], color=color, linewidth=0.9, label=name)
        if name in gaps:
            below.plot(steps, gaps[name], color=color, linewidth=0.9)
    above.set(ylabel="training loss", title="The demo's model after a resume")
    above.legend(frameon=False, ncols=3, reverse=True)
    below.set_yscale("symlog", linthresh=1)
    below.yaxis.set_major_formatter("{x:g}%")
    below.set(xlabel="step", ylabel="gap to the exact resume\n(linear within 1%)")
    below.grid(axis="y", linewidth=0.3)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="for sizes: a folder, or a model in the Hugging Face cache")
    parser.add_argument("--only", choices=["size", "loss"])
    parser.add_argument("--start", type=int, default=150, help="the step that losses resume from")
    parser.add_argument("--plot", type=Path, default=harness.RUNS / "resume-loss.png")
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary one")
    parser.add_argument("--quick", action="store_true", help="a tiny model and a few steps")
    args = parser.parse_args()
    rows = []
    for part, measure in (("size", measure_sizes), ("loss", measure_losses)):
        if args.only in (None, part):
            with tempfile.TemporaryDirectory(dir=args.folder) as root:
                rows += measure(args, Path(root))
            print(flush=True)
    print("| Measure | Figures | Result | Target | |\n" + "| --- " * 5 + "|")
    for row in rows:
        harness.row(*row)


if __name__ == "__main__":
    main()
