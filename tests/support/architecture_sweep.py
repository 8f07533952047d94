"""The checks of the sweep over transformers' architectures, with transformers as the oracle.

`python -m support.architecture_sweep [NAME...]`, in `tests/`, runs them on all cores and prints
the counts.
"""

import logging
import os
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from multiprocessing import get_context
from pathlib import Path

import conftest  # noqa: F401  (keeps transformers offline)
import torch
import transformers
from safetensors.torch import load_file

import anyshard
from anyshard.tools.convert import convert
from support import architectures
from support.oracle import assert_same
from support.pretrained_loads import check_load


class NoOracleError(Exception):
    """transformers itself cannot do what we are to be compared with."""


@contextmanager
def _oracle():
    try:
        yield
    except Exception as error:
        raise NoOracleError(repr(error)) from error


def model_files(folder):
    """The tensors in a folder's model files, by key."""
    files = [load_file(path) for path in Path(folder).glob("*.safetensors")]
    tensors = {key: tensor for file in files for key, tensor in file.items()}
    assert len(tensors) == sum(map(len, files))
    return tensors


def tensors_of(model):
    return {k: v for k, v in model.state_dict().items() if isinstance(v, torch.Tensor)}


class Case:
    """One architecture's model and folders, each made once for all the checks."""

    def __init__(self, name, folder):
        self.name, self.folder = name, Path(folder)

    @cached_property
    def model(self):
        with _oracle():
            return architectures.build(self.name)

    @cached_property
    def stock(self):
        with _oracle():
            self.model.save_pretrained(self.folder / "stock")
        return self.folder / "stock"

    @cached_property
    def reopened(self):
        with _oracle():
            return self._open(self.stock)

    @cached_property
    def ours(self):
        return self._save(self.model, "ours")

    def _save(self, model, name):
        anyshard.save(self.folder / name, {"model": model})
        if not (self.folder / name / "config.json").exists():  # the save's warning names the cause
            raise anyshard.CheckpointError("the checkpoint is whole, but is no model's folder")
        return self.folder / name

    def _open(self, folder):
        torch.manual_seed(0)  # for what no folder holds
        return type(self.model).from_pretrained(folder)

    def stock_load(self):
        """`save_pretrained`'s folder into our `load`."""
        assert self.reopened is not None  # or there is no oracle
        check_load(self.name, self.model, self.stock)

    def files(self):
        """Our model files against `save_pretrained`'s."""
        assert_same(model_files(self.stock), model_files(self.ours))

    def files_after_from_pretrained(self):
        """The same for a model that remembers which conversions its own folder needed."""
        with _oracle():
            self.reopened.save_pretrained(self.folder / "stock again")
        expected = model_files(self.folder / "stock again")
        assert_same(model_files(self._save(self.reopened, "ours again")), expected)

    def from_pretrained(self):
        """Our folder into `from_pretrained`."""
        expected = tensors_of(self.reopened)
        assert_same(tensors_of(self._open(self.ours)), expected)

    def own_load(self):
        """Our folder into our `load` and `open`, under the names in memory."""
        expected, other = tensors_of(self.model), architectures.build(self.name, seed=1)
        opened = anyshard.open(self.ours)
        assert_same({path: opened[f"model/{path}"] for path in expected}, expected)
        anyshard.load(self.ours, {"model": other})
        assert_same(tensors_of(other), expected)

    def conversions(self):
        """Our folder converted to our format, and that to theirs."""
        expected = model_files(self.stock)
        convert(str(self.ours), str(self.folder / "again"))
        assert_same(model_files(self.folder / "again"), expected)
        convert(str(self.folder / "again"), str(self.folder / "converted"), "hf")
        assert_same(model_files(self.folder / "converted"), expected)

    def outcome(self, check):
        """`right`, `refused` or `no oracle`, and why. It raises if the result is wrong."""
        try:
            with warnings.catch_warnings(action="ignore"):
                getattr(self, check)()
        except NoOracleError as error:
            return "no oracle", str(error)
        except anyshard.CheckpointError as error:
            return "refused", str(error)
        return "right", ""


CHECKS = (
    "stock_load",
    "files",
    "files_after_from_pretrained",
    "from_pretrained",
    "own_load",
    "conversions",
)


def outcomes(name):
    """Each check of one architecture, with its outcome and the reason."""
    if reason := architectures.why_not(name):
        return [("build", "no oracle", reason)]
    found = []
    with tempfile.TemporaryDirectory() as folder:
        case = Case(name, folder)
        for check in CHECKS:
            try:
                found.append((check, *case.outcome(check)))
            except Exception as error:
                found.append((check, "wrong", repr(error)))
    return found


def sweep(names, report=lambda *_: None, map=map):
    """For each check, how many of the architectures that can be built had which outcome."""
    counts = {check: Counter() for check in CHECKS}
    for name, found in zip(names, map(outcomes, names), strict=True):
        for check, outcome, reason in found:
            report(name, check, outcome, reason)
            if check in counts:
                counts[check][outcome] += 1
    return counts


def _print_unless_right(name, check, outcome, reason):
    if outcome != "right":
        print(f"{name}: {check}: {outcome}: {' '.join(reason.split())[:300]}", flush=True)


if __name__ == "__main__":
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("fork")) as pool:
        counts = sweep(sys.argv[1:] or architectures.names(), _print_unless_right, pool.map)
    for check, found in counts.items():
        print(f"{check:30}", ", ".join(f"{n} {outcome}" for outcome, n in found.most_common()))
