"""The sandbox keeps the servers off the network, and leaves nothing behind."""

import os
import subprocess
import sys

import psutil
import pytest

from support import needs

from . import servers

pytestmark = [pytest.mark.slow, pytest.mark.namespaces]

# Stands for pytest: it has a sandbox with a server in it.
OWNER = """
import subprocess, sys
from tests.conformance.sandbox import Sandbox
sandbox = Sandbox(sys.argv[1])
sandbox.call(subprocess.check_call, ["setsid", "--fork", "sleep", "600"])
print("ready", flush=True)
sandbox.call(subprocess.check_call, ["sleep", "600"])
"""


def test_the_network_has_only_loopback(sandbox):
    assert sandbox.call(os.readlink, "/proc/self/ns/net") != os.readlink("/proc/self/ns/net")
    interfaces = sandbox.call(psutil.net_if_stats)
    assert [name for name, state in interfaces.items() if state.isup] == ["lo"]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_nothing_outlives_a_killed_pytest(tmp_path):
    command = [sys.executable, "-c", OWNER, tmp_path]
    with subprocess.Popen(command, cwd=needs.REPOSITORY, stdout=subprocess.PIPE) as owner:
        try:
            assert owner.stdout.readline() == b"ready\n"
            started = psutil.Process(owner.pid).children(recursive=True)
        finally:
            owner.kill()
    assert len(started) >= 3  # unshare, the sandbox and the server
    servers.wait_until(lambda: all(map(has_ended, started)), "the sandbox has ended")
    assert not os.path.ismount(tmp_path)
