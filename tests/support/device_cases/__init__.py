"""What must hold on any accelerator. Pytest and `make gpu-check` both run these.

A case is a function of a device and an empty folder. It runs in fresh processes, and imports no
package but torch and anyshard's dependencies, since a machine with a GPU may have no others.
"""

from typing import NamedTuple

import torch

from support import accelerators
from support.device_cases import copies, graphs, offload, ordering, ranks
from support.offloading import OPTIMIZERS


class Case(NamedTuple):
    """A function with its keyword arguments, and the ranks that it runs on."""

    function: object
    options: dict = {}  # noqa: RUF012
    world: int = 1
    backend: str | None = None

    @property
    def name(self):
        options = [f"{key}={value}" for key, value in self.options.items()]
        if self.world > 1:
            options.append(f"ranks={self.world}")
        return "-".join([self.function.__name__, *options])

    def run(self, kind, folder, deadline=120):
        world = self.world
        if self.backend == "nccl":  # which cannot share a device between ranks
            world = min(world, torch.accelerator.device_count())
        ranks = {"world": world, "backend": self.backend, "deadline": deadline}
        accelerators.run(kind, self.function, folder, **ranks, **self.options)


def _each(function, key, *values):
    return [Case(function, {key: value}) for value in values]


CASES = [
    *_each(copies.every_dtype_and_stride_returns, "how", "snapshot", "memory", "save"),
    Case(copies.tensors_larger_than_the_ring_return),
    Case(copies.one_pinned_buffer_serves_every_save),
    Case(copies.a_model_built_in_inference_mode_loads),
    Case(copies.a_failed_copy_spoils_no_later_load),
    Case(copies.generators_and_new_tensors_return_to_the_device),
    Case(copies.the_drop_in_saves_what_the_device_has_now),
    *_each(ordering.copies_come_between_queued_and_later_work, "own_stream", False, True),
    *_each(ordering.an_overlapped_copy_comes_before_the_next_step, "beside_graph", False, True),
    Case(ordering.shards_are_written_only_once_their_copies_have_ended),
    *_each(ordering.a_dropped_tensor_is_not_overwritten, "pinned", False, True),
    *_each(graphs.overlap_saves_the_state_before_a_replay, "name", "adamw", "sgd"),
    Case(graphs.overlap_saves_the_state_when_eager_steps_and_replays_mix),
    *_each(graphs.overlap_knows_of_a_capture_before_the_first_save, "frozen", False, True),
    Case(graphs.overlap_saves_the_state_before_a_replay, {"name": "sgd"}, world=2, backend="gloo"),
    *_each(graphs.a_graph_continues_after_a_load, "hooked", False, True),
    Case(graphs.a_graph_can_be_captured_beside_the_warmup),
    *[
        Case(offload.training_is_bit_identical, {"name": name, "to": to})
        for name in (*OPTIMIZERS, "fused")
        for to in ("cpu", "folder")
    ],
    *_each(offload.the_state_is_never_on_the_device, "to", "cpu", "folder"),
    Case(ranks.replicas_are_compared, world=2, backend="gloo"),
    Case(ranks.overlap_saves_the_buffers_of_the_call, world=2, backend="gloo"),
]
CUDA_CASES = [Case(ranks.saves_run_beside_nccl_and_touch_no_other_device, world=2, backend="nccl")]
