"""Who writes Llama's weights, and how evenly they travel. No data moves."""

from collections import Counter

import numpy as np
import pytest

from anyshard.engine.save import schedule
from anyshard.engine.save.census import build_census, group_locally
from anyshard.engine.save.plan import make_plan
from anyshard.engine.shards import EntrySpec
from anyshard.layout import Box, Layout


def llama(layers, width=4096, hidden=14336):
    """The shapes of Llama-8B's weights, for 32 layers."""
    layer = dict.fromkeys("qo", (width, width)) | dict.fromkeys("kv", (1024, width))
    layer |= {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    layer |= dict.fromkeys(["norm1", "norm2"], (width,))
    shapes = {f"layers.{i}.{key}": shape for i in range(layers) for key, shape in layer.items()}
    return shapes | dict.fromkeys(["embed", "head"], (128256, width))


def model_files(shapes, hosts, shards=None, dtype="bfloat16"):
    """Under FSDP; or under HSDP, if each `shards` consecutive ranks are one replica."""
    shards, outlines, groups = shards or len(hosts), [], {}
    specs = {key: EntrySpec(f"model/{key}", dtype, "parameter", key=key) for key in shapes}
    for shard in range(shards):
        layouts = {}
        for shape in set(shapes.values()):
            rows = -(-shape[0] // shards)
            box = Box((shard * rows, *[0] * len(shape[1:])), (rows, *shape[1:]))
            layouts[shape] = Layout.box(shape, box)
        outline, its = group_locally([(specs[k], layouts[shape]) for k, shape in shapes.items()])
        outlines.append(outline)
        groups |= its
    census = build_census(outlines * (len(hosts) // shards), groups, hosts)
    return [file for file in make_plan(census, (), 0).files if file.weights]


def eight_a_host(size):
    return [rank - rank % 8 for rank in range(size)]


@pytest.mark.parametrize("dtype, width", [("bfloat16", 2), ("float32", 4)])
def test_the_critical_path_is_little_more_than_what_a_rank_sends(dtype, width):
    shapes = llama(32)
    steps = list(schedule.steps_backwards(model_files(shapes, [0] * 8, dtype=dtype), 8))
    each_sends = width * sum(map(np.prod, shapes.values())) / 8 * 7 / 8
    assert sum(step.sent.sum() for step in steps) == 8 * each_sends
    assert sum(max(*step.sent, *step.received) for step in steps) <= 1.3 * each_sends


@pytest.mark.parametrize(
    "hosts",
    [eight_a_host(64), eight_a_host(512), [rank % 32 for rank in range(256)], [0] * 30 + [30, 31]],
    ids=["64", "512", "interleaved", "unequal"],
)
def test_no_host_writes_much_more_of_the_weights_than_it_must(hosts):
    files, by_host = model_files(llama(32), hosts), Counter()
    for file in files:
        by_host[hosts[file.writer]] += sum(weight.nbytes for weight in file.weights)
    largest = max(weight.nbytes for file in files for weight in file.weights)
    assert max(by_host.values()) <= 1.25 * max(2 * by_host.total() / len(set(hosts)), largest)


def test_a_hosts_ranks_share_its_weights_evenly():
    by_rank = np.zeros(16)
    for file in model_files(llama(64), eight_a_host(16)):
        by_rank[file.writer] += sum(weight.nbytes for weight in file.weights)
    assert by_rank.max() <= 1.05 * by_rank.min()


def test_with_one_writer_a_host_they_have_all_positions_on_their_hosts():
    shapes = dict.fromkeys(map(str, range(16)), (128, 8))
    positions = Counter(file.writer % 8 for file in model_files(shapes, eight_a_host(128)))
    assert positions == dict.fromkeys(range(8), 2)


def test_under_hsdp_weights_come_from_the_writers_own_replica():
    senders, fetched = schedule.Senders(), 0
    for step in schedule.steps_backwards(model_files(llama(2), eight_a_host(32), shards=8), 32):
        for window in step.fetches:
            assert set(senders.of(window)[0] // 8) == {window.writer // 8}
            fetched += 1
    assert fetched
