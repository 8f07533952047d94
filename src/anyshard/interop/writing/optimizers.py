"""Makes the state dict that a torch optimizer would have given, from its entries."""

from collections.abc import Hashable
from typing import Any

from anyshard.errors import CheckpointError, printable
from anyshard.format.records import NOTES
from anyshard.frameworks.torch import optimizer_memory
from anyshard.state.optimizer_dicts import LEFT_OUT, TABLES, Split
from anyshard.state.optimizer_joining import join
from anyshard.state.optimizer_notes import LABELS


def optimizer_state_dict(
    name: str, state: dict[Any, Any], groups: list[dict[str, Any]], rests: list[dict[str, Any]]
) -> Any:
    """`state` and `groups` are as in a usual state dict, and `rests` has one for each stage.

    Each parameter's state and each rest may have its notes under the key `NOTES`.
    """
    notes: dict[Hashable, Any] = {key: fields.pop(NOTES, {}) for key, fields in state.items()}
    rest: dict[str, Any] = {}
    for one in rests:
        notes[None] = one.pop(NOTES, {})
        shared = rest.get("state", {}) | one.get("state", {}) | one.pop(LEFT_OUT, {})
        rest |= one | {"state": shared}
    if tables := rest.get(TABLES):
        if len(rests) > 1 or any(table["keys"] in ("parameter", "id") for table in tables):
            raise CheckpointError(
                f"{printable(name)} has a state dict that only its live optimizer can make. Take "
                "the weights alone with --to hf, or keep everything with --to anyshard"
            )
    parts = Split(state, list(groups), rest)
    optimizer_memory.restore(parts, notes)
    for key in (key for group in groups for key in group["params"]):
        parts.labels[key] = ({} if tables else {"": key}) | notes.get(key, {}).get(LABELS, {})
    return join(parts, groups, lambda key: key)
