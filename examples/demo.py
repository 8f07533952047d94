"""Kills a job in the middle of a save, resumes it under another layout, and compares the losses.

Every job is examples/train.py under torchrun, on this machine's CPU.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table

TRAIN = Path(__file__).with_name("train.py")
LOSS = re.compile(r"step (\d+) loss (\S+)")
# Layouts sum in different orders and training amplifies the rounding, so only the first steps
# after the resume tell a right state from a wrong one.
CHECKED_STEPS, TOLERANCE = 10, 1e-4
PROMPT = "The value of the"

console = Console(markup=False, highlight=False, soft_wrap=True)


class Job:
    """One torchrun, and the losses that it has printed."""

    def __init__(self, log, ranks, parallel, root, options):
        self._held = socket.socket()  # keeps the port from others; torchrun can still listen on it
        self._held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._held.bind(("127.0.0.1", 0))
        port = self._held.getsockname()[1]
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}", TRAIN]
        command += [f"--parallel={parallel}", f"--root={root}", *options]
        local = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        self.log, self.losses = log, {}
        self.process = psutil.Popen(
            command,
            env=os.environ | local,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def _read(self):
        with self.log.open("w", buffering=1) as log:
            for line in self.process.stdout:
                log.write(line)
                if found := LOSS.match(line):
                    self.losses[int(found[1])] = float(found[2])
                elif line.startswith("anyshard: "):
                    console.print("  " + line.rstrip(), style="dim")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            signal_all(self.processes(), psutil.Process.kill)
        self.process.wait()
        self._reader.join()
        self._held.close()

    def processes(self):
        return [*self.process.children(recursive=True), self.process]

    def finish(self):
        if self.process.wait():
            self._reader.join()
            sys.exit(f"{self.log.read_text()[-4000:]}\nThe job failed. Its log is {self.log}")

    def kill_while_saving(self, root, step):
        """Send SIGKILL during the save of `step`, or of a later one. Returns its folder."""
        while self.process.poll() is None and not self.losses:
            time.sleep(0.01)
        processes = self.processes() if self.process.poll() is None else []
        while self.process.poll() is None:
            if max(self.losses) >= step and unfinished(root, step):
                # Frozen first, so that the save cannot finish between the look and the kill.
                signal_all(processes, psutil.Process.suspend)
                time.sleep(0.2)
                if folder := unfinished(root, step):
                    signal_all(processes, psutil.Process.kill)
                    return folder
                signal_all(processes, psutil.Process.resume)
            time.sleep(0.0005)
        self.finish()
        sys.exit("The job ended before a save could be caught. Give it more --steps")


def signal_all(processes, send):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            send(process)


def unfinished(root, step):
    """The folder of a save, from `step` on, that has begun to write and has not committed."""
    with suppress(FileNotFoundError):  # old checkpoints are pruned while we look
        for marker in root.glob("checkpoint-*/.anyshard-unfinished-*"):
            folder = marker.parent
            if int(folder.name.rpartition("-")[2]) >= step and any(folder.rglob("*.safetensors")):
                return None if (folder / "anyshard.json").exists() else folder
    return None


def compare(runs, folder):
    """Show the losses side by side. Returns the differences after the resume."""
    unbroken, killed, resumed = runs.values()
    first, last = min(resumed), max(unbroken)
    steps = {1, first - 1, first, first + 1, max(killed), last}
    table = Table("step", *runs, "difference", box=None, header_style="bold")
    for column in table.columns:
        column.justify = "right"
    for step in sorted(steps.union(range(0, last, max(1, last // 8))) & unbroken.keys()):
        cells = [f"{losses[step]:.6f}" if step in losses else "" for losses in runs.values()]
        difference = abs(unbroken[step] - (killed | resumed)[step])
        table.add_row(str(step), *cells, f"{difference:.1e}")
    console.print(table)

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    styles = [{"color": "0.8", "linewidth": 5}, {"color": "C3"}, {"color": "C0"}]
    for (label, losses), style in zip(runs.items(), styles, strict=True):
        axes.plot(list(losses), list(losses.values()), label=label, **style)
    axes.axvline(max(killed), color="C3", linestyle=":", label="SIGKILL during a save")
    axes.axvline(first - 1, color="C0", linestyle=":", label="last whole checkpoint")
    axes.set(xlabel="step", ylabel="loss", title="Killed during a save, resumed in another layout")
    axes.legend()
    figure.savefig(folder / "loss.png", dpi=150)
    (folder / "losses.json").write_text(json.dumps(runs))
    console.print(f"  plotted in {folder / 'loss.png'}")
    return [abs(unbroken[step] - loss) for step, loss in resumed.items()]


def generate(checkpoint, tokens):
    from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    prompt = tokenizer(PROMPT, add_special_tokens=False, return_tensors="pt")
    set_seed(0)
    output = model.generate(**prompt, max_new_tokens=tokens, do_sample=True, temperature=0.5)
    return tokenizer.decode(output[0], skip_special_tokens=True)


def heading(text):
    console.print(f"\n{text}", style="bold")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="such as HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, help="default: 300, or 9 with --model")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="default: runs")
    args = parser.parse_args()
    steps = args.steps if args.steps is not None else 9 if args.model else 300
    if steps < 3:
        parser.error("--steps must be at least 3")
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    every = steps // (3 if steps < 60 else 6)
    kill_at = max(2, steps * 2 // 3 // every) * every
    options = [f"--steps={steps}", *([f"--model={args.model}", "--batch=2"] if args.model else [])]
    args.out.mkdir(parents=True, exist_ok=True)
    folder = args.out / Path(tempfile.mkdtemp(prefix="demo-", dir=args.out)).name
    root, began = folder / "run", time.monotonic()

    heading(f"1. An unbroken run of {steps} steps: FSDP2 on 2 ranks")
    only_at_the_end = [*options, f"--save-every={steps}"]
    with Job(folder / "unbroken.log", 2, "fsdp", folder / "unbroken", only_at_the_end) as unbroken:
        unbroken.finish()

    heading("2. The same run, killed in the middle of a save")
    options.append(f"--save-every={every}")
    with Job(folder / "killed.log", 2, "fsdp", root, options) as killed:
        leftover = killed.kill_while_saving(root, kill_at)
    console.print(f"  SIGKILL left {leftover} with no manifest:")
    for path in sorted(path for path in leftover.rglob("*") if path.is_file()):
        console.print(f"    {path.relative_to(leftover)} ({path.stat().st_size:,} bytes)")

    heading("3. Resumed from the last whole checkpoint: tensor parallelism on 3 ranks")
    with Job(folder / "resumed.log", 3, "tp", root, options) as resumed:
        resumed.finish()
    expected = int(leftover.name.rpartition("-")[2]) - every
    if min(resumed.losses) != expected + 1:
        sys.exit(f"The job resumed after step {min(resumed.losses) - 1}, not {expected}")

    heading("4. The losses")
    runs = {"unbroken, FSDP2 x2": unbroken, "killed, FSDP2 x2": killed, "resumed, TP x3": resumed}
    differences = compare({label: job.losses for label, job in runs.items()}, folder)
    early = differences[:CHECKED_STEPS]
    console.print(
        f"  largest difference: {max(early):.1e} in the {len(early)} steps after the resume, "
        f"{max(differences):.1e} up to the end"
    )
    if not all(difference < TOLERANCE for difference in early):
        sys.exit("That is more than rounding explains")

    checkpoint = root / f"checkpoint-{steps}"
    heading(f"5. anyshard verify {checkpoint}")
    if subprocess.call([sys.executable, "-m", "anyshard", "verify", checkpoint]):
        sys.exit("The checkpoint did not pass")

    heading("6. Text from the checkpoint, through transformers' from_pretrained")
    console.print(f"  {generate(checkpoint, 32 if args.model else 48)!r}")
    console.print(f"\nDone in {time.monotonic() - began:.0f} s. Everything is in {folder}")


if __name__ == "__main__":
    main()
