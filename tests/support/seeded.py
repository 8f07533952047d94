"""The part of a sweep that runs by default. `make test-all` runs the rest too.

ANYSHARD_TEST_SEED chooses another part.
"""

import os
import random

SEED = int(os.getenv("ANYSHARD_TEST_SEED", "0"))


def partners(case, cases, count):
    """`case` itself and `count` others. Over all cases, each is a partner equally often."""
    ring = random.Random(SEED).sample(list(cases), len(cases))
    start = ring.index(case)
    return (ring[start:] + ring[:start])[: count + 1]
