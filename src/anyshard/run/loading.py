"""A load from end to end: check everything, then read, then install; or fall back."""

import time
from collections.abc import Callable, MutableMapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from anyshard.engine.read.plan import plan_load
from anyshard.engine.read.removal import ATTEMPTS, noticing_removal, require_unchanged
from anyshard.engine.read.source import Source
from anyshard.errors import (
    CheckpointError,
    CorruptCheckpointError,
    RemovedError,
    log,
    printable,
    size_text,
    some,
)
from anyshard.interop.translate import Transpose, cross, transpose_rule
from anyshard.interop.translate.copied import fitted
from anyshard.interop.translate.pretrained import LiveModels
from anyshard.interop.translate.quantized import check_scales
from anyshard.ranks.team import Team
from anyshard.run.checks import advise
from anyshard.run.progress import showing_progress
from anyshard.run.sources import Candidate, resolve
from anyshard.run.teams import form_team, operation
from anyshard.state.options import Only, selector
from anyshard.state.restore.agree import check_fit, require_only_weights
from anyshard.state.restore.former import choose_rename
from anyshard.state.restore.fqns import ByFqn, plan_by_fqn
from anyshard.state.restore.loaders import run_loaders, set_loaders, wanted_loaders
from anyshard.state.restore.modules import materialize_lazy
from anyshard.state.restore.objects import reshardable_objects
from anyshard.state.restore.overview import Overview, agree_on_choices, gather_overview
from anyshard.state.restore.plan import RestorePlan
from anyshard.state.restore.planner import plan_restore
from anyshard.state.restore.renaming import Rename, Renamer
from anyshard.state.restore.state_dicts import Matching
from anyshard.state.restore.ties import check_ties
from anyshard.state.restore.view import view_checkpoint
from anyshard.state.tree import StateTree, build_tree, gc_paused
from anyshard.storage import Location, open_store

State = MutableMapping[Any, Any]


@dataclass(frozen=True, kw_only=True)
class LoadReport:
    """What `load` or `Checkpointer.restore` did. Apart from `path`, it is the same on every rank.

    Attributes:
        step: The step that the checkpoint was saved at. 0 on a fresh run, or if it records none.
        path: The checkpoint that was loaded. None on a fresh run.
        missing: Names that are in the state and not in the checkpoint. They keep their values.
            Empty unless `strict=False`.
        unexpected: Names in the checkpoint, under a key of the state, that no rank loaded. With
            `strict=True`, only those that `rename` dropped, and in a Hugging Face folder those of
            another head than the model's.
        skipped: The paths of damaged checkpoints that were passed over for an older one.
        removed: Keys of the state's plain dicts and namespaces, such as a config's, that are gone
            because the saved value, which replaced the live one, did not have them.

    Example:
        report = anyshard.load("pretrained", {"model": model}, strict=False)
        print("left as initialized:", report.missing)
    """

    step: int = 0
    path: str | None = None
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of `load` that say how to match and read, checked."""

    strict: bool
    cast: bool
    rename: Rename
    transpose: Transpose
    share_reads: bool | None
    only: Only
    by_fqn: ByFqn | None = None  # match by DCP's rules, in place of the options above

    def __post_init__(self) -> None:
        """A mistake must show on a fresh run too, not only at the first resume."""
        Renamer(self.rename)
        transpose_rule(self.transpose)
        selector(self.only)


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
    """Collective: load a checkpoint into `state`, in place, whatever layout saved it.

    Every rank calls it. Names, shapes and dtypes are checked on all ranks before anything is
    changed, and checksums are verified while reading.

    Args:
        path: A checkpoint's folder or URL; a run's root, which stands for its newest whole
            checkpoint; or another tool's checkpoint.
        state: A dict of modules, optimizers, schedulers, tensors, objects with `load_state_dict`
            and plain values. Only its keys are loaded. Plain values are replaced in the dict.
        strict: Raise if, under those keys, the state or the checkpoint has a name that the other
            lacks. If False, such names are counted in a warning, and listed in the report.
        cast: Allow conversions that lose precision, such as float32 to bfloat16.
        rename: Changes the checkpoint's names, such as "model/head.weight", before they are
            matched: a dict from regular expressions to replacements, or a function. None as the
            new name drops the entry. Optimizer state and master weights follow their parameter.
        transpose: Between Paddle and PyTorch: regular expressions for the saved matrices to
            transpose, where neither their layer nor their shape tells.
        share_reads: Whether bytes that several ranks need are read by one and sent to the others.
            By default they are if the storage is remote.
        only: The `only` that the checkpoint was saved with. The modules' tensors that it leaves
            out may then be absent. Whatever the checkpoint does have is still loaded.
        group: The process group whose ranks load together. By default, all ranks.
        timeout: The seconds without progress after which every rank raises.

    Returns:
        A `LoadReport`, with the checkpoint's step.

    Raises:
        StateMismatchError: The state and the checkpoint do not fit. Nothing was loaded.
        CorruptCheckpointError: The checkpoint is damaged, or all those in the root are. The
            message says if the state was partly overwritten.
        CheckpointError: There is no checkpoint at `path`, or a rank or the storage failed.

    Example:
        state = {"model": model, "optimizer": optimizer, "epoch": 0}
        report = anyshard.load("runs/demo", state)
        print(report.step, state["epoch"])
    """
    options = LoadOptions(strict, cast, rename, transpose, share_reads, only)
    location, team = open_store(path).location, form_team(group, timeout)
    advise(team.rank, state)
    with operation(team, "load"):
        find = partial(resolve, team, location, state)
        found = find()
        is_root = any(candidate.token for candidate in found)
        return load_newest(team, found, state, options, find if is_root else None)


def load_newest(
    team: Team,
    candidates: Sequence[Candidate],
    state: State,
    options: LoadOptions,
    look_again: Callable[[], Sequence[Candidate]] | None = None,
) -> LoadReport:
    """Collective: load the first candidate that is whole. All ranks fall back together.

    `look_again` gives a root's candidates as they are now. With it, the load starts over when a job
    that saves there has moved on. The report's `skipped` is then the start of its last answer.
    """
    began, attempts = time.monotonic(), ATTEMPTS
    skipped: list[tuple[str, CorruptCheckpointError]] = []
    touched: set[str] = set()
    while len(skipped) < len(candidates):
        candidate = candidates[len(skipped)]
        try:
            source, report, total = _open_and_load(team, candidate, state, options, touched)
        except CorruptCheckpointError as error:
            is_removed, first = isinstance(error, RemovedError), candidates[0]
            # Also after what looks like damage: another node's disk may have been pruned first.
            if look_again is not None and attempts > 1 and (is_removed or not skipped):
                candidates = _look_again(team, look_again) or candidates
                if is_removed or candidates[0].token != first.token:
                    attempts, skipped = attempts - 1, []
                    continue
            if is_removed:
                raise RemovedError(f"{error}{_overwritten(team, touched)}") from None
            skipped.append((candidate.path, error))
            continue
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
    raise CorruptCheckpointError(many + reasons + candidates[-1].hint + _overwritten(team, touched))


def _look_again(team: Team, look: Callable[[], Sequence[Candidate]]) -> Sequence[Candidate]:
    """Collective: no candidates on any rank if one of them fails, as when the root is gone."""
    try:
        with team.together():
            return look()
    except CheckpointError:
        return []


def _overwritten(team: Team, touched: set[str]) -> str:
    """Collective: what a failed load's message says about the state."""
    return (
        ". The state is partly overwritten; do not train on it" if team.any(bool(touched)) else ""
    )


def _open_and_load(
    team: Team, candidate: Candidate, state: State, options: LoadOptions, touched: set[str]
) -> tuple[Source, LoadReport, int]:
    """Collective: one try, which fails on all ranks or on none."""
    with team.together(meet_at_end=False):  # the overview's rounds tell if any rank failed to open
        source = candidate.open()
        objects = state if options.by_fqn is None else {}  # a flat state has none
        overview = gather_overview(
            team, objects, saved_ranks=source.world_size, renames=options.rename is not None
        )
    with (
        noticing_removal(team, source.path, source.is_gone),
        team.together(),
        ExitStack() as on_failure,
        ExitStack() as at_end,
    ):
        report, size = _load(team, source, state, overview, options, touched, on_failure, at_end)
        on_failure.pop_all()
    return source, report, size


@gc_paused()
def _load(
    team: Team,
    source: Source,
    state: State,
    overview: Overview,
    options: LoadOptions,
    touched: set[str],
    on_failure: ExitStack,
    at_end: ExitStack,
) -> tuple[LoadReport, int]:
    """Collective: load one checkpoint. Returns the report, and the bytes that all ranks got.

    `touched` has the names that earlier candidates overwrote before they failed. It is added to.
    """
    stored = source
    if options.by_fqn is None:
        tree, models, restore = _match(team, source, state, overview, options, on_failure, at_end)
    else:
        from anyshard.run.fqn_leaves import derived_leaves  # not above: it needs PyTorch

        source, tree = source.as_stored(), build_tree({})
        expect = at_end.enter_context(source.reading_ahead(team))
        models = LiveModels(team, tree)
        restore = plan_by_fqn(team, source, state, options.by_fqn, expect, derived_leaves)
    source = restore.saved.source
    if stored.manifest is not None and stored.manifest.weights_only:
        require_only_weights(restore, tree, () if options.by_fqn is None else state)

    # Check everything. Only a module's own loading code can say which keys it takes.
    matching = Matching(options.only, options.strict, options.cast, models.optional)
    with run_loaders(team, restore, tree, matching, touched):
        if stale := sorted(touched - restore.touched):
            raise CorruptCheckpointError(
                f"{printable(source.path)} lacks {some(stale)}, which another has overwritten"
            )
        missing, unexpected, removed, has_ties = check_fit(team, restore, tree, options.strict)
        if not options.strict:
            check_scales(source, unexpected)
        unexpected = sorted([*unexpected, *models.left_out])
        load_plan = plan_load(team, source, restore.requests)
        total = team.all_reduce(load_plan.nbytes, int, sum, int)  # also a barrier
        if has_ties:
            check_ties(team, source, restore.ties)
            team.barrier()

    # Only now, when every rank has found everything, touch the state.
    touched |= restore.touched
    with showing_progress(team, source.path, load_plan):
        restore.read(team, load_plan)
        require_unchanged(team, stored)
        team.barrier()
    restore.install(state)
    report = LoadReport(
        step=source.step, path=source.path, missing=missing, unexpected=unexpected, removed=removed
    )
    return report, total


def _match(
    team: Team,
    source: Source,
    state: State,
    overview: Overview,
    options: LoadOptions,
    on_failure: ExitStack,
    at_end: ExitStack,
) -> tuple[StateTree, LiveModels, RestorePlan]:
    """Collective: view the live objects, and plan what each gets from the source."""
    # Give the source's entries the names and the orientation that the live state has.
    tree = build_tree(state, order=overview.order)
    rename = None if options.rename is None else Renamer(options.rename)
    models = LiveModels(team, tree)
    source = fitted(team, source, lambda: tree.outline()._replace(rename=rename, models=models))
    source = cross(
        team, source, tree, options.rename, options.transpose, has_paddle=overview.has_paddle
    )
    if options.share_reads is not None:
        source.share_reads(options.share_reads)

    # Decide what each live value gets. The source starts to read for the first of them.
    keys = set(tree.keys)
    names = choose_rename(team, tree, source.entries, options.rename, overview.renames)
    saved = view_checkpoint(team, source, keys, names, reshardable_objects(tree))
    if materialize_lazy(tree, saved, on_failure):
        tree = build_tree(state, order=overview.order)
    loaders, reseed = agree_on_choices(team, overview, wanted_loaders(tree, saved))
    set_loaders(tree, loaders)
    expect = at_end.enter_context(source.reading_ahead(team))
    restore = plan_restore(
        state, tree, saved, only=options.only, cast=options.cast, reseed=reseed, expect=expect
    )
    restore.missing = [name for name in restore.missing if name not in models.optional]
    return tree, models, restore
