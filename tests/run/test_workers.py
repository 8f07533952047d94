"""A loader's workers outlive the signal that stops a job, and still end when they should."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import popen_fork

import psutil
import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import anyshard
from support import loader_data
from support.ranks import run
from support.signalling import is_running, signal_my_group, wait_for_the_end_of, wait_until


def _alone(function, *args, **kwargs):
    return run(1, function, *args, backend=None, **kwargs)[0]


def _loader(data=None, kind=DataLoader, method="fork", workers=2, **options):
    os.setpgid(0, 0)
    multiprocessing.set_forkserver_preload([])  # the tests' own list takes seconds to import
    data = loader_data.Indices() if data is None else data
    return kind(data, None, num_workers=workers, multiprocessing_context=method, **options)


def _signal_twice():
    signal_my_group(signal.SIGTERM)
    signal_my_group(signal.SIGUSR1)


def _two_signalled_epochs(root, options):
    """The first workers are older than the Checkpointer. The next are signalled as they start."""
    loader = _loader(**options)
    batches = iter(loader)
    seen = [next(batches)]
    with anyshard.Checkpointer(root) as checkpoints:
        checkpoints.save_if_due(1, {})
        _signal_twice()
        seen += batches
        assert checkpoints.save_if_due(8, {"x": 1}) and checkpoints.preempted
        batches = iter(loader)
        if options.get("method") == "forkserver":
            wait_until(lambda: all(map(_has_read_its_name, multiprocessing.active_children())))
        if "worker_init_fn" in options:  # until it returns, its own handlers and programs are hit
            seen += [next(batches) for _ in range(loader.num_workers)]
        _signal_twice()
        seen += batches
    del loader, batches
    gc.collect()
    wait_for_the_end_of({pid for _, pid in seen})
    return [index for index, _ in seen]


def _has_read_its_name(worker):
    """A fork server's child blocks SIGUSR1 from then on, until it catches it."""
    with open(f"/proc/{worker.pid}/status") as status:
        masks = [line.split()[1] for line in status if line.startswith(("SigBlk", "SigCgt"))]
    return any(int(mask, 16) >> (signal.SIGUSR1 - 1) & 1 for mask in masks)


def _slow(**options):
    return pytest.param(options, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"persistent_workers": True},
        {"kind": StatefulDataLoader},
        {"kind": StatefulDataLoader, "persistent_workers": True},
        {"worker_init_fn": loader_data.exit_on_sigterm},
        {"worker_init_fn": loader_data.terminate_a_subprocess},
        _slow(method="spawn", workers=1),
        _slow(method="forkserver", workers=1),
    ],
    ids=lambda options: "-".join(f"{k}={getattr(v, '__name__', v)}" for k, v in options.items()),
)
def test_workers_serve_every_sample_through_signals(options, tmp_path):
    assert _alone(_two_signalled_epochs, tmp_path, options) == [*range(8)] * 2


def _idle_and_frozen(root):
    validation = _loader(persistent_workers=True)
    before = list(validation)
    gc.freeze()
    with anyshard.Checkpointer(root) as checkpoints:
        checkpoints.save_if_due(1, {})
        _signal_twice()
        return before, list(validation), any(found is validation for found in gc.get_objects())


def test_an_idle_loader_is_found_even_after_gc_freeze(tmp_path):
    before, after, unfrozen = _alone(_idle_and_frozen, tmp_path)
    assert after == before and not unfrozen


def _without_its_server(root):
    batches = iter(_loader(method="forkserver", workers=1))
    _, pid = next(batches)
    (worker,) = multiprocessing.active_children()
    server = psutil.Process(pid).ppid()
    with anyshard.Checkpointer(root) as checkpoints:
        checkpoints.save_if_due(1, {})
        signal_my_group(signal.SIGTERM)
        wait_for_the_end_of([server])
        assert worker.is_alive()  # a loader asks whenever a batch is slow
        worker.terminate()
        wait_until(lambda: not worker.is_alive())
        return is_running(pid)


@pytest.mark.slow
def test_a_worker_is_known_to_run_until_it_ends_though_its_fork_server_is_dead(tmp_path):
    assert _alone(_without_its_server, tmp_path) is False


def _terminate_a_stuck_worker(root, started_first):
    loader = _loader(loader_data.StuckAt(7, root / "stuck", root / "gate"), workers=1)
    batches = iter(loader) if started_first else None
    with anyshard.Checkpointer(root / "run") as checkpoints:
        checkpoints.save_if_due(1, {})
        batches = batches or iter(loader)
        for _ in range(7):
            next(batches)
        (root / "gate").touch()
        wait_until((root / "stuck").exists)
        (worker,) = multiprocessing.active_children()
        worker.terminate()  # as the loader's shutdown does, and the interpreter's exit
        worker.join()
        return worker.exitcode


@pytest.mark.parametrize("started_first", [True, False])
def test_a_stuck_worker_is_terminated_without_a_crash_report(started_first, tmp_path):
    assert _alone(_terminate_a_stuck_worker, tmp_path, started_first) == 0


def _leave_busy_workers(root):
    loader_data.Indices.__getitem__ = lambda *_: time.sleep(600)  # no watchdog of the loader's runs
    with anyshard.Checkpointer(root) as checkpoints:
        checkpoints.save_if_due(1, {})
        _leave_busy_workers.batches = iter(_loader())
        return [worker.pid for worker in multiprocessing.active_children()]


def test_workers_end_when_their_rank_is_killed(tmp_path):
    pids = _alone(_leave_busy_workers, tmp_path)
    assert len(pids) == 2
    wait_for_the_end_of(pids)


def _signal_a_worker(root, listened):
    with anyshard.Checkpointer(root) as checkpoints:
        checkpoints.restore({"x": 1})
        checkpoints.save(1, {"x": 1})
        if listened:
            checkpoints.save_if_due(2, {})
            checkpoints.close()
        batches = iter(_loader(workers=1))
        _, pid = next(batches)
        with pytest.raises(RuntimeError, match="is killed by signal"):
            os.kill(pid, signal.SIGUSR1)
            time.sleep(120)
    return is_running(pid)


@pytest.mark.parametrize("listened", [False, True])
def test_workers_are_left_alone_while_nothing_would_answer_a_signal(listened, tmp_path):
    assert _alone(_signal_a_worker, tmp_path, listened) is False


def _worker_loop(results, init_fn):
    """A program's own, which only shares its name and an argument's with the loaders'."""
    results.send(init_fn())


def _start_a_namesake(root):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    with anyshard.Checkpointer(root) as checkpoints:
        checkpoints.save_if_due(1, {})
        child = context.Process(target=_worker_loop, args=(theirs, lambda: "ready"))
        child.start()
        child.join()
    return ours.poll() and ours.recv()


def test_a_programs_own_worker_loop_is_left_alone(tmp_path):
    assert _alone(_start_a_namesake, tmp_path) == "ready"


class _OtherPopen(popen_fork.Popen):
    """Like loky's, it lacks the private methods of the standard ones."""

    _send_signal = None

    def terminate(self):
        os.kill(self.pid, signal.SIGTERM)


class _OtherProcess(multiprocessing.context.ForkProcess):
    _start_method, _Popen = "other", _OtherPopen


class _OtherContext(multiprocessing.context.ForkContext):
    Process = _OtherProcess


def _terminate_another_librarys_workers(root):
    context = multiprocessing.context._concrete_contexts["other"] = _OtherContext()
    loader = _loader(method=context, workers=1)
    older = iter(loader)
    with anyshard.Checkpointer(root) as checkpoints:
        checkpoints.save_if_due(1, {})
        newer = iter(loader)
        next(older), next(newer)
        workers = multiprocessing.active_children()
        for worker in workers:
            worker.terminate()
            worker.join()
        return [worker.exitcode for worker in workers]


def test_workers_of_another_librarys_context_are_left_alone(tmp_path):
    assert _alone(_terminate_another_librarys_workers, tmp_path) == [0, 0]


def _search_beside_a_thread(root):
    """The thread is in the middle of a tuple when the search begins, and ends it before the end."""
    begun, go_on = threading.Event(), threading.Event()

    def items():
        yield 1
        begun.set()
        go_on.wait()

    batches = iter(_loader(workers=1))
    (tasks,) = batches._index_queues
    put = tasks.put
    with ThreadPoolExecutor() as pool, anyshard.Checkpointer(root) as checkpoints:
        built = pool.submit(tuple, items())
        begun.wait()
        tasks.put = lambda task: (go_on.set(), built.exception(), put(task))
        checkpoints.save_if_due(1, {})
        return built.result()


def test_the_search_for_workers_does_not_disturb_other_threads(tmp_path):
    assert _alone(_search_beside_a_thread, tmp_path) == (1,)
