"""Starts `torchrun` on the test hosts, gives its ranks jobs, and cuts off or freezes a host."""

import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from cluster import hosts
from cluster.orders import PATIENCE, Order, connection_lock
from conformance.sandbox import Sandbox
from support.signalling import wait_until


@contextmanager
def open_lab():
    """A `Lab` in a new sandbox. Calling a method of the result calls it there."""
    with tempfile.TemporaryDirectory() as home:
        sandbox = Sandbox(home)
        try:
            yield sandbox.create(Lab)
        finally:
            sandbox.close()


class Lab:
    """The hosts, and at most one launch on them. It lives in a sandbox.

    Attributes:
        host_of: For each rank of the launch, its host.
    """

    def __init__(self):
        self._hosts = hosts.build()
        self._ports = itertools.count(29500)
        self._launchers = {}
        self.host_of = []

    def launch(self, numbers, ranks_a_host=1, by_name=False, own_address=None):
        """Start `torchrun` on these hosts, in rank order. The first has the key-value store.

        `by_name` gives that host's name as `MASTER_ADDR`, and not its address. `own_address` is
        what each host's name resolves to on the host itself.
        """
        assert not self._launchers, "the last launch has not ended"
        port, chosen = next(self._ports), [self._hosts[number] for number in numbers]
        self._folder, self._orders = Path.home() / f"launch-{port}", itertools.count()
        self._folder.mkdir()
        self.host_of = [host for host in chosen for _ in range(ranks_a_host)]
        environment = {k: v for k, v in os.environ.items() if k != "GLOO_SOCKET_IFNAME"}
        for position, host in enumerate(chosen):
            host.resolve_own_name_to(own_address or hosts.address(host.number))
            command = host.command(
                *(sys.executable, "-m", "torch.distributed.run"),
                f"--nnodes={len(chosen)}",
                f"--node-rank={position}",
                f"--nproc-per-node={ranks_a_host}",
                f"--master-addr={chosen[0].name if by_name else hosts.address(numbers[0])}",
                f"--master-port={port}",
                *("--module", "cluster.worker", self._folder),
            )
            with open(self._folder / "torchrun.log", "a") as log:
                self._launchers[host] = subprocess.Popen(
                    command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )

    def finish(self):
        """End the launch as a job ends, and check that every `torchrun` reports success."""
        self.order([])
        launchers, self._launchers = self._launchers, {}
        codes = [launcher.wait(PATIENCE) for launcher in launchers.values()]
        assert not any(codes), f"torchrun exited with {codes}:\n{self._log()}"

    def order(self, jobs):
        order = Order(self._folder, next(self._orders))
        order.place(jobs)
        return order

    def run(self, *jobs):
        """Run jobs side by side. For each, what its ranks have returned."""
        order = self.order(list(jobs))
        self.wait_for_exits(order, len(jobs), range(len(self.host_of)))
        returned = sorted(order.notes("returned"), key=lambda note: note.rank)
        return [[note.value for note in returned if note.job == i] for i in range(len(jobs))]

    def wait_for_exits(self, order, jobs, ranks):
        def have_exited():
            return sum(note.rank in ranks for note in order.notes("exited")) == jobs * len(ranks)

        self.wait_until(order, have_exited, f"ranks {list(ranks)} have exited")

    def wait_until(self, order, condition, what):
        """Fails, with the ranks' output, if that takes too long or a process ends badly."""
        deadline = time.monotonic() + PATIENCE
        while True:
            is_met = condition()  # first, so that no bad exit slips in after the check below
            for note in order.notes("exited"):
                assert note.code == 0, f"rank {note.rank} exited with {note.code}{order.logs()}"
            if is_met:
                return
            assert all(p.poll() is None for p in self._launchers.values()), self._log()
            if time.monotonic() > deadline:
                self._dump_stacks(order)
                raise AssertionError(f"gave up waiting until {what}{order.logs()}")
            time.sleep(0.01)

    def _dump_stacks(self, order):
        exited = {(note.job, note.rank) for note in order.notes("exited")}
        for note in order.notes("started"):
            if (note.job, note.rank) not in exited:
                with suppress(ProcessLookupError):
                    os.kill(note.pid, signal.SIGUSR2)
        time.sleep(1)

    def _log(self):
        return (self._folder / "torchrun.log").read_text()

    @contextmanager
    def partition(self, host):
        """The host runs on, but its packets are lost, and nobody is told."""
        host.disconnect()
        try:
            yield
        finally:
            host.reconnect()

    @contextmanager
    def freeze(self, host):
        """The host's processes stand still, and its kernel goes on accepting data for them."""
        launcher = psutil.Process(self._launchers[host].pid)
        processes = [launcher, *launcher.children(recursive=True)]
        try:
            with connection_lock(host.name, exclusive=True):
                _signal_each(processes, signal.SIGSTOP)
                # Until its main thread has had a turn, a process's other threads run on.
                wait_until(lambda: all(map(_stands_still, processes)), PATIENCE)
            yield
        finally:
            _signal_each(processes, signal.SIGCONT)

    def call(self, function, *args, **kwargs):
        """The result of a module-level function that takes this lab first."""
        return function(self, *args, **kwargs)

    def files(self, number, folder):
        return self._hosts[number].files(folder)


def _stands_still(process):
    try:
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


def _signal_each(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
