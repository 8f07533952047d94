"""The signal handlers that a process's Checkpointers share."""

import itertools
import multiprocessing
import os
import signal
import threading
import time

import pytest
import torch.distributed as dist

import anyshard
from anyshard.run import workers
from support.ranks import run

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


def _listening(root):
    checkpoints = anyshard.Checkpointer(root)
    assert checkpoints.save_if_due(1, {}) is None
    return checkpoints


def _handlers():
    return [signal.getsignal(number) for number in SIGNALS]


def _alone(function, *args, **kwargs):
    return run(1, function, *args, backend=None, **kwargs)[0]


def _saves_now(checkpoints):
    checkpoints.save_if_due(2, {"x": 1})
    return checkpoints.preempted and checkpoints.steps() == [2]


def _close_in_every_order(root):
    heard = []
    for own in (signal.SIG_DFL, signal.SIG_IGN, lambda number, _: heard.append(number)):
        signal.signal(signal.SIGTERM, own)
        before = _handlers()
        for order in itertools.permutations(range(3)):
            opened = [_listening(root / str(i)) for i in range(3)]
            *first, last = (opened[i] for i in order)
            for checkpoints in first:
                checkpoints.close()
            signal.raise_signal(signal.SIGTERM)
            assert _saves_now(last)
            last.close()
            assert _handlers() == before
    return heard


def test_handlers_are_restored_in_any_order(tmp_path):
    assert _alone(_close_in_every_order, tmp_path) == [signal.SIGTERM] * 6


def _own_handler_between(root, order, chains):
    heard = []

    def own(number, frame):
        heard.append(number)
        if chains:
            replaced(number, frame)

    first = _listening(root / "first")
    replaced = signal.signal(signal.SIGTERM, own)
    both = [first, _listening(root / "second")]
    both[order[0]].close()
    signal.raise_signal(signal.SIGTERM)
    assert _saves_now(both[order[1]])
    both[order[1]].close()
    assert _handlers() == [own, signal.SIG_DFL]
    signal.raise_signal(signal.SIGTERM)
    return heard


@pytest.mark.parametrize("chains", [False, True])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_handler_installed_between_two_is_called_and_stays(order, chains, tmp_path):
    assert _alone(_own_handler_between, tmp_path, order, chains) == [signal.SIGTERM] * 2


def _before_the_first_call(root):
    checkpoints = anyshard.Checkpointer(root)
    checkpoints.restore({"x": 1})
    checkpoints.save(1, {"x": 1}).result()


def _closed_by_another_thread(root):
    thread = threading.Thread(target=_listening(root).close)
    thread.start()
    thread.join()


def _put_back_after_the_close(root):
    with _listening(root):
        ours = _handlers()
    for number, handler in zip(SIGNALS, ours, strict=True):
        signal.signal(number, handler)  # as Lightning does at the end of a fit


def _signalled_after(history, root, number):
    history(root)
    signal.raise_signal(number)


@pytest.mark.parametrize("number", SIGNALS)
@pytest.mark.parametrize(
    "history", [_before_the_first_call, _closed_by_another_thread, _put_back_after_the_close]
)
def test_a_signal_that_nobody_would_answer_ends_the_process(history, number, tmp_path):
    assert _alone(_signalled_after, history, tmp_path, number, may_die=True).exit_code == -number


def _reopened_after_another_threads_close(root):
    heard = []
    signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
    before = _handlers()
    _closed_by_another_thread(root / "first")
    with _listening(root / "second") as checkpoints:
        signal.raise_signal(signal.SIGTERM)
        assert _saves_now(checkpoints)
    assert _handlers() == before
    _closed_by_another_thread(root / "third")
    signal.raise_signal(signal.SIGTERM)
    assert _handlers()[0] is before[0]
    return heard


def test_another_threads_close_leaves_the_programs_handler_working(tmp_path):
    assert _alone(_reopened_after_another_threads_close, tmp_path) == [signal.SIGTERM] * 2


def _terminate_a_child(root, own_handler):
    if own_handler == "earlier":
        signal.signal(signal.SIGTERM, lambda *_: None)
    with _listening(root) as checkpoints:
        if own_handler == "later":
            replaced = signal.signal(signal.SIGTERM, lambda *args: replaced(*args))
        context = multiprocessing.get_context("fork")
        started = context.Event()
        child = context.Process(target=_idle, args=(started,), daemon=True)
        child.start()
        started.wait()
        child.terminate()  # a pool does so at the end of its `with` block, and waits
        child.join(60)
        child.kill()
        return child.exitcode, checkpoints.save_if_due(2, {})


def _idle(started):
    started.set()
    while True:
        time.sleep(0.01)  # a handler in Python would miss a signal just before one long sleep


@pytest.mark.parametrize("own_handler", [None, "earlier", "later"])
def test_a_process_that_is_no_loaders_worker_still_ends_on_a_signal(own_handler, tmp_path):
    assert _alone(_terminate_a_child, tmp_path, own_handler) == (-signal.SIGTERM, None)


def _listen_in_a_child(root):
    def child():
        with _listening(root / "child") as own:
            signal.raise_signal(signal.SIGTERM)
            assert _saves_now(own)

    with _listening(root / "parent"):
        replaced = signal.signal(signal.SIGTERM, lambda *args: replaced(*args))
        if (pid := os.fork()) == 0:
            try:
                child()
                os._exit(0)
            finally:
                os._exit(1)
        return os.waitpid(pid, 0)[1]


def test_a_forked_process_answers_a_signal_with_its_own_checkpointer(tmp_path):
    assert _alone(_listen_in_a_child, tmp_path) == 0


def _actor_and_critic(root, signal_before):
    with (
        anyshard.Checkpointer(root / "actor") as actor,
        anyshard.Checkpointer(root / "critic") as critic,
    ):
        for step in itertools.count(1):
            dist.barrier()
            for name, checkpoints in (("actor", actor), ("critic", critic)):
                if (step, name, dist.get_rank()) == (5, signal_before, dist.get_world_size() - 1):
                    os.kill(os.getpid(), signal.SIGTERM)
                checkpoints.save_if_due(step, {"step": step})
            if actor.preempted or critic.preempted:
                return step, actor.steps(), critic.steps()


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("signal_before", ["actor", "critic"])
def test_two_checkpointers_save_the_same_step(world, signal_before, tmp_path):
    results = run(world, _actor_and_critic, tmp_path, signal_before)
    step = results[0][0]
    assert results == [(step, [step], [step])] * world
    assert step in (5, 6, 7)


def _train_on(root):
    with _listening(root) as checkpoints:
        signal.raise_signal(signal.SIGUSR1)
        return [step for step in (2, 3, 4) if checkpoints.save_if_due(step, {"x": 1})]


def test_one_signal_gives_one_save(tmp_path):
    assert _alone(_train_on, tmp_path) == [2]


def _interrupt_the_first_call(root):
    def interrupted():
        raise KeyboardInterrupt

    workers._shield_running = interrupted
    with pytest.raises(KeyboardInterrupt), anyshard.Checkpointer(root) as checkpoints:
        checkpoints.save_if_due(1, {"x": 1})
    return _handlers()


def test_an_interrupt_in_the_first_call_leaves_no_handler(tmp_path):
    assert _alone(_interrupt_the_first_call, tmp_path) == [signal.SIG_DFL] * 2
