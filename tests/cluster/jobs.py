"""What the ranks run. Each value of the state is a function of the step, so any mix shows."""

import os
import shutil
from concurrent.futures import Future
from contextlib import ExitStack
from functools import cache, partial

import torch
import torch.distributed as dist

import anyshard
from anyshard.frameworks.torch.transport import GlooTransport
from anyshard.ranks.team import Team
from cluster import hosts
from cluster.orders import PATIENCE, connection_lock
from cluster.phases import SAVE, Trap
from support import faults

_ROWS, _COLUMNS = 1200, 512  # a shard is more than a socket takes without being read


class _Progress:
    """An object with its own `state_dict`, through which the trap sees a save and a load."""

    def __init__(self, trap):
        self.step, self._trap = None, trap

    def state_dict(self):
        self._trap.see("state_dict")
        return {"step": self.step}

    def load_state_dict(self, saved):
        self._trap.see("load_state_dict")
        self.step = saved["step"]


class Training:
    """A sharded weight, a replicated one whose reads the ranks share, and their momenta."""

    def __init__(self, trap=None):
        whole = torch.arange(_ROWS * _COLUMNS, dtype=torch.float32).view(_ROWS, _COLUMNS)
        mine = whole.tensor_split(dist.get_world_size())[dist.get_rank()]
        self._bases = {"split": mine, "replicated": whole[:200] / 2}
        self._model = torch.nn.Module()
        for name, base in self._bases.items():
            self._model.register_parameter(name, torch.nn.Parameter(torch.zeros_like(base)))
            self._model.get_parameter(name).grad = torch.zeros_like(base)
        anyshard.declare(self._model, split=anyshard.Split(0))
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=1, momentum=0.5)
        self._progress = _Progress(trap or Trap())
        self.state = {"model": self._model, "optimizer": self._optimizer, "at": self._progress}
        self.train(-1)

    def _live_and_expected(self, step):
        for name, parameter in self._model.named_parameters():
            yield parameter.data, self._bases[name] + step
            yield self._optimizer.state[parameter]["momentum_buffer"], -self._bases[name] - step

    def train(self, step):
        self._optimizer.step()  # the first after a restore starts the warm-up
        for live, expected in self._live_and_expected(step):
            live.copy_(expected)
        self._progress.step = step

    def restore(self, checkpoints):
        """The step, or what is wrong with the result."""
        for live, _ in self._live_and_expected(0):
            live.fill_(torch.nan)
        self._progress.step = None
        report = checkpoints.restore(self.state, share_reads=True)
        if report.path is None:
            return 0
        if report.skipped:
            return f"passed over {report.skipped}"
        same = all(torch.equal(*pair) for pair in self._live_and_expected(report.step))
        return report.step if same and self._progress.step == report.step else f"wrong: {report}"


def _checkpointer(run, timeout):
    local, shared = hosts.local_disk() / run.name, hosts.shared_disk() / run.name
    options = {
        "local": {"root": local, "replicas": 2},
        "shared": {"root": shared},
        "tiers": {"root": shared, "replicas": 2, "fast": anyshard.FastTier(local, durable_every=1)},
    }[run.storage]
    return anyshard.Checkpointer(keep=1, timeout=timeout, **options)


def _as_nfs():
    """So that the shared folder is locked with a lease."""
    return faults.mounted(hosts.shared_disk(), "nfs4")


def resume(order, note, runs, timeout=PATIENCE, saves=1, wipe=None):
    """For each run: restore it, and save. Returns what each restore gave.

    With `wipe`, a host's name, that host then loses its copy, and the run is restored once more.
    """
    training, found = Training(), {}
    with _as_nfs():
        for run in runs:
            found[run.name] = []
            if wipe is not None:
                with _checkpointer(run, timeout) as checkpoints:
                    found[run.name].append(training.restore(checkpoints))
                dist.barrier()
                if os.uname().nodename == wipe and os.environ["LOCAL_RANK"] == "0":
                    shutil.rmtree(hosts.local_disk() / run.name, ignore_errors=True)
                dist.barrier()
            with _checkpointer(run, timeout) as checkpoints:
                found[run.name].append(training.restore(checkpoints))
                start = _start_of(found[run.name][-1])
                for step in range(start + 1, start + 1 + saves):
                    training.train(step)
                    checkpoints.save_if_due(step, training.state, every=1)
    return found


def _start_of(restored):
    assert isinstance(restored, int), restored
    return restored


def refused_restore(order, note, run, timeout):
    """The error of `restore`, or None if there is none."""
    training = Training()
    with _checkpointer(run, timeout) as checkpoints:
        try:
            training.restore(checkpoints)
        except anyshard.CheckpointError as error:
            return str(error)
    return None


def _put_off_freezes_while_connecting():
    """Gloo may crash a rank that is frozen between learning a peer's address and connecting."""
    connect = GlooTransport.connect

    def locked_connect(transport, peer, swap, timeout):
        with ExitStack() as stack:

            def swap_and_lock(mine):
                theirs = swap(mine)
                stack.enter_context(connection_lock(os.uname().nodename))
                return theirs

            connect(transport, peer, swap_and_lock, timeout)

    GlooTransport.connect = locked_connect


def until_it_fails(order, note, run, timeout, phase=None, trapped_rank=None):
    """Restore, train and close, over and over, so that no fault comes too late. Returns the error.

    `trapped_rank` stops as it enters the phase, until the lab has caused the fault.
    """

    def spring():
        note("trapped", phase=phase)
        order.wait_for("fault")

    @cache
    def line_up():  # between two calls, where no timeout runs, and as near the phase as that can be
        note("ready")
        order.wait_for("start")

    if phase is not None:  # a fault at a random instant may find that limit too
        _put_off_freezes_while_connecting()
    trap = Trap()
    if dist.get_rank() == trapped_rank:
        trap = Trap(phase, trapped_rank, spring)
        trap.watch(Team)
    training = Training(trap)
    if phase not in SAVE:
        line_up()
    try:
        with _as_nfs():
            while True:
                with _checkpointer(run, timeout) as checkpoints:
                    trap.see("restore")
                    start = _start_of(training.restore(checkpoints))
                    if phase == "warming up":  # or the ranks would wait in the first such call
                        checkpoints.save_if_due(start, training.state)
                    line_up()
                    steps = range(start + 1, start + (3 if phase == "closing" else 7))
                    _train(checkpoints, training, steps, trap, note)
                    trap.see("close")
                note("closed")
    except anyshard.CheckpointError as error:
        return str(error)


def _train(checkpoints, training, steps, trap, note):
    def committed(step, future):
        if Future.exception(future) is None:  # our own method would mark the error as seen
            note("committed", step=step)

    trap.see("train")
    for step in steps:
        training.train(step)
        trap.see("save")
        if future := checkpoints.save_if_due(step, training.state, every=2, seconds=0.1):
            future.add_done_callback(partial(committed, step))
