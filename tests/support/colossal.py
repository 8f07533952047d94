"""What ColossalAI needs to train on CPU ranks.

`install` changes its process for good, so only ranks call it, and never pytest's own process or
the fork server. ColossalAI's own code still does all the sharding, reducing and gathering.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, partial
from types import ModuleType, SimpleNamespace

import torch
import torch.distributed as dist
from torch.optim.adam import adam


@cache
def install():
    _supply_galore()
    _pose_as_a_gpu()
    _replace_adam_kernel()
    _keep_chunks_on_the_host()


def _supply_galore():
    """ColossalAI imports this package whether or not its optimizers are used."""
    module = sys.modules["galore_torch"] = ModuleType("galore_torch")
    module.GaLoreAdafactor = module.GaLoreAdamW = None


def _pose_as_a_gpu():
    """The plugins insist on an accelerator, with streams, random state and a memory size."""
    from colossalai.accelerator import get_accelerator

    stream = SimpleNamespace(wait_stream=lambda _: None, synchronize=lambda: None)
    vars(get_accelerator()).update(
        _name="cuda",
        Stream=lambda: stream,
        current_stream=lambda: stream,
        stream=lambda _: nullcontext(),
        synchronize=lambda: None,
        autocast=nullcontext,
        empty_cache=lambda: None,
        device_count=lambda: 1,
        current_device=lambda: "cpu",
        get_rng_state=torch.get_rng_state,
        set_rng_state=torch.set_rng_state,
        manual_seed=torch.default_generator.manual_seed,
    )
    torch.cuda.current_device = lambda: torch.device("cpu")  # FSDP's `device_id`
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor  # the fused layers, when they gather
    dist.is_hccl_available = lambda: False  # the pipeline asks, if NCCL is absent


class AdamKernel:
    """Takes the place of the C++ kernel of `CPUAdam` and `HybridAdam`, which links to CUDA."""

    def __init__(self, *settings):
        self.decoupled = settings[-1]

    def step(self, step, lr, beta1, beta2, eps, decay, _, weight, gradient, first, second, scale):
        gradient = gradient.to(weight.dtype) / (scale if scale > 0 else 1)
        adam(
            *([tensor] for tensor in (weight, gradient, first, second)),
            max_exp_avg_sqs=[],
            state_steps=[torch.tensor(step - 1.0)],
            decoupled_weight_decay=self.decoupled,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=lr,
            weight_decay=decay,
            eps=eps,
            maximize=False,
        )


def _replace_adam_kernel():
    from colossalai.kernel.kernel_loader import CPUAdamLoader

    CPUAdamLoader.load = lambda _: SimpleNamespace(CPUAdamOptimizer=AdamKernel)


def _keep_chunks_on_the_host():
    """Gemini tells host from device by the device's type. Here it always offloads."""
    from colossalai.zero.gemini.chunk import ChunkManager

    access = ChunkManager.access_chunk

    def access_chunk(manager, chunk, async_access=False):
        if chunk.device_type == "cpu":
            source = chunk if chunk.optim_sync_flag else chunk.paired_chunk
            chunk.cuda_shard = source.cpu_shard.to(chunk.dtype, copy=True)
            chunk.cpu_shard, chunk.optim_sync_flag = None, True
        return access(manager, chunk, async_access)

    ChunkManager.access_chunk = access_chunk


class ThreadedWriter:
    """Takes the place of TensorNVMe's `AsyncFileWriter`, which is not on PyPI."""

    offset = None

    def __init__(self, path, **_):
        self.file, self.thread = open(path, "wb"), ThreadPoolExecutor(1)  # noqa: SIM115
        self.writes = []

    def write(self, data):
        self.writes.append(self.thread.submit(self.file.write, data))

    def write_raw(self, tensor, *_):
        self.write(tensor.detach().reshape(-1).view(torch.uint8).numpy())

    def write_tensor(self, tensor, pinned=None):
        self.write_raw(tensor if pinned is None else pinned.copy_(tensor))

    def register_h2d(self, count):
        pass

    def sync_before_step(self):
        pass

    def synchronize(self):
        for write in self.writes:
            write.result()
        self.thread.shutdown()
        self.file.close()


@cache
def allow_own_saves():
    """Its own `use_async` needs a writer and pinned memory, and FSDP cannot offload from a CPU."""
    from colossalai.booster.plugin import torch_fsdp_plugin as fsdp
    from colossalai.utils import safetensors

    def unpinned(make, *args, pin_memory=False, **kwargs):
        return make(*args, **kwargs)

    config = fsdp.FullStateDictConfig
    fsdp.FullStateDictConfig = lambda **options: config(**options | {"offload_to_cpu": False})
    safetensors.AsyncFileWriter = ThreadedWriter
    torch.empty_like = partial(unpinned, torch.empty_like)
