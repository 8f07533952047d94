"""Test hosts, each with its own name, address and disk, on a switch that leads nowhere else.

All of this runs in a sandbox (`conformance/sandbox.py`), whose end ends the hosts.
"""

import os
import subprocess
from pathlib import Path

from conformance.servers import run, wait_until

NUMBERS = (1, 2, 3, 4)


def local_disk():
    """The same path on every host, and another disk on each."""
    return Path.home() / "disk"


def shared_disk():
    """All hosts see it, also one that is cut off from the others."""
    return Path.home() / "shared"


def address(number):
    return f"10.77.0.{number}"


def _hardware_address(number):
    return f"02:00:00:00:00:{number:02x}"


class Host:
    """A host called `h<number>`. Its interface `eth0` is on the switch.

    Two more interfaces reach no other host: `docker0` has the same address on all, and `spare0` has
    one of its own, from which packets vanish.
    """

    def __init__(self, number):
        self.number, self.name = number, f"h{number}"
        self._port = f"port{number}"
        self._names = Path.home() / f"{self.name}.hosts"
        self.resolve_own_name_to(address(number))
        self._init = subprocess.Popen(["unshare", "--net", "--uts", "--mount", "sleep", "infinity"])
        wait_until(self._has_namespaces, f"{self.name} has its namespaces")
        self._plug_in()
        self._shell(
            f"hostname {self.name}",
            f"mount -t tmpfs disk '{local_disk()}'",
            f"mount --bind '{self._names}' /etc/hosts",
        )

    def _has_namespaces(self):
        assert self._init.poll() is None, "unshare has failed"
        return Path(f"/proc/{self._init.pid}/comm").read_text() == "sleep\n"

    def _plug_in(self):
        far_end = ["name", "eth0", "address", _hardware_address(self.number)]
        far_end += ["netns", self._init.pid]
        run("ip", "link", "add", "name", self._port, "up", "type", "veth", "peer", *far_end)
        self.reconnect()
        self._shell(
            "ip link set lo up",
            "ip link set eth0 up",
            "ip link add name docker0 up type veth peer name spare0",
            "ip link set spare0 up",
            f"ip address add {address(self.number)}/24 dev eth0",
            "ip address add 10.88.0.1/24 dev docker0",
            f"ip address add 10.99.0.{self.number}/24 dev spare0",
            # With fixed neighbours no failing ARP tells a sender that its packets are lost.
            *(
                f"ip neighbour add {to} lladdr {_hardware_address(other)} dev {interface}"
                for other in set(NUMBERS) - {self.number}
                for to, interface in [(address(other), "eth0"), (f"10.99.0.{other}", "spare0")]
            ),
        )

    def command(self, *words):
        """The command line that runs `words` on this host."""
        return ["nsenter", f"--target={self._init.pid}", "--net", "--uts", "--mount", *words]

    def _shell(self, *lines):
        run(*self.command("sh", "-ec", "\n".join(lines)))

    def resolve_own_name_to(self, own):
        """The other hosts' names always resolve to their addresses."""
        lines = [f"{own if n == self.number else address(n)} h{n}\n" for n in NUMBERS]
        self._names.write_text("".join(["127.0.0.1 localhost\n", *lines]))

    def disconnect(self):
        """Drop all packets to and from this host. Its link stays up, so nobody is told."""
        run("ip", "link", "set", self._port, "nomaster")

    def reconnect(self):
        run("ip", "link", "set", self._port, "master", "switch")

    def files(self, folder):
        """The paths of the files in a folder of this host's disk."""
        top = Path(f"/proc/{self._init.pid}/root{local_disk()}", folder)
        return {str(path.relative_to(top)) for path in top.rglob("*") if path.is_file()}


def build():
    """The hosts by number. A sandbox has room for one such cluster."""
    assert os.getpid() == 1, "this changes the network and /etc, so it is only for a sandbox"
    local_disk().mkdir()
    shared_disk().mkdir()
    lookup = Path.home() / "nsswitch.conf"
    lookup.write_text("hosts: files\n")
    run("mount", "--bind", lookup, "/etc/nsswitch.conf")
    run("ip", "link", "add", "name", "switch", "up", "type", "bridge")
    return {number: Host(number) for number in NUMBERS}
