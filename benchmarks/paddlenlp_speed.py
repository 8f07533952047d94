"""Our PaddleNLP Trainer beside the stock one and its unified checkpoint: time blocked, and memory.

    .venv-paddlenlp/bin/python benchmarks/paddlenlp_speed.py [--quick] [--ranks 2] [--folder PATH]

Each Trainer trains the same Llama in processes of its own. Blocked is the time in its
`_save_checkpoint`. Training then pauses, so that a background save ends before the next. The stock
Trainer does not sync its files. Memory is measured as in paddle_sharding.py, and leaves out the
helper processes of `async_save`.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from paddle_sharding import report, resident
from paddle_speed import launch

STAGES = {
    "stage1": ["anyshard", "unified", "unified, async_save"],
    "stage2": ["anyshard", "unified", "unified, async_save"],
    "stage3": ["anyshard", "per-rank files"],  # PaddleNLP turns its unified checkpoint off
}


def build(arguments):
    """The Trainer's keyword arguments."""
    import paddle
    from paddlenlp.trainer import TrainingArguments
    from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

    from support import paddle_stubs

    paddle_stubs.allow_sharding()
    paddle.device.synchronize = lambda *_: None  # it refuses a CPU
    settings = TrainingArguments(
        str(Path(arguments.folder, "run")),
        device="cpu",
        sharding=arguments.stage,
        unified_checkpoint=arguments.tool.startswith("unified"),
        unified_checkpoint_config="async_save" if "async_save" in arguments.tool else "",
        max_steps=2 + arguments.repeats,
        save_steps=1,
        per_device_train_batch_size=1,
        max_grad_norm=0,
        amp_master_grad=False,
        remove_unused_columns=False,
        report_to=[],
    )
    width = 64 if arguments.quick else 1024
    config = LlamaConfig(
        vocab_size=2048,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=4,
        num_attention_heads=8,
        fuse_rms_norm=False,  # it has no kernel for a CPU
    )
    data = [{"input_ids": list(range(4))}] * 64
    return {"model": LlamaForCausalLM(config), "args": settings, "train_dataset": data}


def work(arguments):
    import paddle.distributed as dist
    from paddlenlp.trainer import Trainer as Stock
    from paddlenlp.utils import downloader

    from anyshard.integrations.paddlenlp import Trainer

    downloader.DOWNLOAD_CHECK = True  # no usage ping
    times, before, peaks = [], [], []

    class Timed(Trainer if arguments.tool == "anyshard" else Stock):
        def compute_loss(self, model, inputs, return_outputs=False):
            return model(**inputs, return_dict=True)[0].mean()

        def _save_checkpoint(self, model, metrics=None):
            if self.state.global_step == 1:  # training's own memory is still growing
                return
            before.append(resident("VmRSS"))
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            dist.barrier()
            began = time.perf_counter()
            super()._save_checkpoint(model, metrics)
            times.append(time.perf_counter() - began)
            time.sleep(0.2 if arguments.quick else arguments.pause)
            peaks.append(resident("VmHWM"))

    parts = build(arguments)
    size = 3 * 4 * sum(int(parameter._numel()) for parameter in parts["model"].parameters())
    Timed(**parts).train()
    result = {"blocked": statistics.median(times[1:]), "extra": max(peaks) - before[0]}
    file = Path(arguments.folder, f"times-{dist.get_rank()}.json")
    file.write_text(json.dumps({"size": size, "result": result}))
    dist.barrier()


def compare(arguments, stage):
    """What `report` takes: for each rank, the state's size and each tool's figures."""
    ranks = [{"tools": {}} for _ in range(arguments.ranks)]
    for tool in STAGES[stage]:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            found = launch(arguments, Path(folder), "--stage", stage, "--tool", tool)
        for rank, one in zip(ranks, found, strict=True):
            rank["size"], rank["tools"][tool] = one["size"], one["result"]
    return ranks


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a tiny model; no verdict")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--pause", type=float, default=4, help="seconds after each save")
    parser.add_argument("--stage", choices=STAGES, help="only this one")
    parser.add_argument("--folder", help="where to write; by default a temporary folder")
    parser.add_argument("--tool", help=argparse.SUPPRESS)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return work(arguments)
    missed = []
    for stage in [arguments.stage] if arguments.stage else STAGES:
        missed += report(stage, compare(arguments, stage))
    if missed and not arguments.quick:
        sys.exit(f"MISSED: {', '.join(missed)}")


if __name__ == "__main__":
    main()
