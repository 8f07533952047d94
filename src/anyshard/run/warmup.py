"""Makes the first save as fast as the rest: plans it and touches its buffer beforehand.

That starts after the first optimizer step. Only then does the optimizer's state exist, and a job
that restores but never trains pays nothing. It has a team of its own, so whatever goes wrong, or
never happens on some rank, only means that the first save does the work itself.
"""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from anyshard.engine.save.stage import Stager
from anyshard.engine.shards import SaveRequest
from anyshard.errors import log
from anyshard.ranks.daemons import stop_at_exit
from anyshard.ranks.team import Team
from anyshard.state.flatten import flatten
from anyshard.state.flatten.cache import DescriptionCache
from anyshard.state.options import SaveOptions
from anyshard.state.tree import build_tree, find_nodes


class Warmup:
    """Rehearses a save on a thread of its own. The stager is that thread's until `end`."""

    def __init__(
        self,
        team: Team,
        stager: Stager,
        state: Mapping[Any, Any],
        options: SaveOptions,
        cache: DescriptionCache,
    ) -> None:
        """It also fills the saver's `cache`, so that the first save describes no tensor."""
        self._team, self._stager, self._state, self._options = team, stager, state, options
        self._cache = cache
        self._thread: threading.Thread | None = None
        self._started = False
        self._unhook: Callable[[], None] | None = None

    def start_after_next_step(self) -> None:
        with suppress(Exception):
            tree = build_tree(self._state)
            optimizers = [view for views in tree.optimizers.values() for view in views]
            if optimizers and self._stager.staged is None and self._options.omit != "weights":
                self._unhook = optimizers[-1].after_step(self._start)

    def _start(self) -> None:
        if self._started:
            return
        self._started = True
        with suppress(Exception):  # the save itself will explain
            tree = find_nodes(self._state, self._options.weights_key)
            try:
                request = flatten(tree, self._options, rehearsal=True, cache=self._cache)
            finally:
                self._cache.release()  # a rehearsal reads no tensor
            self._thread = threading.Thread(
                target=self._rehearse, args=(request,), name="anyshard-warmup", daemon=True
            )
            self._thread.start()
            stop_at_exit(self._thread, self._team, "a rank has exited")

    def _rehearse(self, request: SaveRequest) -> None:
        try:
            with self._team.together():
                self._stager.rehearse(self._team, request)
            self._team.end_call()
        except Exception as error:
            self._stager.forget()
            log.debug("the first save was not prepared: %s", error)

    @property
    def is_broken(self) -> bool:
        return self._team.watchdog.failure is not None

    def end(self, wait: bool) -> None:
        """Wait for the rehearsal, or without `wait` break it off."""
        self._started = True
        if self._unhook is not None:
            self._unhook()
        if self._thread is None or not wait:
            self._team.abort("a rank has moved on")
        if self._thread is not None:
            self._thread.join()
