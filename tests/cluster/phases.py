"""The phases of a load and of a save, each known by the first thing that a rank does in it.

An event is a file operation, a call of the team, or a point in the job's own code. A phase is the
part of the job that it lies in, and a regular expression for its event.
"""

import os
import re
import sys
import threading

LOAD = {
    "calling restore": ("restore", "begin"),
    "connecting": ("restore", "connect"),
    "listing": ("restore", "list "),
    "reading data": ("restore", r"open .*\.safetensors"),
    "sharing reads": ("restore", "exchange"),
    "installing": ("restore", "load_state_dict"),
}
SAVE = {
    "warming up": ("train", "begin"),
    "staging": ("save", "state_dict"),
    "marking the folder": ("save", r"create .*/\.anyshard-unfinished-.*"),
    "writing": ("save", r"create .*/rank-0*{rank}-.*\.safetensors"),
    "exchanging weights": ("save", "exchange"),
    "replicating": ("save", r"create .*/rank-(?!0*{rank}-).*\.safetensors"),
    "publishing": ("save", r"rename .*/anyshard\.json"),
    "pruning": ("save", r"delete .*\.safetensors"),
    "copying from the fast tier": ("save", r"create .*/shared/.*\.safetensors"),
    "closing": ("close", "begin"),
}
PHASES = LOAD | SAVE


def storage_for(phase):
    """One in which every host goes through the phase."""
    return "tiers" if phase == "copying from the fast tier" else "local"


class Trap:
    """Calls `spring` once, on the thread that enters the phase. With no phase it does nothing."""

    def __init__(self, phase=None, rank=0, spring=None):
        self._part, self._spring, self._sprung = None, spring, threading.Lock()
        self._wanted_part, event = PHASES[phase] if phase else (None, "")
        self._wanted_event = re.compile(event.format(rank=rank))

    def enter(self, part):
        self._part = part
        self.see("begin")

    def see(self, event):
        if self._part and self._part == self._wanted_part and self._wanted_event.match(event):
            if self._sprung.acquire(blocking=False):
                self._spring()

    def watch(self, team_class):
        """From now on, see this process's file operations and the calls of its teams."""
        sys.addaudithook(self._audit)
        for name in ("connect", "exchange"):
            setattr(team_class, name, self._announcing(name, getattr(team_class, name)))

    def _announcing(self, name, method):
        def call(*args, **kwargs):
            self.see(name)
            return method(*args, **kwargs)

        return call

    def _audit(self, event, args):
        if event == "open":
            self.see(f"{'create' if args[2] & os.O_CREAT else 'open'} {args[0]}")
        elif event == "os.scandir":
            self.see(f"list {args[0]}")
        elif event == "os.rename":
            self.see(f"rename {args[1]}")
        elif event == "os.remove":
            self.see(f"delete {args[0]}")
