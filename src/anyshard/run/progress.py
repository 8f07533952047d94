"""Shows on a terminal how far a long load has come."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from anyshard.engine.read.plan import LoadPlan
from anyshard.errors import printable
from anyshard.format.dtypes import Array
from anyshard.ranks.team import Team

_QUIET_SECONDS = 2.0  # a load that is done by then shows nothing
_REFRESH_SECONDS = 0.2


@contextmanager
def showing_progress(team: Team, path: str, plan: LoadPlan) -> Iterator[None]:
    """Around `plan.run`. Rank 0 shows its own share, since ranks exchange nothing meanwhile."""
    if team.rank != 0 or not _stderr_is_terminal():
        yield
        return
    share = f" (rank 0 of {team.size})" if team.size > 1 else ""
    bar = _LoadBar(f"loading {printable(path.rpartition('/')[2])}{share}", plan)
    thread = threading.Thread(target=bar.show, name="anyshard-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        bar.ended.set()
        thread.join(2)  # a terminal that takes no output must not hold up the other ranks


def _stderr_is_terminal() -> bool:
    with suppress(AttributeError, ValueError):  # it may be None, a logger's stand-in, or closed
        return sys.stderr.isatty()
    return False


class _LoadBar:
    """Counts a plan's blocks as they arrive. Only `show` touches the terminal."""

    def __init__(self, label: str, plan: LoadPlan) -> None:
        self.ended = threading.Event()
        self._label, self._total, self._done = label, 0, 0
        self._counting = threading.Lock()
        for block in plan.blocks:
            block.uses.append(self._count)
            self._total += block.extent.size

    def _count(self, data: Array) -> None:
        with self._counting:
            self._done += data.nbytes

    def show(self) -> None:
        if self.ended.wait(_QUIET_SECONDS):
            return
        from rich import console, progress  # not above: most loads end before they need it

        display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        task = display.add_task(self._label, total=self._total, completed=self._done)
        with suppress(OSError), display:
            while not self.ended.wait(_REFRESH_SECONDS):
                display.update(task, completed=self._done, refresh=True)
