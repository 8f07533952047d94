"""A load from end to end: check everything, then read, then install; or fall back."""

import inspect
import time
from collections.abc import Iterable, MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from anyshard.engine.read.plan import plan_load
from anyshard.engine.read.source import Source
from anyshard.errors import CorruptCheckpointError, StateMismatchError, printable, some
from anyshard.format.names import top
from anyshard.interop.translate import Transpose, cross, patterns_judge
from anyshard.ranks.team import Team
from anyshard.run.advice import advise
from anyshard.run.logs import log, size_text
from anyshard.run.pauses import collector_paused
from anyshard.run.sources import Candidate, resolve
from anyshard.run.teams import form_team, operation
from anyshard.state.options import Only, selector
from anyshard.state.restore.bind import Binder, dividers, generator_prints
from anyshard.state.restore.binding import Binding
from anyshard.state.restore.renaming import Rename, Renamer
from anyshard.state.restore.saved import Saved
from anyshard.state.restore.ties import check_ties
from anyshard.state.tree import StateTree
from anyshard.storage import Location, open_store

State = MutableMapping[Any, Any]


@dataclass(frozen=True, kw_only=True)
class LoadReport:
    """What a load did. Apart from `path`, it is the same on every rank."""

    step: int = 0
    path: str | None = None  # None on a fresh run
    missing: list[str] = field(default_factory=list)  # in the state, not in the checkpoint
    unexpected: list[str] = field(default_factory=list)  # in the checkpoint, loaded by no rank
    skipped: list[str] = field(default_factory=list)  # damaged checkpoints that were passed over


@dataclass(frozen=True)
class LoadOptions:
    strict: bool
    cast: bool
    rename: Rename
    transpose: Transpose
    share_reads: bool | None
    only: Only

    def __post_init__(self) -> None:
        """A mistake must show on a fresh run too, not only at the first resume."""
        Renamer(self.rename)
        patterns_judge(self.transpose)
        selector(self.only)


class _Findings(NamedTuple):
    """What one rank made of a checkpoint."""

    missing: list[str]
    problems: list[str]
    warnings: dict[str, list[str]]
    used: bytes  # a bit for each entry
    expected: bytes  # likewise: under a key that this rank has, or dropped by `rename`


def load(
    path: Location,
    state: State,
    *,
    strict: bool = True,
    cast: bool = False,
    rename: Rename = None,
    transpose: Transpose = None,
    share_reads: bool | None = None,
    only: Only = None,
    group: Any = None,
    timeout: float = 600,
) -> LoadReport:
    """Load a checkpoint into `state`, in place, whatever layout saved it. All ranks call it.

    `path` may also be a run's root, or another tool's checkpoint.
    """
    options = LoadOptions(strict, cast, rename, transpose, share_reads, only)
    location, team = open_store(path).location, form_team(group, timeout)
    advise(team.rank, state)
    with operation(team, "load"):
        return load_newest(team, resolve(team, location), state, options)


def load_newest(
    team: Team, candidates: Iterable[Candidate], state: State, options: LoadOptions
) -> LoadReport:
    """Collective: load the first candidate that is whole. All ranks fall back together."""
    began = time.monotonic()
    skipped: list[tuple[str, CorruptCheckpointError]] = []
    touched: set[str] = set()
    for candidate in candidates:
        try:
            with team.together():
                source = candidate.open()
                report, size = _load(team, source, state, options, touched)
        except CorruptCheckpointError as error:
            skipped.append((candidate.path, error))
            continue
        total = team.all_reduce(size, int, sum, int)
        if team.rank == 0:
            for path, reason in skipped:
                log.warning("passed over %s: %s", printable(path), reason)
            log.info(
                "loaded %s (step %d): %s in %.2f s%s",
                printable(source.path),
                source.step,
                size_text(total),
                time.monotonic() - began,
                f"; lossy: {some(source.lossy)}" if source.lossy else "",
            )
        return replace(report, skipped=[path for path, _ in skipped])
    reasons = "; ".join(str(error) for _, error in skipped[:5])
    many = f"none of the {len(skipped)} checkpoints is whole: " if len(skipped) > 1 else ""
    partly = (
        ". The state is partly overwritten; do not train on it" if team.any(bool(touched)) else ""
    )
    raise CorruptCheckpointError(many + reasons + partly)


@collector_paused()
def _load(
    team: Team, source: Source, state: State, options: LoadOptions, touched: set[str]
) -> tuple[LoadReport, int]:
    live = StateTree(state)
    rename = None if options.rename is None else Renamer(options.rename)
    source = source.fit(team, lambda: live.destination()._replace(rename=rename))
    if "team" in inspect.signature(cross).parameters:  # to be deleted
        source = cross(team, source, live, options.rename, options.transpose)
    else:
        source = cross(source, live, options.rename, options.transpose)
    if options.share_reads is not None:
        source.share_reads(options.share_reads)
    keys = {node.name for node in live.nodes.values()}
    saved = Saved(team, source, keys, options.rename, dividers(live))
    apart: list[str] = []
    if source.world_size == 1 < team.size:
        # One rank cannot show whether ranks are meant to share a stream. This job's seeds can.
        apart = team.all_reduce(generator_prints(live), dict[str, str], _differing, list[str])
    binding = Binding(saved, options.cast)
    binder = Binder(live, binding, options.only, apart)
    if stale := sorted(touched - binding.touched):
        raise CorruptCheckpointError(
            f"{printable(source.path)} lacks {some(stale)}, which a damaged one has overwritten"
        )
    report = _agree(team, source, binding, keys, options.strict)
    check_ties(team, source, binding.ties)
    reading = plan_load(team, source, binding.wants)
    team.barrier()  # nothing is touched before every rank has found everything
    touched |= binding.touched
    for device in binding.devices:
        device.begin()
    for local in binding.padded:
        local.device.zero(local.data)
    try:
        reading.run(team)
    finally:
        for device in binding.devices:
            device.wait()
    team.barrier()
    binder.finish(state)
    return report, reading.nbytes


def _differing(prints: list[dict[str, str]]) -> list[str]:
    seen: dict[str, str] = {}
    return sorted({n for mine in prints for n, d in mine.items() if seen.setdefault(n, d) != d})


def _agree(
    team: Team, source: Source, binding: Binding, keys: set[str], strict: bool
) -> LoadReport:
    """Join all ranks' findings, and raise if the state and the checkpoint do not fit."""
    saved, names = binding.saved, list(source.entries)

    def bits(flags: Iterable[bool]) -> bytes:
        return np.packbits(np.fromiter(flags, bool, len(names))).tobytes()

    def anywhere(bitmaps: Iterable[bytes]) -> Any:
        joined = np.bitwise_or.reduce([np.frombuffer(b, np.uint8) for b in set(bitmaps)])
        return np.unpackbits(joined)[: len(names)].astype(bool)

    def judge(everyone: list[_Findings]) -> tuple[list[str], list[str]]:
        missing = sorted({name for one in everyone for name in one.missing})
        problems = list(dict.fromkeys(problem for one in everyone for problem in one.problems))
        used = anywhere(one.used for one in everyone)
        left = [
            names[i] for i in np.flatnonzero(anywhere(one.expected for one in everyone) & ~used)
        ]
        unexpected = [saved.new[name] for name in left if name in saved.new]
        matched = {top(saved.new.get(names[i], "")) for i in np.flatnonzero(used)}
        unmatched = {top(n) for n in missing} & {top(n) for n in unexpected} - matched
        if missing and (unmatched or not used.any()):
            theirs = [n for n in unexpected if top(n) in unmatched] or names
            ours = [n for n in missing if top(n) in unmatched] or missing
            problems.append(
                f"no name matches: the state has {some(ours, 3)}, the checkpoint has "
                f"{some(theirs, 3)} (`rename` maps one to the other)"
            )
        elif strict:
            cure = "(strict=False leaves them out; `rename` maps names)"
            problems += [f"the checkpoint lacks {some(missing)} {cure}"] * bool(missing)
            problems += [f"the state lacks {some(unexpected)} {cure}"] * bool(
                unexpected and not binding.problems
            )
        if problems:
            raise StateMismatchError(
                f"{printable(source.path)} does not fit the state, and nothing was loaded: "
                + "; ".join(problems[:5])
                + f"; and {len(problems) - 5} more" * (len(problems) > 5)
            )
        warnings: dict[str, set[str]] = {}
        for sentence, about in (item for one in everyone for item in one.warnings.items()):
            warnings.setdefault(sentence, set()).update(about)
        for sentence, subjects in warnings.items():
            log.warning("%s: %s", sentence, some(sorted(subjects)))
        return missing, sorted(saved.new.get(name, name) for name in left)

    entries = source.entries
    findings = _Findings(
        binding.missing,
        binding.problems[:20],
        {sentence: about[:20] for sentence, about in binding.warnings.items()},
        bits(name in saved.used for name in names),
        bits(
            entries[name].alias is None and top(saved.new.get(name, name)) in keys for name in names
        ),
    )
    missing, unexpected = team.all_reduce(findings, _Findings, judge, tuple[list[str], list[str]])
    return LoadReport(step=source.step, path=source.path, missing=missing, unexpected=unexpected)
