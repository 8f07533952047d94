"""The two halves of a save: on the training thread, and wherever the writing happens."""

import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from anyshard.engine.commit.catalog import Catalog, CheckpointInfo, step_of
from anyshard.engine.commit.transaction import Root
from anyshard.engine.save.snapshot import Snapshot
from anyshard.engine.save.stage import Label, Saver, Written
from anyshard.engine.shards import SaveRequest, StagingEvents, Timing
from anyshard.errors import printable
from anyshard.format.codecs import Compress
from anyshard.ranks.team import Team
from anyshard.run.advice import advise
from anyshard.run.assets import Assets
from anyshard.run.background import BackgroundTask
from anyshard.run.logs import log, size_text
from anyshard.run.pauses import collector_paused
from anyshard.run.teams import form_team, operation
from anyshard.state.flatten import Collector, require_selection
from anyshard.state.options import Omit, Only, SaveOptions
from anyshard.state.rounding import omit_rounded_weights
from anyshard.state.tree import StateTree
from anyshard.storage import Location, locate, open_store, split_location


class Captured(NamedTuple):
    holdings: SaveRequest
    snapshot: Snapshot


@collector_paused()
def capture(
    saver: Saver, state: Mapping[Any, Any], contents: SaveOptions, assets: Assets
) -> Captured:
    """Collective, on the training thread."""
    team = saver.team
    advise(team.rank, state, contents.weights)
    live = StateTree(state, contents.weights)
    collector = Collector(live, contents)
    holdings = collector.holdings
    if contents.only is not None:
        team.all_reduce(collector.selected, int, require_selection, None)
    if contents.omit == "weights":
        omit_rounded_weights(team, holdings)
    if team.rank == 0:
        holdings.extras = assets.read()
    snapshot = saver.capture(holdings)
    if any(local.timing is not Timing.NOW for _, local in holdings.items):
        for view in (view for views in live.optimizers.values() for view in views):
            view.wait_for_save(StagingEvents(snapshot.copied, snapshot.drained))
    holdings.items = []  # the snapshot refers to the little that is still needed
    return Captured(holdings, snapshot)


def persist(
    saver: Saver,
    root: Root,
    captured: Captured,
    label: Label,
    doomed: Callable[[list[CheckpointInfo]], Collection[str]] = lambda _: (),
) -> Written:
    """Collective."""
    try:
        return saver.persist(root, captured.holdings, label, doomed)
    finally:
        captured.snapshot.let_go()


def launch(
    saver: Saver,
    root: Root,
    step: object,
    prepare: Callable[[], tuple[Captured, Label]],
    write: Callable[[Captured, Label], int],
    began: float,
) -> BackgroundTask:
    """Collective: `prepare` now, and `write` in the background, which tells rank 0 the size."""
    team = saver.team
    try:
        with team.together(f"save(step={step})", meet_at_end=False):
            captured, label = prepare()
    except BaseException:
        saver.forget()
        team.settle()
        raise
    path, blocked = locate(root.store, label.name), time.monotonic() - began

    def work() -> str:
        size = write(captured, label)
        if team.rank == 0:
            log_save(path, size, blocked, time.monotonic() - began)
        return path

    flight = BackgroundTask(work)
    if captured.snapshot.over_budget:
        try:
            captured.snapshot.drained.wait()
        except BaseException as error:  # the state may change now, which would tear the save
            team.give_up(f"rank {team.rank} was interrupted by {type(error).__name__}")
            raise
        blocked = time.monotonic() - began
    return flight


def root_of(team: Team, path: Location) -> tuple[Root, str]:
    """The root and the name that a path is committed under. `checkpoint-<step>` joins its run."""
    parent, name = split_location(path)
    if step_of(name) is None:
        return Root(team, Catalog(open_store(path, team.watchdog.timeout), [""])), ""
    return Root(team, Catalog(open_store(parent, team.watchdog.timeout))), name


def log_save(path: str, size: int, blocked: float, durable: float) -> None:
    text = "saved %s: %s, blocked for %.3f s, durable after %.3f s"
    log.info(text, printable(path), size_text(size), blocked, durable)


def save(
    path: Location,
    state: Mapping[Any, Any],
    *,
    weights: str | None = "model",
    only: Only = None,
    omit: Omit = None,
    compress: Compress | None = None,
    assets: Any = None,
    group: Any = None,
    timeout: float = 600,
) -> str:
    """Save `state` to the folder `path`, and return that once it is durable. All ranks call it."""
    began = time.monotonic()
    contents, files = SaveOptions(weights, only, omit, compress), Assets(assets)
    team = form_team(group, timeout)
    root, name = root_of(team, path)
    saver = Saver(team, 0, compress)  # the caller waits anyway, so nothing needs copying
    with operation(team, f"save({name})"):
        captured = capture(saver, state, contents, files)
        size = persist(saver, root, captured, Label(name, step_of(name) or 0, {})).size
    if team.rank == 0:
        elapsed = time.monotonic() - began
        log_save(locate(root.store, name), size, elapsed, elapsed)
    return locate(root.store, name)
