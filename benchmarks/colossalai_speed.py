"""Our `CheckpointIO` beside ColossalAI's own, under ZeRO-2 in bf16: time blocked, and memory.

It runs on CPU ranks with the tests' stubs. ColossalAI's asynchronous saver gets a plain thread in
place of TensorNVMe's writer, and ordinary memory in place of pinned.
"""

import argparse
import ctypes
import gc
import logging
import statistics
import tempfile
from pathlib import Path

import harness
import torch
import torch.distributed as dist

from support import colossal

MB = 10**6


def boosted(options):
    from colossalai.booster import Booster
    from colossalai.booster.plugin import LowLevelZeroPlugin
    from transformers import LlamaConfig, LlamaForCausalLM

    small = {"num_hidden_layers": 2, "vocab_size": 1024} if options.quick else {}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**harness.SMOLLM2_135M | small))
    model.to_empty(device="cpu").tie_weights()
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.uniform_(-0.1, 0.1)
    booster = Booster(plugin=LowLevelZeroPlugin(2, "bf16", overlap_communication=False))
    model, optimizer, *_ = booster.boost(model, torch.optim.AdamW(model.parameters()))
    booster.backward(sum(parameter.sum() for parameter in model.parameters()), optimizer)
    optimizer.step()
    optimizer.zero_grad()
    return booster, model, optimizer


def measure(options, booster, model, optimizer, use_async, sync):
    """The median seconds that the two calls block, and the largest rank's extra bytes."""

    def save():
        sharded = {"shard": True, "use_async": use_async}
        booster.save_model(model, str(options.dir / "model"), **sharded)
        booster.save_optimizer(optimizer, str(options.dir / "optimizer"), **sharded)
        if sync and dist.get_rank() == 0:
            harness.sync_tree(options.dir)

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or this saver would reuse what the last one freed
    seconds = []
    with harness.extra_memory() as extra:
        for _ in range(1 + options.repeats):  # the first makes the buffers
            seconds.append(harness.timed(save))
            booster.checkpoint_io._sync_io()
            harness.discard(options.dir)
    return statistics.median(seconds[1:]), extra[0]


def compare(options):
    colossal.install()
    colossal.allow_own_saves()
    logging.disable(logging.INFO)
    from anyshard.integrations.colossalai import CheckpointIO

    booster, model, optimizer = boosted(options)
    masters = optimizer.param_groups[0]["params"]
    weights = sum(parameter.nbytes for parameter in model.parameters()) // dist.get_world_size()
    share = weights + 3 * sum(master.nbytes for master in masters)  # with its two moments
    results = {}
    for name, make in (("ours", CheckpointIO), ("theirs", booster.plugin.get_checkpoint_io)):
        for use_async in (False, True):
            booster.checkpoint_io = make()
            sync = name == "theirs" and not use_async  # ours returns only when it is durable
            results[name, use_async] = measure(options, booster, model, optimizer, use_async, sync)
    return share, results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary one")
    parser.add_argument("--quick", action="store_true", help="a tiny model, to see that it runs")
    options = parser.parse_args()
    options.device = "cpu"
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        options.dir = Path(folder, "checkpoint")
        share, results = harness.run(options.ranks, compare, options)
    print(
        f"{options.ranks} ranks, each with a share of {share / MB:.0f} MB. ColossalAI's own saver"
    )
    print("stores no masters. Its files are synced after a blocking save, as ours are.\n")
    print("| Measure | Figures | Ratio | Target | |\n| --- | --- | --- | --- | --- |")
    for use_async, mode in ((False, "blocking"), (True, "`use_async`")):
        (ours, our_bytes), (theirs, their_bytes) = (
            results[n, use_async] for n in ("ours", "theirs")
        )
        figures = f"{ours:.3f} s; ColossalAI {theirs:.3f} s"
        harness.row(f"Time blocked, {mode}", figures, ours / theirs, "<=", 1)
        figures = f"{our_bytes / MB:.0f} MB; ColossalAI {their_bytes / MB:.0f} MB"
        limit = share + 256 * MB
        harness.row(
            f"Extra memory over share + 256 MB, {mode}", figures, our_bytes / limit, "<=", 1
        )


if __name__ == "__main__":
    main()
