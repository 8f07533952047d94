"""The first half of a save: describes the live state, and takes the snapshot of it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from anyshard.engine.save.replicas import have_all_failed
from anyshard.engine.save.stage import Copies, Staged, Stager
from anyshard.engine.shards import SaveRequest, StagingEvents, Timing
from anyshard.errors import CheckpointError
from anyshard.ranks.team import Team
from anyshard.run.assets import Assets
from anyshard.run.checks import advise
from anyshard.state.flatten import check_selection, flatten
from anyshard.state.flatten.cache import DescriptionCache
from anyshard.state.options import SaveOptions
from anyshard.state.order import CallOrder, agree_on_order
from anyshard.state.rounding import omit_rounded_weights
from anyshard.state.tree import find_nodes, gc_paused


class StateStager:
    """Turns one live state after another into a request for a `Stager`, and stages that."""

    def __init__(self, team: Team, stager: Stager, cache: DescriptionCache) -> None:
        self._team, self._stager, self._cache = team, stager, cache
        self._order: CallOrder | None = None

    @contextmanager
    def together(self, events: StagingEvents) -> Iterator[None]:
        """Collective: a block before the commit. If it fails, the save has ended."""
        try:
            with self._team.together(meet_at_end=False):
                yield
        except BaseException:
            events.set()
            self._stager.forget()
            self._cache.clear()
            self._team.end_call()
            raise

    @gc_paused()
    def stage(
        self,
        state: Mapping[Any, Any],
        options: SaveOptions,
        assets: Assets | None,
        events: StagingEvents,
        once: bool = False,
    ) -> tuple[SaveRequest, Staged]:
        """Collective, on the training thread: flatten the state, plan, and take the snapshot."""
        request = self.describe(state, options, assets, events, once)
        staged = self._stager.stage(self._team, request, events)
        self._after_staging(request, staged, options)
        return request, staged

    def describe(
        self,
        state: Mapping[Any, Any],
        options: SaveOptions,
        assets: Assets | None,
        events: StagingEvents,
        once: bool = False,
    ) -> SaveRequest:
        """Flatten the state, and have its optimizers wait for the `events` if they must.

        Collective at the first save, and with `omit="weights"`. With `once`, nothing is cached.
        """
        team = self._team
        advise(team.rank, state, options.weights_key)
        if self._order is None:  # only once, so that later saves spend no round on it
            self._order = agree_on_order(team, state)
        tree = find_nodes(state, options.weights_key, self._order)
        request = flatten(tree, options, cache=None if once else self._cache)
        if options.omit == "weights":
            omit_rounded_weights(team, request)
        if team.rank == 0 and assets is not None:
            request.extras = assets.read()
        now = Timing.NOW  # looking it up takes longer than the rest of the loop
        if any(local.timing is not now for _, local in request.items):
            for view in (view for views in tree.optimizers.values() for view in views):
                if not view.wait_for_save(events) and options.overlap:
                    request.is_guarded = False
        return request

    def stage_described(
        self, request: SaveRequest, copies: Copies, options: SaveOptions, events: StagingEvents
    ) -> Staged:
        """Collective, on any thread: the rest of `stage`. See `Stager.stage_from`."""
        staged = self._stager.stage_from(self._team, request, copies, events)
        self._after_staging(request, staged, options)
        return staged

    def error_for_future(self, error: Exception) -> Exception:
        """Collective, on a rank that could not describe its state. Raises if no rank could."""
        try:
            if not have_all_failed(self._team):
                return error
        except CheckpointError as shared:  # such as steps that differ; the others' futures have it
            return shared
        raise error

    def _after_staging(self, request: SaveRequest, staged: Staged, options: SaveOptions) -> None:
        if options.only is not None:
            check_selection(staged.plan.tensors)
        request.items = []  # the snapshot refers to the little that is still needed
        if not staged.snapshot.reads_later:
            self._cache.release()
