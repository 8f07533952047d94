"""The prefetcher's route to an accelerator, which no CPU step takes."""

import pytest
import torch

from anyshard.frameworks.torch.offload import memory
from anyshard.frameworks.torch.offload.prefetcher import Prefetcher, Swap
from anyshard.offloading.backends import DiskBackend, OffloadBackend, PendingSaves


class Elsewhere(torch.Tensor):
    """A CPU tensor that claims to be on another device."""

    is_cpu = False


@pytest.mark.parametrize("in_files", [False, True])
def test_state_goes_out_and_comes_back(in_files, tmp_path, monkeypatch):
    monkeypatch.setattr("anyshard.offloading.backends._BOUNCE", 1000)
    backend = DiskBackend(PendingSaves(), tmp_path) if in_files else OffloadBackend(PendingSaves())
    sent, received = torch.randn(875), torch.zeros(875)
    state = memory.zeros_like(sent, sent.dtype, backend, sent.device)
    prefetcher = Prefetcher()
    prefetcher.start([Swap(state, sent.as_subclass(Elsewhere))], inbound=False)
    prefetcher.start([Swap(state, received.as_subclass(Elsewhere))], inbound=True)
    prefetcher.close()
    assert torch.equal(state, sent) and torch.equal(received, sent)
