"""What it costs to coordinate thousands of ranks, beside the targets.

Stand-ins for the ranks' processes run the library against a real TCPStore on a small state, and
real ranks check their counts. The real planners give the figures for Llama's shapes.
See docs/performance.md#thousands-of-ranks for what is real and what is simulated.
"""

import argparse
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import TESTS
from scaling import job, planners, report

from support import ranks
from support.counted_ranks import by_phase


def simulate(world, parent, real_run=None):
    """The stand-ins' counts, by phase. Given a `real_run`, they restore that in place of theirs.

    The readers of a shared read follow from the names of the files, which are random.
    """
    paths = [str(Path(__file__).parent), str(TESTS), *filter(None, sys.path)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    with tempfile.TemporaryDirectory(dir=parent) as folder, ThreadPoolExecutor(1) as pool:

        def run(part):
            result = Path(folder, f"{part}.pickle")
            command = [sys.executable, "-m", "scaling.simulate", part, str(world), folder, result]
            subprocess.run(command, env=environment, check=True)
            return pickle.loads(result.read_bytes())

        saves = run("saves")  # they are timed, so they have the machine to themselves
        if real_run is not None:
            shutil.rmtree(Path(folder, "run"))
            shutil.copytree(real_run, Path(folder, "run"))
        copies = pool.submit(run, "copies")
        restores = [run("shared"), run("restore")]  # in turn, since each takes much memory
        return _joined([saves, *restores, copies.result()])


def run_real(world, folder):
    results = [ranks.run(world, job.on_real_rank, p, folder, deadline=3600) for p in job.PARTS]
    return _joined(map(by_phase, results))


def _joined(parts):
    return {name: counts for phases in parts for name, counts in phases.items()}


def whole_hosts(text):
    if int(text) % job.PER_HOST or int(text) < 2 * job.PER_HOST:
        raise argparse.ArgumentTypeError(f"give two or more hosts of {job.PER_HOST} ranks")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=whole_hosts, nargs="+", default=[64, 512, 4096])
    parser.add_argument("--real", type=whole_hosts, default=64, help="how many real ranks")
    parser.add_argument("--folder", default="/dev/shm", help="for the small checkpoints")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        real = run_real(options.real, folder)
        checked = simulate(options.real, options.folder, real_run=Path(folder, "run"))
    sizes = sorted({*options.ranks, options.real})
    simulated = {w: checked if w == options.real else simulate(w, options.folder) for w in sizes}
    report.print_targets(simulated, real)
    print()
    predicted = report.print_check(checked, real)
    print(f"\nThe real planners for {sizes[-1]:,} ranks, on Llama-70B's shapes:\n")
    planners.print_times(sizes[-1])
    if not predicted:
        sys.exit("the stand-ins do not predict the real ranks, so their figures mean nothing")


if __name__ == "__main__":
    main()
