"""Chooses the checkpoint that a run continues from."""

import json
import os
from collections.abc import Sequence
from typing import NamedTuple

from anyshard.engine.commit.catalog import Catalog, CheckpointInfo, folder_name, step_of
from anyshard.engine.commit.lineage import ancestors, newest
from anyshard.engine.commit.survey import (
    Survey,
    announce,
    refuse_weights_only,
    require_newest,
    require_resumable,
    survey,
)
from anyshard.errors import CheckpointError, log, printable, some
from anyshard.format.lineage import Lineage
from anyshard.format.manifest import MANIFEST, Best
from anyshard.ranks.team import Team
from anyshard.run.best import require_best
from anyshard.run.loading import LoadOptions, LoadReport, State, load_newest
from anyshard.run.sources import Candidate, candidates
from anyshard.run.teams import form_team, operation
from anyshard.storage import Store, locate, obstacle, open_store, read_metadata


class Restored(NamedTuple):
    """The outcome of a restore."""

    report: LoadReport
    damaged: list[str]  # the tokens of the checkpoints that were passed over
    lineage: Lineage  # of the job that goes on from here


class BestStep(NamedTuple):
    """Stands for the step of the best checkpoint: by this rule, or else by the recorded one."""

    rule: Best | None


def restore_run(
    team: Team,
    catalogs: Sequence[Catalog],
    state: State,
    step: int | BestStep | None,
    options: LoadOptions,
) -> Restored:
    """Collective: load the run's newest whole checkpoint. The last of the roots is durable."""
    stores = [catalog.root for catalog in catalogs]
    where = stores[-1].location

    def choose(found: Survey) -> list[Candidate]:
        if step is None:
            require_resumable(found, where)
            return list(candidates(team, stores, found, found.resumable))
        if isinstance(step, BestStep):
            best = require_best(step.rule, found.without_orphans, where)
            return _of_saves(team, stores, found, [best], best.name)
        return _of_step(team, stores, found, step)

    tries: list[tuple[Survey, list[Candidate]]] = []

    def look() -> list[Candidate]:
        found = survey(team, catalogs)
        if (choices := choose(found)) or not tries:
            tries.append((found, choices))
        return choices

    asked = "best" if isinstance(step, BestStep) else step
    with operation(team, "restore" if step is None else f"restore(step={asked!r})"):
        report, parent = LoadReport(), None
        if choices := look():
            report = load_newest(team, choices, state, options, look if step is None else None)
        found, choices = tries[-1]
        if choices:
            token = choices[len(report.skipped)].token
            parent = next(info for info in found.checkpoints if info.token == token)
        else:
            _require_fresh(team, stores[-1], found.foreign)
        if team.rank == 0:
            announce(found, parent, where)
            if found.foreign:
                text = "ignoring what other tools left in %s: %s"
                log.warning(text, printable(where), some(found.foreign))
        damaged = [c.token for c in choices[: len(report.skipped)] if c.token]
        return Restored(report, damaged, found.continuing(parent))


def _of_step(team: Team, roots: Sequence[Store], found: Survey, step: int) -> list[Candidate]:
    """Tiers and disks may hold several saves of one step. The run's own stands for it."""
    name = folder_name(step)
    saves = [info for info in found.line if info.name == name]
    saves = saves or [info for info in found.checkpoints if info.name == name][:1]
    choices = _of_saves(team, roots, found, saves, name)
    if not choices:
        steps = some(sorted({info.step for info in found.checkpoints}), 20) or "none"
        raise CheckpointError(f"{printable(roots[-1].location)} has no step {step}; it has {steps}")
    return choices


def _of_saves(
    team: Team, roots: Sequence[Store], found: Survey, saves: list[CheckpointInfo], name: str
) -> list[Candidate]:
    path = locate(roots[0], name)
    if saves and all(info.weights_only for info in saves):
        raise CheckpointError(
            f"{printable(locate(roots[-1], name))} is weights only, so no run can resume from it. "
            'Restore another step, or read its weights with anyshard.load(path, {"model": model})'
        )
    saves = [info for info in saves if not info.weights_only]
    return [c._replace(hint="") for c in candidates(team, roots, found, saves) if c.path == path]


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
        found = survey(team, [Catalog(open_store(root))], thorough=True)
        require_newest(found, root)
        names = team.broadcast(lambda: _order(root, found, last_files), list[str])
        if not names:
            refuse_weights_only(found, root)
    return [os.path.join(root, name) for name in names]


def _order(root: str, found: Survey, last_files: Sequence[str]) -> list[str]:
    theirs = sorted(filter(step_of, found.foreign), key=lambda name: -(step_of(name) or 0))
    times = {
        name: max(_written_at(open_store(root).child(name), file) for file in last_files)
        for name in (*(info.name for info in found.checkpoints), *found.unreadable, *theirs)
    }
    line = [info for info in found.checkpoints if times[info.name]]  # saved by a trainer
    if line:
        line = ancestors(newest(line).lineage, found.checkpoints)
    ours = [info for info in line if info.can_resume and times[info.name]]
    if ours:
        announce(found, ours[0], root)
    finished = [name for name in theirs if times[name]]
    newer = [
        name
        for name in finished
        if ours and (step_of(name) or 0) > ours[0].step and times[name] > times[ours[0].name]
    ]
    names = list(dict.fromkeys([*newer, *(info.name for info in ours), *finished]))
    tried = {info.name for info in (*line, *found.resumable) if not info.weights_only}
    # An earlier one is not passed over. It may be what an evaluator left in a pruned folder.
    step = (step_of(names[0]) or 0) if names else 0
    later = [name for name in theirs if (step_of(name) or 0) > step]
    for name in sorted({*tried, *found.unreadable, *later} - set(names)):
        log.warning("passed over %s, which is incomplete", printable(os.path.join(root, name)))
    if names and not ours and (shrunk := [info.name for info in line if info.weights_only]):
        log.warning("passed over what is weights only in %s: %s", printable(root), some(shrunk))
    return names


def _written_at(folder: Store, name: str) -> float:
    """When a file was written. 0 if it is absent, or is JSON that cannot be read."""
    try:
        if name.endswith(".json"):
            json.loads(read_metadata(folder, name))
        above, _, name = name.rpartition("/")
        return folder.list(above)[name].written or 1
    except (FileNotFoundError, PermissionError, IsADirectoryError, KeyError, ValueError):
        return 0
