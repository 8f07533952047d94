"""An asynchronous accelerator called "sim", which needs no hardware and no threads.

Its tensors are real ones of PyTorch's PrivateUse1 backend, over host memory, and `torch.Stream` and
`torch.accelerator` drive it. So anyshard runs on it the code that it runs on a GPU, unpatched.

It is as unhelpful as a GPU is allowed to be, and is so every time. Queued work runs only once
somebody waits for it (`streams.py`), freed memory is the next to be handed out (`memory.py`), and
kernels and graphs know addresses and not tensors (`operators.py`). A missing wait therefore gives
wrong values, and not just a race.

`install` cannot be undone, so call it in a process of its own.
"""

from contextlib import nullcontext
from functools import wraps
from types import SimpleNamespace

import torch
from torch.utils import backend_registration

from support.simulated import memory, operators, streams


def install(pins_in_place=True):
    """Returns the device. With `pins_in_place` it can pin any host memory, as CUDA can."""
    generator = torch.Generator()
    module = SimpleNamespace(
        Stream=streams.Stream,
        current_stream=streams.current,
        stream=streams.using,
        SIMGraph=streams.Graph,
        graph=streams.capture,
        default_generators=(generator,),
        manual_seed_all=generator.manual_seed,
        current_device=lambda: 0,
        device_count=lambda: 1,
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        is_current_stream_capturing=lambda: streams.current().is_capturing(),
    )
    if pins_in_place:
        module.cudart = lambda: memory.RUNTIME
    backend_registration._setup_privateuseone_for_python_backend("sim", module)
    operators.register(generator)
    _route_streams()
    _route_memory()
    return torch.device("sim", 0)


def _route_streams():
    """A backend in Python cannot give torch streams, so these names are pointed at ours."""
    torch.Stream = streams.Stream
    torch.accelerator.current_stream = lambda device=None: streams.current()
    torch.accelerator.set_stream = streams.set_current
    torch.accelerator.synchronize = lambda device=None: streams.synchronize_all()
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.device_index = lambda index: nullcontext()


def _route_memory():
    """Nor can it give torch allocators."""
    empty = torch.empty

    @wraps(empty)
    def empty_or_pinned(*size, pin_memory=False, **options):
        tensor = empty(*size, **options)
        return memory.pinned_like(tensor) if pin_memory else tensor

    torch.empty = empty_or_pinned
    torch.Tensor.pin_memory = lambda tensor: memory.pinned_like(tensor).copy_(tensor)
    torch.Tensor.is_pinned = memory.is_pinned
    torch.Tensor.record_stream = memory.record_stream
    torch.accelerator.memory_allocated = lambda device=None: memory.USAGE.now
    torch.accelerator.max_memory_allocated = lambda device=None: memory.USAGE.peak
    torch.accelerator.reset_peak_memory_stats = lambda device=None: memory.USAGE.reset_peak()
