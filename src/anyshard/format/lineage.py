"""What a checkpoint records of the saves that came before it."""

from typing import Annotated

import msgspec

from anyshard.format.schema import Count

Job = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{12}\Z")]
Clock = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]

# For each job, a clock. They stand for all of that job's saves up to that clock.
Saves = dict[Job, Count]


class Lineage(msgspec.Struct, frozen=True, omit_defaults=True):
    """A save's place among others. It supersedes its job's earlier saves, and those listed here.

    Attributes:
        job: A random name, shared by the saves that one job makes until its next restore.
        clock: Microseconds since 1970, raised if need be above every clock that the job has seen.
        ancestors: The checkpoint that the job continued from, and that checkpoint's ancestors.
        rolled_back: The later saves that this job, or an ancestor's, went back over.
        beside: The jobs of the other lineages that this job or an ancestor's has seen.
        noted: Whether the job has left a `TierNote` in its durable root.
    """

    job: Job
    clock: Clock
    ancestors: Saves = {}
    rolled_back: Saves = {}
    beside: list[Job] = []
    noted: bool = False


class TierNote(msgspec.Struct, frozen=True):
    """Tells a durable root of a job whose saves are, so far, only in a fast tier."""

    lineage: Lineage  # as of just before the job's first save
    root_was_empty: bool
