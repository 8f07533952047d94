"""Loads checkpoints from before a wrapper was looked through, which have its attribute in names."""

import re
from collections.abc import Collection

from anyshard.ranks.team import Team
from anyshard.state.restore.renaming import Rename
from anyshard.state.tree import StateTree

# ColossalAI's wrappers, which may be nested, and Fabric's.
_WRAPPERS = re.compile(r"(?:module\.)+|_forward_module\.")
_SECOND = "_original_module."  # Fabric's has each tensor under this name too
_AFTER_KEY = re.compile(f"/(?:{_WRAPPERS.pattern})")


def choose_rename(
    team: Team, tree: StateTree, saved: Collection[str], given: Rename, any_given: bool
) -> Rename:
    """Collective: the user's `rename`, or else `former_names`. It is None on all ranks or on none.

    `any_given` says whether the user gave one on any rank.
    """
    rename = former_names(tree, saved) if given is None else given
    # All ranks see the same saved names, so they all ask or none does.
    if any_given or (any(map(_AFTER_KEY.search, saved)) and team.any(rename is not None)):
        return {} if rename is None else rename
    return None


def former_names(tree: StateTree, saved: Collection[str]) -> Rename:
    """The `rename` for modules whose saved names all begin with a wrapper, and live ones do not."""
    rules: dict[str, str | None] = {}
    for key in tree.modules:
        prefix = f"{key}/"
        first = next((name for name in tree.members if name.startswith(prefix)), None)
        if first is not None and first in saved:  # the usual case, which must be quick
            continue
        if any(_WRAPPERS.match(path) for path in _paths(tree.members, prefix)):
            continue
        paths = _paths(saved, prefix)
        own = [path for path in paths if not path.startswith(_SECOND)]
        if own and all(map(_WRAPPERS.match, own)):
            if len(own) < len(paths):
                rules[f"^{re.escape(prefix + _SECOND)}"] = None
            rules[f"^({re.escape(prefix)})(?:{_WRAPPERS.pattern})"] = r"\1"
    return rules or None


def _paths(names: Collection[str], prefix: str) -> list[str]:
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
