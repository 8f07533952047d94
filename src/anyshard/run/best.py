"""Which of a run's checkpoints is the best."""

from collections.abc import Sequence

from anyshard.engine.commit.catalog import CheckpointInfo
from anyshard.engine.commit.lineage import newest, superseded
from anyshard.errors import CheckpointError, printable, some
from anyshard.format.manifest import Best


def ranked(rule: Best, checkpoints: Sequence[CheckpointInfo]) -> list[CheckpointInfo]:
    """Those that have the metric, the best first. Of two that are equal, the older is better."""
    sign = 1 if rule.mode == "min" else -1
    scored = [
        ((sign * value, info.lineage.clock, info.name), info)
        for info in checkpoints
        if (value := info.metrics.get(rule.metric)) is not None
    ]
    return [info for _, info in sorted(scored, key=lambda pair: pair[0])]


def _of_the_run(checkpoints: list[CheckpointInfo]) -> list[CheckpointInfo]:
    """Those that `Keep` compares: other lineages' metrics may mean something else."""
    return superseded(newest(checkpoints).lineage, checkpoints) if checkpoints else []


def recorded_rule(checkpoints: list[CheckpointInfo]) -> Best | None:
    """The rule that the run was last saved under. `checkpoints` come newest first."""
    return next((info.best for info in _of_the_run(checkpoints) if info.best is not None), None)


def find_best(rule: Best | None, checkpoints: list[CheckpointInfo]) -> CheckpointInfo | None:
    """The best of a root's checkpoints, by `rule` or else by the recorded one."""
    rule = rule or recorded_rule(checkpoints)
    return None if rule is None else next(iter(ranked(rule, _of_the_run(checkpoints))), None)


def require_best(
    rule: Best | None, checkpoints: list[CheckpointInfo], where: str
) -> CheckpointInfo:
    if (best := find_best(rule, checkpoints)) is not None:
        return best
    rule = rule or recorded_rule(checkpoints)
    known = some(sorted({metric for info in checkpoints for metric in info.metrics})) or "none"
    if not checkpoints:
        why = "it has no checkpoints"
    elif rule is None:
        why = (
            f"nothing says which metric to go by (its checkpoints have: {known}). Name one with "
            "Checkpointer(root, keep=Keep(best=..., mode=...))"
        )
    else:
        why = (
            f"none has a finite value of {printable(rule.metric)} (they have: {known}). Give it to "
            "save(step, state, metrics=...)"
        )
    raise CheckpointError(f"{printable(where)} has no best checkpoint: {why}")
