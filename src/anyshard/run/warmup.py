"""Makes the first save as fast as the rest: plans it and touches its buffer beforehand.

That starts after the first optimizer step. Only then does the optimizer's state exist, and a job
that restores but never trains pays nothing. It has a team of its own, so whatever goes wrong, or
never happens on some rank, only means that the first save does the work itself.
"""

import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from anyshard.engine.save.stage import Saver
from anyshard.engine.shards import SaveRequest
from anyshard.ranks.team import Team
from anyshard.run.logs import log
from anyshard.state.flatten import Collector
from anyshard.state.options import SaveOptions
from anyshard.state.tree import StateTree


class Warmup:
    def __init__(
        self, team: Team, saver: Saver, state: Mapping[Any, Any], contents: SaveOptions
    ) -> None:
        """Collective."""
        self._team, self._saver, self._state, self._contents = team, saver, state, contents
        self._thread: threading.Thread | None = None
        self._cued = False
        team.task = "preparing the first save"
        team.barrier()
        team.settle()
        self._unhook = None
        with suppress(Exception):
            optimizers = [view for views in StateTree(state).optimizers.values() for view in views]
            if optimizers and not saver.has_plan and contents.omit != "weights":
                self._unhook = optimizers[-1].after_step(self._start)

    def _start(self) -> None:
        if self._cued:
            return
        self._cued = True
        with suppress(Exception):  # the save itself will explain
            live = StateTree(self._state, self._contents.weights)
            holdings = Collector(live, self._contents, rehearsal=True).holdings
            self._thread = threading.Thread(
                target=self._prepare, args=(holdings,), name="anyshard-warmup", daemon=True
            )
            self._thread.start()

    def _prepare(self, holdings: SaveRequest) -> None:
        try:
            with self._team.together():
                self._saver.rehearse(self._team, holdings)
            self._team.settle()
        except Exception as error:
            self._saver.forget()
            log.debug("the first save was not prepared: %s", error)

    def end(self, wait: bool) -> None:
        """Afterwards the saver is the caller's again."""
        self._cued = True
        if self._unhook is not None:
            self._unhook()
        if self._thread is None or not wait:
            self._team.give_up("a rank has moved on")
        if self._thread is not None:
            self._thread.join()
