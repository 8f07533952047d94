"""The two halves of a save: on the training thread, and wherever the writing happens."""

import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from anyshard.engine.catalog import Catalog, Save, step_of
from anyshard.engine.commit import Root
from anyshard.engine.held import Holdings, Timing
from anyshard.engine.save import Gates, Label, Saver, Written
from anyshard.engine.snapshot import Snapshot
from anyshard.errors import printable
from anyshard.format.codecs import Compress
from anyshard.frameworks.collect import Collector, require_selection
from anyshard.frameworks.contents import Contents, Omit, Only
from anyshard.frameworks.live import Live
from anyshard.frameworks.rounding import omit_rounded_weights
from anyshard.run.assets import Assets
from anyshard.run.logs import log, size_text
from anyshard.run.teams import form_team, operation
from anyshard.storage import Location, locate, open_store, split_location


class Captured(NamedTuple):
    holdings: Holdings
    snapshot: Snapshot


def capture(saver: Saver, state: Mapping[Any, Any], contents: Contents, assets: Assets) -> Captured:
    """Collective, on the training thread."""
    team = saver.team
    live = Live(state, contents.weights)
    collector = Collector(live, contents)
    holdings = collector.holdings
    if contents.only is not None:
        team.decide(collector.selected, int, require_selection, None)
    if contents.omit == "weights":
        omit_rounded_weights(team, holdings)
    if team.rank == 0:
        holdings.extras = assets.read()
    snapshot = saver.capture(holdings)
    if any(local.timing is not Timing.NOW for _, local in holdings.items):
        for view in (view for views in live.optimizers.values() for view in views):
            view.hold(Gates(snapshot.copied, snapshot.drained))
    holdings.items = []  # the snapshot refers to the little that is still needed
    return Captured(holdings, snapshot)


def persist(
    saver: Saver,
    root: Root,
    captured: Captured,
    label: Label,
    doomed: Callable[[list[Save]], Collection[str]] = lambda _: (),
) -> Written:
    """Collective."""
    try:
        return saver.persist(root, captured.holdings, label, doomed)
    finally:
        captured.snapshot.let_go()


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
    contents, files = Contents(weights, only, omit, compress), Assets(assets)
    team = form_team(group, timeout)
    parent, name = split_location(path)
    step = step_of(name)
    if step is None:
        root, name = Root(team, Catalog(open_store(path, timeout), [""])), ""
    else:  # it joins the run that its name puts it in
        root = Root(team, Catalog(open_store(parent, timeout)))
    saver = Saver(team, 0, compress)  # the caller waits anyway, so nothing needs copying
    with operation(team, f"save({name})"):
        captured = capture(saver, state, contents, files)
        size = persist(saver, root, captured, Label(name, step or 0, {})).size
    if team.rank == 0:
        elapsed = time.monotonic() - began
        log_save(locate(root.store, name), size, elapsed, elapsed)
    return locate(root.store, name)
