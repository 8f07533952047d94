"""The phases of a load and of a save, each known by what a rank has done when it gets there.

An event is a file operation, an exchange of data between ranks, or a point in the job's own code.
A phase has regular expressions for events, which come in this order with any others between them.
"""

import os
import re
import sys
import threading

_MARKER = r"rename .*/\.anyshard-unfinished-"
_DATA = r".*\.safetensors"

LOAD = {
    "calling restore": ["restore"],
    "connecting": ["exchange"],
    "listing": ["restore", "list .*/disk/"],
    "reading": [f"open {_DATA}"],
    "sharing reads": [f"open {_DATA}", "exchange"],
    "installing": ["load_state_dict"],
}
WRITE = {
    "warming up": ["train"],
    "staging": ["save", "state_dict"],
    "marking the folder": [_MARKER],
    "exchanging weights": [_MARKER, "exchange"],
    "writing": [f"create .*/rank-0*RANK-{_DATA}"],
}
COMMIT = {
    "replicating": [f"create .*/rank-(?!0*RANK-){_DATA}"],
    "publishing": [r"rename .*/anyshard\.json"],
    "pruning": [r"rename .*/anyshard\.json", f"delete {_DATA}"],
    "copying from the fast tier": [f"create .*/shared/{_DATA}"],
    "closing": ["close"],
}
SAVE = WRITE | COMMIT
PHASES = LOAD | SAVE


def storage_for(phase):
    """One in which every host goes through the phase."""
    return "tiers" if phase == "copying from the fast tier" else "local"


class Trap:
    """Calls `spring` once, on the thread that enters the phase. With no phase it does nothing."""

    def __init__(self, phase=None, rank=0, spring=None):
        self._awaited = [event.replace("RANK", str(rank)) for event in PHASES.get(phase, ())]
        self._spring, self._lock = spring, threading.RLock()

    def see(self, event):
        with self._lock:
            if not self._awaited or not re.match(self._awaited[0], event):
                return
            del self._awaited[0]
            if self._awaited:
                return
        self._spring()

    def watch(self, team_class):
        """From now on, see this process's file operations and exchanges too."""
        exchange = team_class.exchange

        def seen_exchange(*args, **kwargs):
            self.see("exchange")
            return exchange(*args, **kwargs)

        team_class.exchange = seen_exchange
        sys.addaudithook(self._audit)

    def _audit(self, event, args):
        if event == "open":
            self.see(f"{'create' if args[2] & os.O_CREAT else 'open'} {args[0]}")
        elif event == "os.scandir":
            self.see(f"list {args[0]}")
        elif event == "os.rename":
            self.see(f"rename {args[1]}")
        elif event == "os.remove":
            self.see(f"delete {args[0]}")
