"""Names of what a checkpoint holds: keys joined with `/`.

`%`, `/` and `@` are escaped inside keys, which leaves segments that start with `@` for our own use.
"""

import re
from collections.abc import Iterator

MASTER = "master"  # the top-level key of the master weights
GROUP = "@group"  # holds an optimizer's group records
SCHEDULE = "@schedule"  # holds a scheduler's records
EXTRA = "@extra"  # an optimizer's state of no parameter, or the tensors in a packed value
ENGINE = "@engine"  # a training engine's counters, such as a loss scale
SHARD = "@shard"  # which shard of a parameter a rank's own optimizer state belongs to
# The first release stored a module's members as they were, and under this key a dict of whatever
# else its `state_dict` had.
CUSTOM_STATE = "_custom_state"


def escape(key: object) -> str:
    if type(key) is not str:  # a subclass of `str` may print as other text than it is
        return escape(str.__str__(key)) if isinstance(key, str) else "@" + escape(repr(key))
    if "%" not in key and "/" not in key and "@" not in key:
        return key
    return key.replace("%", "%25").replace("/", "%2F").replace("@", "%40")


def unescape(segment: str) -> str:
    return segment.replace("%40", "@").replace("%2F", "/").replace("%25", "%")


def join(prefix: str, key: object) -> str:
    return f"{prefix}/{escape(key)}"


def top(name: str) -> str:
    """The top-level state key that a name belongs to, still escaped."""
    return name.partition("/")[0]


def is_under(name: str, prefix: str) -> bool:
    return name == prefix or name.startswith(prefix + "/")


def lineage(name: str) -> Iterator[str]:
    """A name, its parent, and so on up to its top-level key."""
    yield name
    while "/" in name:
        name = name.rpartition("/")[0]
        yield name


def master_name(weight: str) -> str:
    return f"{MASTER}/{weight}"


def without_custom_state(name: str) -> str:
    """A name under a `CUSTOM_STATE`, as its module's `state_dict` would give it."""
    return name.replace(f"{CUSTOM_STATE}/", "")


def natural(name: str) -> list[tuple[int, str]]:
    """A sort key that puts layer 2 before layer 10."""
    return [(len(part) if part.isdecimal() else 0, part) for part in re.split(r"(\d+)", name)]


def shard_key(name: str, offset: tuple[int, ...]) -> str:
    """The key, within a state file, of the shard of a tensor that starts at `offset`."""
    return f"{name}@{','.join(map(str, offset))}"
