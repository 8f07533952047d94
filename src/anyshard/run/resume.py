"""Chooses the checkpoint that a run continues from."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from anyshard.engine.commit.catalog import Catalog, Survey, folder_name, step_of, survey
from anyshard.errors import CheckpointError, log, printable, some
from anyshard.format.manifest import MANIFEST
from anyshard.ranks.team import Team
from anyshard.run.loading import LoadOptions, LoadReport, State, load_newest
from anyshard.run.sources import Candidate, candidates
from anyshard.run.teams import form_team, operation
from anyshard.storage import Store, locate, obstacle, open_store


def restore_run(
    team: Team, catalogs: Sequence[Catalog], state: State, step: int | None, options: LoadOptions
) -> tuple[LoadReport, list[str]]:
    """Collective: load the newest whole checkpoint in the roots, of which the last is durable.

    Also returns the tokens of the damaged checkpoints that were passed over.
    """
    stores = [catalog.root for catalog in catalogs]
    where = printable(stores[-1].location)
    with operation(team, "restore" if step is None else f"restore(step={step})"):
        found = survey(team, catalogs)
        choices = list(candidates(team, stores, found))
        if step is not None:
            choices = [c for c in choices if c.path == locate(stores[0], folder_name(step))]
            if not choices:
                steps = some(sorted({info.step for info in found.checkpoints}), 20) or "none"
                raise CheckpointError(f"{where} has no step {step}; it has {steps}")
        if not choices:
            _require_fresh(team, stores[-1], found.foreign)
            return LoadReport(), []
        if found.foreign and team.rank == 0:
            log.warning("ignoring what other tools left in %s: %s", where, some(found.foreign))

        def look_again() -> list[Candidate]:
            if now := list(candidates(team, stores, survey(team, catalogs))):
                choices[:] = now
            return choices

        report = load_newest(team, choices, state, options, look_again if step is None else None)
        return report, [c.token for c in choices[: len(report.skipped)] if c.token]


def _require_fresh(team: Team, root: Store, foreign: list[str]) -> None:
    where = printable(root.location)
    if why := team.call(lambda: obstacle(root), f"looking at {where}"):
        raise CheckpointError(
            f"a run's root is a folder, and {why}. To read a checkpoint that is one file, "
            "call anyshard.load(path, state)"
        )
    if MANIFEST in foreign:
        raise CheckpointError(
            f"{where} is one checkpoint, not a fresh run. Give the run's root and "
            "restore(state, step=...), or call anyshard.load(path, state)"
        )
    if foreign:
        raise CheckpointError(
            f"{where} holds checkpoints that this run did not write ({some(foreign)}), so it "
            "is not a fresh run. Choose an empty root, and call anyshard.load(path, state) to "
            "continue from one of them"
        )
    if team.rank == 0:
        log.info("no checkpoint in %s, so this is a fresh run", where)


def finished_checkpoints(root: str, *last_files: str) -> list[str]:
    """Collective: the paths of the whole checkpoints in a trainer's root, newest first.

    The trainer's own count too. It writes one of `last_files` last, so a folder that has one is
    finished. They come before ours only if they are later by both step and time.
    """
    team = form_team()
    with operation(team, "resume"):
        found = survey(team, [Catalog(open_store(root))])
        names = team.broadcast(lambda: _order(root, found, last_files), list[str])
    return [os.path.join(root, name) for name in names]


def _order(root: str, found: Survey, last_files: Sequence[str]) -> list[str]:
    theirs = sorted(filter(step_of, found.foreign), key=lambda name: -(step_of(name) or 0))
    everything = [*(info.name for info in found.checkpoints), *found.unreadable, *theirs]
    times = {
        name: max(_written_at(Path(root, name, file)) for file in last_files) for name in everything
    }
    ours = [info for info in found.checkpoints if info.whole and times[info.name]]
    finished = [name for name in theirs if times[name]]
    newer = [
        name
        for name in finished
        if ours and (step_of(name) or 0) > ours[0].step and times[name] > times[ours[0].name]
    ]
    names = list(dict.fromkeys([*newer, *(info.name for info in ours), *finished]))
    for name in times.keys() - set(names):
        log.warning("passed over %s, which is incomplete", printable(Path(root, name)))
    return names


def _written_at(file: Path) -> float:
    """When a file was written. 0 if it is absent, or is JSON that cannot be read."""
    try:
        if file.suffix == ".json":
            json.loads(file.read_bytes())
        return file.stat().st_mtime or 1
    except (OSError, ValueError):
        return 0
