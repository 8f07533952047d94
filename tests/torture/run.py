"""Causes every kind of fault on real ranks, prints the counts, and exits 1 if a promise broke."""

import argparse
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import conftest  # noqa: F401  (keeps the ranks on loopback and on one thread each)

from torture import damage, failures, histories, kills, nodes, outages, power
from torture.callers import ByDropIn

ROWS = {
    "kills": (kills, lambda count, seed: kills.run(count, seed)),
    "dcp": (kills, lambda count, seed: kills.run(-(-count // 4), seed, calls=ByDropIn)),
    "power": (power, lambda count, seed: power.run(seed)),
    "damage": (damage, lambda count, seed: damage.run(count, seed)),
    "failures": (failures, lambda count, seed: failures.run(seed)),
    "nodes": (nodes, lambda count, seed: nodes.run()),
    "histories": (histories, lambda count, seed: histories.run(count, seed)),
    "outages": (outages, lambda count, seed: outages.run(-(-count // 5), seed)),
}
_COUNT = "of kills, damages and histories; a quarter of it for dcp, and a fifth for outages"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help=_COUNT)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=ROWS, action="append", help="may be given several times")
    options, failed = parser.parse_args(), False
    for name in options.only or ROWS:
        (module, run), began = ROWS[name], time.monotonic()
        tally = run(options.count, options.seed)
        print(f"{name}: {module.__doc__.splitlines()[0]} ({time.monotonic() - began:.0f} s)")
        tally.show(module.PROMISES)
        failed |= bool(tally.broken)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
