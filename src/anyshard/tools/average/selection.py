"""Finds and opens the checkpoints to average."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from anyshard.engine.commit.named import RunCatalog, step_at_most, step_in, without_repeats
from anyshard.engine.commit.survey import Survey, announce, survey
from anyshard.engine.read.source import Source
from anyshard.errors import CheckpointError, CorruptCheckpointError, log, printable, some
from anyshard.ranks.team import Team
from anyshard.run.newest import read_newest
from anyshard.storage import Store, locate, open_store

# What the Trainer, torchtitan, DeepSpeed, verl, Megatron and Accelerate call a run's folders.
_NUMBERED = re.compile(r"(checkpoint[-_]|step-|global_step_?|iter_)([0-9]{1,18})")
_BY_PATH = "give the checkpoints' own paths in place of --last"


def open_sources(paths: Sequence[str], last: int | None) -> list[Source]:
    """The checkpoints at these paths, or the `last` ones of the run at one, oldest first."""
    if last is None and len(paths) < 2:
        raise CheckpointError("give --last N with a run's root, or several checkpoints, before DST")
    if last is not None:
        if last < 1:
            raise CheckpointError(f"--last takes a whole number from 1, not {last}")
        if len(paths) > 1:
            raise CheckpointError("--last takes one run's root. Leave it out to give several paths")
        root = open_store(paths[0])
        paths = [locate(root, name) for name in _last_folders(root, last)]
    sources = [read_newest(path, lambda source: source) for path in paths]
    places = Counter(s.path if "://" in s.path else os.path.realpath(s.path) for s in sources)
    if repeated := [path for path, count in places.items() if count > 1]:
        log.warning("given more than once, and counted each time: %s", some(repeated))
    return sources


def _last_folders(root: Store, count: int) -> list[str]:
    team, where = Team(), printable(root.location)
    with team.together("open"):
        found = survey(team, [RunCatalog(root)])
    steps = _lineage(found, root.location) if found.checkpoints else _by_number(root, found)
    chosen = list(steps)[-count:]
    oldest = steps[chosen[0]] if len(chosen) == count else -1
    # To pass over one would give another average than was asked for.
    for name, reason in found.unreadable.items():
        if step_at_most(name) >= oldest:
            raise CorruptCheckpointError(
                f"{reason}. It may be among the last {count}; to leave it out, {_BY_PATH}"
            )
    if not chosen:
        raise CheckpointError(f"{where} is not the root of a run. Give that, or {_BY_PATH}")
    if len(chosen) < count:
        has_others = any(info.name not in steps for info in without_repeats(found.checkpoints))
        raise CheckpointError(
            f"--last {count} asks for more than the run in {where} has: {some(chosen, 10)}. Give "
            f"--last {len(chosen)}"
            + (". The others there were rolled back, or are of another run" if has_others else "")
        )
    if others := [n for n in found.foreign if n not in steps and (step_in(n) or -1) > oldest]:
        log.warning("passed over %s, which another tool wrote; give its own path", some(others))
    return chosen


def _lineage(found: Survey, where: str) -> dict[str, int]:
    """The steps of the newest checkpoint and its ancestors, by folder, oldest first.

    Those that hold only weights count too. So do another tool's from before the first of ours.
    """
    line = without_repeats(found.line)
    announce(found, line[0] if line else None, where)
    ours = {info.name: info.step for info in reversed(line)}
    first = min(info.step for info in found.checkpoints)
    theirs = sorted((step, name) for name in found.foreign if (step := step_in(name)) is not None)
    return {name: step for step, name in theirs if step < first} | ours


def _by_number(root: Store, found: Survey) -> dict[str, int]:
    """The same for a run of another tool, which records no lineage."""
    series: dict[str, dict[str, int]] = defaultdict(dict)
    for name, item in root.list(brief=True).items():
        if name in found.unfinished:
            continue
        if item.is_folder and (parts := _NUMBERED.fullmatch(name)):
            series[parts[1]][name] = int(parts[2])
        elif name.endswith(".ckpt") and (step := step_in(name)) is not None:
            series["*.ckpt"][name] = step
    if len(series) > 1:
        raise CheckpointError(
            f"{printable(root.location)} has checkpoints of several kinds "
            f"({some(sorted(series))}); {_BY_PATH}"
        )
    return dict(sorted(next(iter(series.values()), {}).items(), key=lambda item: item[1]))
