"""Makes the state dict that a torch optimizer would have given, from its entries."""

from collections.abc import Hashable
from typing import Any

from anyshard.errors import CheckpointError, printable
from anyshard.format.records import METADATA
from anyshard.interop.writing.job import Job
from anyshard.interop.writing.unread import restore_placement
from anyshard.state.optimizer_dicts import COLLECTIONS, LEFT_OUT, SplitDict, pop_left_out
from anyshard.state.optimizer_dicts.joining import join
from anyshard.state.optimizer_dicts.metadata import LABELS


def optimizer_state_dict(
    job: Job,
    name: str,
    state: dict[Any, Any],
    groups: list[dict[str, Any]],
    rests: list[dict[str, Any]],
) -> Any:
    """`state` and `groups` are as in a usual state dict, and `rests` has one for each stage.

    Each parameter's state and each rest may have its metadata under the key `METADATA`.
    """
    metadata: dict[Hashable, Any] = {key: fields.pop(METADATA, {}) for key, fields in state.items()}
    for fields in state.values():
        pop_left_out(fields)
    rest: dict[str, Any] = {}
    for one in rests:
        metadata[None] = one.pop(METADATA, {})
        shared = rest.get("state", {}) | one.get("state", {}) | one.pop(LEFT_OUT, {})
        rest |= one | {"state": shared}
    if collections := rest.get(COLLECTIONS):
        if len(rests) > 1 or any(
            collection["keys"] in ("parameter", "id") for collection in collections
        ):
            raise CheckpointError(
                f"{printable(name)} has a state dict that only its live optimizer can make. Take "
                "the weights alone with --to hf, or keep everything with --to anyshard"
            )
    parts = SplitDict(state, list(groups), rest)
    restore_placement(job, parts, metadata)
    for key in (key for group in groups for key in group["params"]):
        parts.labels[key] = ({} if collections else {"": key}) | metadata.get(key, {}).get(
            LABELS, {}
        )
    return join(parts, groups, lambda key: key)
