"""`anyshard.integrations.dcp` beside `Checkpointer` and tuned DCP, without `get_state_dict`."""

from collections import defaultdict
from contextlib import closing
from functools import partial
from statistics import median

import harness
import peers
from harness import ratio, run, timed

import anyshard
from anyshard.integrations import dcp


def _time_saves(options, folder):
    harness.silence_peers()
    state, samples = harness.with_adamw(harness.llama(options)), defaultdict(list)
    with (
        closing(peers.Anyshard(state, folder / "checkpointer")) as checkpointer,
        closing(peers.DropIn(state, folder / "drop-in")) as drop_in,
        closing(peers.DcpTuned(state, folder / "dcp")) as tuned,
    ):
        for _ in range(3 * options.repeats + 1):  # the target is close to the noise
            for contender in (checkpointer, drop_in, tuned):
                contender.prepared = peers.dcp_state(state)
                blocked = timed(contender.begin)
                samples[contender].append((blocked, blocked + timed(contender.end)))
                harness.discard(contender.path)
    return [[median(c) for c in zip(*found[1:], strict=True)] for found in samples.values()]


def _time_loads(options, folder):
    state, samples = harness.with_adamw(harness.llama(options)), []
    objects, dicts = folder / "objects", folder / "dicts"
    anyshard.save(objects, state)
    dcp.save(peers.dcp_state(state), checkpoint_id=dicts)
    for path in (objects, dicts):
        harness.set_cache(path, warm=True)
    for _ in range(3 * options.repeats + 1):
        first = timed(partial(anyshard.load, objects, state))
        second = timed(partial(dcp.load, peers.dcp_state(state), checkpoint_id=dicts))
        samples.append((first, second))
    return [median(column) for column in zip(*samples[1:], strict=True)]


def drop_in(options, folder):
    checkpointer, ours, tuned = run(2, _time_saves, options, folder)
    ratio("Drop-in, blocked, over Checkpointer", ours[0], checkpointer[0], "<=", 1.1)
    ratio("Drop-in, durable, over Checkpointer", ours[1], checkpointer[1], "<=", 1.1)
    ratio("Drop-in, blocked, over tuned DCP", ours[0], tuned[0], "<=", 0.5)
    objects, dicts = run(2, _time_loads, options, folder)
    ratio("Drop-in, warm load, over anyshard.load", dicts, objects, "<=", 1.1)
