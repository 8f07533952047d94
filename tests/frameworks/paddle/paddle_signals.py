"""A signal that reaches the workers of Paddle's loader too. It runs in .venv-paddle."""

import multiprocessing
import signal

import numpy as np
import paddle
import paddle.distributed as dist
from paddle_layouts import start

import anyshard
from support.signalling import signal_my_group

SIZE = 48


class Indices(paddle.io.Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return np.array([index])


def train(root, persistent, signal_in=None):
    """Two epochs. Returns the samples that this rank has seen."""
    start(dp=dist.get_world_size())
    sampler = anyshard.Sampler(SIZE, batch_size=2)
    loader = paddle.io.DataLoader(
        Indices(), batch_sampler=sampler, num_workers=2, persistent_workers=persistent
    )
    state, seen = {"data": sampler}, []
    with anyshard.Checkpointer(root) as checkpoints:
        step = checkpoints.restore(state).step
        while sampler.epoch < 2 and not checkpoints.preempted:
            for batch in sampler.batches(loader):
                step += 1
                if step == signal_in:
                    signal_my_group(signal.SIGTERM)
                    signal_my_group(signal.SIGUSR1)
                seen += batch.numpy().ravel().tolist()
                dist.all_reduce(paddle.ones([1]))
                checkpoints.save_if_due(step, state)
                if checkpoints.preempted:
                    break
    return seen


def serve_after_a_signal(root):
    """Returns half an epoch's samples, with a signal after the first, and the exit codes."""
    batches = iter(paddle.io.DataLoader(Indices(), batch_size=1, num_workers=2))
    seen = [next(batches).item()]
    with anyshard.Checkpointer(root) as checkpoints:
        checkpoints.save_if_due(1, {})
        signal_my_group(signal.SIGTERM)
        seen += [next(batches).item() for _ in range(SIZE // 2)]
        workers = multiprocessing.active_children()
        for worker in workers:
            worker.terminate()  # as at the interpreter's exit
            worker.join()
    return seen, [worker.exitcode for worker in workers]
