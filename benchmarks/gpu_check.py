"""Runs the device tests and a benchmark on an accelerator, and writes one report in Markdown.

It needs no package but torch and anyshard's dependencies. It fails if a test or a measurement does.
"""

import argparse
import os
import platform
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BEGAN = time.monotonic()
REPOSITORY = Path(__file__).resolve().parents[1]
FOLDERS = [str(REPOSITORY / name) for name in ("src", "tests", "benchmarks")]
sys.path[:0] = FOLDERS
os.environ.update(PYTHONPATH=os.pathsep.join(sys.path), PYTHONWARNINGS="ignore")  # for the ranks
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
# A TCPStore asks DNS for the name of each client, and a lost answer stalls it.
os.environ.update(RES_OPTIONS="attempts:0", TORCH_CPP_LOG_LEVEL="ERROR")

import gpu_speed  # noqa: E402
import torch  # noqa: E402

import anyshard  # noqa: E402
from support import accelerators, device_cases, needs, ranks  # noqa: E402

CASE_SECONDS = 60
PART_SECONDS = 150


class Check:
    """One run. What is still to be done when its time is up is reported as not run."""

    def __init__(self, options):
        self.options, self.deadline = options, BEGAN + options.seconds
        self.kind = accelerators.LIKE_CUDA if options.simulated else accelerators.REAL
        self.failures, self.not_run = {}, []

    def attempt(self, name, run, seconds):
        """Call `run(folder, deadline)` with an empty folder. Returns whether it succeeded."""
        seconds = min(seconds, int(self.deadline - time.monotonic()))
        if seconds < 5:
            self.not_run.append(name)
            return False
        with tempfile.TemporaryDirectory(dir=self.options.folder) as folder:
            try:
                run(Path(folder), seconds)
            except AssertionError as error:  # it has the rank's traceback
                self.failures[name] = str(error)
        print("FAILED" if name in self.failures else "ok", name, file=sys.stderr, flush=True)
        return name not in self.failures

    def run_cases(self):
        """Returns how many passed, and how many there are."""
        cases = list(device_cases.CASES)
        if not self.options.simulated and torch.cuda.is_available():
            cases += device_cases.CUDA_CASES
        cases = [case for case in cases if self.options.only in case.name]
        half = (time.monotonic() + self.deadline) / 2  # the rest is kept for the benchmark

        def run(case):
            seconds = min(CASE_SECONDS, int(half - time.monotonic()))
            return self.attempt(case.name, lambda *args: case.run(self.kind, *args), seconds)

        with ThreadPoolExecutor(min(4, os.cpu_count())) as pool:
            return sum(pool.map(run, cases)), len(cases)

    def run_benchmark(self):
        """Returns seconds, by the name of the measure."""
        with tempfile.NamedTemporaryFile("r") as results:
            for part in gpu_speed.PARTS:

                def run(folder, deadline, part=part):
                    args = part, folder, self.options.gigabytes, results.name
                    accelerators.run(
                        self.kind, gpu_speed.measure, *args, backend="gloo", deadline=deadline
                    )

                self.attempt(f"benchmark: {part.__name__}", run, PART_SECONDS)
            return {name: float(value) for name, value in (line.split("\t") for line in results)}


def device_name(device):
    if device.type == "sim":
        return "the simulated device, so the times say nothing of a GPU"
    name = torch.get_device_module(device).get_device_name(device)
    return f"{name} (1 of {torch.accelerator.device_count()})"


def table(figures, nbytes):
    yield "| Measure | Seconds | State's GB/s | Over the bus's floor |"
    yield "| --- | --- | --- | --- |"
    for name, seconds in figures.items():
        is_inbound = name.endswith(("cold load", "to the device"))
        floor = figures.get("Bus, to the device" if is_inbound else "Bus, to the host")
        ratio = f"{seconds / floor:.2f}" if floor else ""
        yield f"| {name} | {seconds:.3f} | {nbytes / seconds / 1e9:.2f} | {ratio} |"


def report(check, device, passed, cases, figures):
    options, shapes = check.options, gpu_speed.shapes(check.options.gigabytes)
    nbytes = gpu_speed.state_bytes(shapes)
    yield f"`make gpu-check` took {time.monotonic() - BEGAN:.0f} s on {device}."
    yield (
        f"It ran anyshard {anyshard.__version__}, torch {torch.__version__} and Python "
        f"{platform.python_version()}, with {os.cpu_count()} CPU cores and checkpoints on "
        f"{needs.file_system(options.folder)}."
    )
    yield f"\n{passed} of {cases} device tests passed.\n"
    yield (
        f"The state is {nbytes / 1e9:.2f} GB: {len(shapes)} fp32 weights with AdamW's moments, on "
        "one rank. Saves and loads were timed once. The bus and the steps are the best of three.\n"
    )
    yield from table(figures, nbytes)
    if check.not_run:
        yield f"\nThere was no time for: {', '.join(check.not_run)}."
    for name, traceback in check.failures.items():
        lines = [line[:200] for line in traceback.splitlines()[-25:]]
        yield "\n".join([f"\nThis failed: {name}\n", "```text", *lines, "```"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulated", action="store_true", help="without a GPU, and small")
    parser.add_argument("--gigabytes", type=float, help="of the state: 10, or 0.02 if simulated")
    parser.add_argument("--folder", type=Path, default=REPOSITORY / "runs", help="for checkpoints")
    parser.add_argument("--report", type=Path, default=REPOSITORY / "runs/gpu-check.md")
    parser.add_argument("--seconds", type=int, default=450, help="after which nothing more is run")
    parser.add_argument("--only", default="", help="the tests whose names have this")
    options = parser.parse_args()
    options.gigabytes = options.gigabytes or (0.02 if options.simulated else 10)
    if not (options.simulated or torch.accelerator.is_available()):
        parser.error(f"torch {torch.__version__} finds no accelerator. --simulated needs none")
    for folder in (options.folder, options.report.parent):
        folder.mkdir(parents=True, exist_ok=True)
    preloaded = ["gpu_speed", "support.device_cases", "torch._dynamo", "anyshard.run.checkpointer"]
    ranks.CONTEXT.set_forkserver_preload(preloaded)
    check = Check(options)
    (device,) = accelerators.run(check.kind, device_name)
    passed, cases = check.run_cases()
    text = "\n".join(report(check, device, passed, cases, check.run_benchmark())) + "\n"
    options.report.write_text(text)
    print(text)
    print(f"The report is in {options.report}", file=sys.stderr)
    return 1 if check.failures or check.not_run else 0


if __name__ == "__main__":
    sys.exit(main())
