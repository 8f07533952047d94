"""Tests whose body runs on ranks that have ColossalAI's stubs, and are kept for the next test."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch.distributed as dist

from support import colossal
from support.engine_runs import Pools


@pytest.fixture(scope="module")
def run():
    """Like `ranks.run`. Each rank takes seconds to import ColossalAI."""
    pools = Pools()
    yield pools.run
    pools.close()


def _call(test, folder, case):
    colossal.install()
    test.body(folder, *case)


def on_ranks(*names, ranks=2):
    """Makes a test of `body(folder)`, or one of `body(folder, name)` for each of `names`."""

    def decorate(body):
        def test(run, tmp_path, case):
            run(ranks, _call, test, tmp_path / "saved", case)

        for attribute in ("__module__", "__name__", "__qualname__"):  # it is pickled by name
            setattr(test, attribute, getattr(body, attribute))
        test.body = body
        cases = [pytest.param((name,), id=name) for name in names] or [pytest.param((), id="ranks")]
        return pytest.mark.parametrize("case", cases)(test)

    return decorate


@contextmanager
def no_gathering():
    """The collectives that ColossalAI gathers tensors with raise."""
    with ExitStack() as stack:
        for name in ("all_gather", "all_gather_into_tensor", "gather", "gather_object"):
            stack.enter_context(mock.patch.object(dist, name, side_effect=AssertionError(name)))
        yield
