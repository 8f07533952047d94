"""Background saves for trainers, which name and prune their checkpoints themselves."""

import os
import shutil
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from anyshard.engine.commit import folder as folders
from anyshard.engine.commit.catalog import Catalog, CheckpointInfo, FolderInfo
from anyshard.engine.commit.transaction import Root
from anyshard.engine.save.stage import Label, Saver
from anyshard.run.assets import Assets
from anyshard.run.background import BackgroundTask
from anyshard.run.saving import Captured, capture, launch, persist, root_of
from anyshard.run.teams import form_team, operation
from anyshard.state.options import Only, SaveOptions
from anyshard.storage import open_store

TIMEOUT = 600


class Background:
    """Like a `Checkpointer`, it has one save in flight and reuses its buffers."""

    def __init__(self) -> None:
        self._saver: Saver | None = None
        self._last: tuple[BackgroundTask, Root] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Background, ()  # trainers are sent to the processes that they spawn

    def save(
        self,
        path: str,
        step: int,
        state: Mapping[str, Any],
        *,
        only: Only = None,
        assets: Any = None,
        doomed: Callable[[list[CheckpointInfo]], Collection[str]] = lambda _: (),
    ) -> None:
        began = time.monotonic()
        self.wait()
        if self._saver is None or self._saver.team.watchdog.failure is not None:
            self._saver = Saver(form_team(None, TIMEOUT))
        saver, team = self._saver, self._saver.team
        root, name = root_of(team, path)

        def prepare() -> tuple[Captured, Label]:
            return capture(saver, state, SaveOptions(only=only), Assets(assets)), Label(
                name, step, {}
            )

        def write(captured: Captured, label: Label) -> int:
            with operation(team, team.task):
                return persist(saver, root, captured, label, doomed).size

        self._last = launch(saver, root, step, prepare, write, began), root

    def then(self, action: Callable[[], object]) -> bool:
        """Do it once the last save is durable, on one rank of each disk. False if there is none."""
        if self._last is None:
            return False
        flight, root = self._last

        def run(done: Future[str]) -> None:
            if done.exception() is None and root.is_leader:
                action()

        flight.add_done_callback(run)
        return True

    def wait(self) -> None:
        """Block until the last save is durable, and raise its error if it failed."""
        if self._last is not None and (error := self._last[0].land()) is not None:
            self._last = None
            raise error

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._saver = self._last = None


def look(path: str) -> FolderInfo:
    """What this rank sees at a path. A plain file is another tool's checkpoint."""
    if os.path.isfile(path):
        return FolderInfo("", "foreign")
    return Catalog(open_store(path), [""]).look("")


def remove(path: str) -> None:
    """Delete a checkpoint, ours or a trainer's own, with whatever callbacks have put in it."""
    if os.path.islink(path) or os.path.isfile(path):
        os.remove(path)
        return
    if (summary := look(path).summary) is not None:
        folders.remove(open_store(path), summary)
    shutil.rmtree(path, ignore_errors=True)


def set_aside(path: str) -> str:
    """Make room for a save, and keep what the trainer would have overwritten until that commits."""
    aside = str(Path(path).with_name(f"replaced-{Path(path).name}.{time.time_ns()}"))
    os.rename(path, aside)
    return aside
