"""The cases of `support.device_cases`, on the simulated accelerator and on a real one."""

import multiprocessing
from operator import attrgetter

import numpy as np
import pytest
import torch

from anyshard.format.dtypes import DTYPES
from anyshard.frameworks.torch import devices
from anyshard.frameworks.torch.devices.stream import SideStream
from support import accelerators, ranks
from support.accelerators import LIKE_CUDA, LIKE_XPU, REAL
from support.device_cases import CASES, CUDA_CASES, copies, ordering
from support.oracle import assert_same

_NAME = attrgetter("name")
_REAL_CASES = CASES + CUDA_CASES if torch.cuda.is_available() else CASES
# Where a buffer that cannot be pinned makes the copies take another route.
_WITHOUT_PINNING = [
    case
    for case in CASES
    if case.function.__module__ == ordering.__name__
    or case.function is copies.one_pinned_buffer_serves_every_save
    or case.options
    in ({"how": "snapshot"}, *({"name": "adamw", "to": t} for t in ("cpu", "folder")))
]


@pytest.mark.parametrize("case", CASES, ids=_NAME)
def test_on_the_simulated_device(case, tmp_path):
    case.run(LIKE_CUDA, tmp_path)


@pytest.mark.parametrize("case", _WITHOUT_PINNING, ids=_NAME)
def test_on_a_simulated_device_that_cannot_pin_in_place(case, tmp_path):
    case.run(LIKE_XPU, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("case", _REAL_CASES, ids=_NAME)
def test_on_a_real_device(case, tmp_path, monkeypatch):
    # What the fork server imports asks CUDA for devices, after which no fork can use them.
    monkeypatch.setattr(ranks, "CONTEXT", multiprocessing.get_context("spawn"))
    case.run(REAL, tmp_path)


def _without(device, folder, removed, case):
    owner, name = {
        "begin": (SideStream, "follow_caller"),
        "wait": (SideStream, "synchronize"),
        "event": (SideStream, "wait_for"),
        "record_stream": (torch.Tensor, "record_stream"),
    }[removed]
    setattr(owner, name, lambda *_: None)
    case.function(device, folder, **case.options)


@pytest.mark.parametrize(
    ("removed", "name", "failure"),
    [
        ("begin", "copies_come_between_queued_and_later_work-own_stream=True", "out of order"),
        ("begin", "training_is_bit_identical-name=adamw-to=cpu", "differs"),
        ("wait", "every_dtype_and_stride_returns-how=snapshot", "differs"),
        ("wait", "training_is_bit_identical-name=adamw-to=cpu", "differs"),
        ("event", "shards_are_written_only_once_their_copies_have_ended", "before it had arrived"),
        ("record_stream", "a_dropped_tensor_is_not_overwritten-pinned=True", "was reused"),
    ],
)
def test_the_cases_fail_when_ordering_is_removed(removed, name, failure, tmp_path):
    (case,) = [case for case in CASES if case.name == name]
    with pytest.raises(AssertionError, match=f"AssertionError: .*{failure}"):
        accelerators.run(LIKE_CUDA, _without, tmp_path, removed, case)


def test_a_device_without_streams_keeps_the_bits_of_every_dtype_and_stride():
    device = devices.BlockingDevice()
    with torch.inference_mode():
        expected, found = (copies.raw(copies.samples("cpu", seed)) for seed in (0, 1))
    for name, forms in expected.items():
        for source, target in zip(forms, found[name], strict=True):
            between = np.empty(source.shape, DTYPES[name].raw)
            device.download(source, between)
            between.flags.writeable = False
            device.zero(target)
            device.upload(between, target)
    assert_same(found, expected)
