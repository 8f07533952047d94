"""The folders in a transformers run: which to resume from, and which to remove."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from anyshard.engine.commit.catalog import Catalog, CheckpointInfo, Survey, step_of, survey
from anyshard.errors import printable
from anyshard.integrations._background import TIMEOUT
from anyshard.run.logs import log
from anyshard.run.teams import form_team, operation
from anyshard.storage import open_store

TRAINER_STATE = "trainer_state.json"


def resumable(output_dir: str) -> list[str]:
    """Collective: the whole checkpoints, ours and the stock Trainer's, newest first."""
    team = form_team(None, TIMEOUT)
    with operation(team, "resume"):
        found = survey(team, [Catalog(open_store(output_dir))])
        names = team.all_reduce(None, None, lambda _: _order(Path(output_dir), found), list[str])
    return [os.path.join(output_dir, name) for name in names]


def _order(root: Path, found: Survey) -> list[str]:
    everything = [save.name for save in found.saves] + [*found.unreadable]
    stock = sorted(filter(step_of, found.foreign), key=lambda name: -(step_of(name) or 0))
    # The stock Trainer writes its state last, so a folder that has one is finished.
    times = {name: _state_time(root / name) for name in (*everything, *stock)}
    ours = [save for save in found.saves if save.whole and times[save.name]]
    finished = [name for name in stock if times[name]]
    newer = [
        name
        for name in finished
        if ours and (step_of(name) or 0) > ours[0].step and times[name] > times[ours[0].name]
    ]
    names = list(dict.fromkeys([*newer, *(save.name for save in ours), *finished]))
    for name in times.keys() - set(names):
        log.warning("passed over %s, which is incomplete", printable(root / name))
    return names


def _state_time(folder: Path) -> float:
    """When its trainer state was written, or 0 if there is none to be read."""
    try:
        json.loads((folder / TRAINER_STATE).read_bytes())
        return (folder / TRAINER_STATE).stat().st_mtime or 1
    except (OSError, ValueError):
        return 0


def over_limit(saves: Sequence[CheckpointInfo], limit: int | None, best: str | None) -> list[str]:
    """As in the stock Trainer, the best counts towards the limit, and the newest always stays."""
    if limit is None or limit <= 0:
        return []
    whole = [save.name for save in saves if save.whole]
    kept = {*whole[:1], *(name for name in whole if name == best)}
    for name in whole:
        if len(kept) < limit:
            kept.add(name)
    return [save.name for save in saves if save.name not in kept] if whole else []
