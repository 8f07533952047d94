"""Runs a scenario three ways on four ranks: with real DCP, with ours, and from DCP's to ours.

A scenario takes a module like `dcp` and a new path. It asserts what it must, and returns what this
rank has loaded. The tests then compare that with what real DCP gave.
"""

import io
import logging
import traceback
import warnings
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as real
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor

from anyshard.integrations import dcp as ours
from support import ranks

WORLD = 4
WAYS = {
    "real": real,
    "ours": ours,
    "real to ours": SimpleNamespace(**vars(real) | {"load": ours.load}),
}


class Scenarios(dict):
    """A decorator that collects scenarios."""

    def __call__(self, function=None, *, warns="", crosses=True):
        """`warns` is what ours must log, or else nothing. `crosses`: we load what DCP saved."""
        if function is None:
            return lambda function: self(function, warns=warns, crosses=crosses)
        self[function.__name__] = function, warns, list(WAYS)[: 3 if crosses else 2]
        return function

    def run(self, folder):
        """By scenario and way, each rank's result and log."""
        results = ranks.run(WORLD, _run_all, dict(self), folder, deadline=240)
        return {key: [rank[key] for rank in results] for key in results[0]}

    def check(self, results, name):
        control = [result for result, _ in results[name, "real"]]
        for way in self[name][2]:
            assert [result for result, _ in results[name, way]] == control, way
        log, warns = "".join(log for _, log in results[name, "ours"]), self[name][1]
        assert warns in log if warns else not log, log


def _run_all(scenarios, folder):
    warnings.simplefilter("ignore")
    results = {}
    for name, (function, _, ways) in scenarios.items():
        for way in ways:
            log = io.StringIO()
            logging.getLogger("anyshard").handlers = [logging.StreamHandler(log)]
            torch.manual_seed(0)
            try:
                result = plain(function(WAYS[way], folder / name / way))
            except BaseException:
                raise AssertionError(f"{name}, {way}:\n{traceback.format_exc()}") from None
            results[name, way] = result, log.getvalue()
            dist.barrier()
    return results


def plain(value):
    """This rank's part of a value, in a form that `==` compares exactly, types included."""
    if isinstance(value, ShardedTensor):
        return [plain(shard.tensor) for shard in value.local_shards()]
    if isinstance(value, DTensor):
        return str(value.placements), plain(value.to_local())
    if isinstance(value, torch.Tensor):
        return str(value.dtype), tuple(value.shape), value.tolist()
    if isinstance(value, dict):
        return {key: plain(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return type(value).__name__, [plain(child) for child in value]
    if isinstance(value, io.BytesIO):
        return "BytesIO", value.getvalue(), value.tell()
    return repr(value)


def numbers(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).reshape(shape)


def round_trip(dcp, path, saved, target, expected=None, **load_options):
    """Save one state and load another, which must then equal `expected`, or else the saved one."""
    dcp.save(saved, checkpoint_id=path)
    assert dcp.load(target, checkpoint_id=path, **load_options) is None
    assert plain(target) == plain(saved if expected is None else expected)
    return target
