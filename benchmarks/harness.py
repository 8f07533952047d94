"""What the speed benchmarks share: ranks, the model, clocks and the table."""

import os
import shutil
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1] / "tests"
RUNS = TESTS.parent / "runs"
os.environ.update(OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(HF_HUB_OFFLINE="1", PYTHONWARNINGS="ignore")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(TESTS)]))
# A TCPStore asks DNS for the name of each client, and a lost answer stalls it.
os.environ.update(RES_OPTIONS="attempts:0", TORCH_CPP_LOG_LEVEL="ERROR")
sys.path.append(str(TESTS))

import psutil  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402
from torch.distributed.tensor import DTensor, parallel  # noqa: E402

from support import ranks  # noqa: E402

SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def run(world, function, options, *args):
    """Rank 0's result."""
    backend = "nccl" if options.device == "cuda" else "gloo"
    return ranks.run(world, function, options, *args, deadline=3600, backend=backend)[0]


def silence_peers():
    """Their writer processes are noisy."""
    with open(RUNS / "peers.log", "a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)


def local(tensor):
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()


def llama(options, layout="fsdp2", adapt=None):
    """SmolLM2-135M's shapes. The values are noise, which nothing that is timed looks at."""
    from transformers import LlamaConfig, LlamaForCausalLM

    small = {"num_hidden_layers": 2, "vocab_size": 1024} if options.quick else {}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**SMOLLM2_135M | small))
    model.to_empty(device=options.device).tie_weights()
    for parameter in model.parameters():
        parameter.data.uniform_(-0.1, 0.1)
    layers, model = model.model.layers, adapt(model) if adapt else model
    if layout is None:
        return model
    mesh = init_device_mesh(options.device, (dist.get_world_size(),))
    for layer in layers:
        if layout == "fsdp2":
            fully_shard(layer, mesh=mesh)
            continue
        rows = ("o_proj", "down_proj")
        plan = {
            name: parallel.RowwiseParallel() if name.endswith(rows) else parallel.ColwiseParallel()
            for name, _ in layer.named_modules()
            if name.endswith("_proj")
        }
        parallel.parallelize_module(layer, mesh, plan, src_data_rank=None)
    return fully_shard(model, mesh=mesh) if layout == "fsdp2" else model


def with_adamw(model, stepped=True):
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    state = {"model": model, "optimizer": torch.optim.AdamW(trainable, foreach=False)}
    if stepped:
        step(state)
    return state


def step(state):
    """An optimizer step on made-up gradients."""
    for parameter in state["optimizer"].param_groups[0]["params"]:
        parameter.grad = parameter.detach()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def local_tensors(state):
    moments = [t for fields in state["optimizer"].state.values() for t in fields.values()]
    return [local(tensor) for tensor in (*state["model"].parameters(), *moments)]


def across_ranks(value, join=max):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return join(values)


def cpu_seconds():
    me = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in (me, *me.children(recursive=True)))


def start_clock():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    dist.barrier()
    return time.perf_counter()


def timed(work):
    """The slowest rank's seconds."""
    began = start_clock()
    work()
    return across_ranks(time.perf_counter() - began)


def discard(path):
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(path, ignore_errors=True)
        os.sync()
    dist.barrier()


def sync_tree(path):
    """For peers that do not sync their files and folders themselves."""
    for entry in (*Path(path).rglob("*"), Path(path), Path(path).parent):
        with suppress(FileNotFoundError):
            fd = os.open(entry, os.O_RDONLY)
            os.fsync(fd)
            os.close(fd)


def set_cache(path, warm):
    """Bring a checkpoint into the page cache, or drop it from there."""
    if dist.get_rank() == 0:
        for file in filter(Path.is_file, Path(path).rglob("*")):
            with open(file, "rb", buffering=0) as opened:
                while warm and opened.read(8 << 20):
                    pass
                if not warm:
                    os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    dist.barrier()


@contextmanager
def extra_memory():
    """Gives a list that receives the largest rank's peak resident bytes above the start."""
    me, result, done = psutil.Process(), [], threading.Event()
    start = peak = me.memory_info().rss

    def sample():
        nonlocal peak
        while not done.wait(0.002):
            peak = max(peak, me.memory_info().rss)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield result
    finally:
        done.set()
        thread.join()
    result.append(across_ranks(peak - start))


def row(measure, figures, value, sign, target, unit="x"):
    """One line of the table of targets. With None as the `target`, it is only for information."""
    verdict = "|"
    if target is not None:
        met = value <= target if sign == "<=" else value >= target
        verdict = f"{sign} {target:g}{unit} | {'met' if met else 'MISSED'}"
    print(f"| {measure} | {figures} | {value:.3g}{unit} | {verdict} |", flush=True)


def ratio(measure, seconds, other, sign, target):
    row(measure, f"{seconds:.3g} s, {other:.3g} s", seconds / other, sign, target)
