"""The names that a checkpoint's entries have after `rename`."""

import re
from collections.abc import Callable, Iterable, Mapping

from anyshard.errors import StateMismatchError, printable, some
from anyshard.format.names import lineage, master_name

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None


class Renamer:
    """The user's `rename`, checked, as a function from a name to its new name or None."""

    def __init__(self, rename: Rename) -> None:
        self._function = rename if callable(rename) else None
        rules = {} if rename is None or callable(rename) else rename
        if not isinstance(rules, Mapping) or not all(
            isinstance(pattern, str | re.Pattern) and isinstance(new, str | None)
            for pattern, new in rules.items()
        ):
            raise TypeError("`rename` is a function, or a dict from patterns to new text or None")
        try:
            self._rules = [(re.compile(pattern), new) for pattern, new in rules.items()]
            for pattern, new in self._rules:
                pattern.sub(new or "", "")  # checks the references to groups
        except (re.error, IndexError) as error:
            raise ValueError(f"`rename` has a bad regular expression: {error}") from None
        self._unused = {pattern.pattern for pattern, _ in self._rules}

    def __call__(self, name: str) -> str | None:
        if self._function is not None:
            new = self._function(name)
            if not isinstance(new, str | None):
                raise StateMismatchError(
                    f"`rename` must return a name or None, not {printable(repr(new))}"
                )
            return new
        for pattern, replacement in self._rules:
            if pattern.search(name):
                self._unused.discard(pattern.pattern)
                if replacement is None:
                    return None
                name = pattern.sub(replacement, name)
        return name

    def apply(self, names: Iterable[str], records: Mapping[str, list[str]]) -> dict[str, str]:
        """The old name of each new one. `records` has the parameters of each group record.

        Optimizer state and master weights follow their parameter, and are dropped with it.
        """
        owners: dict[str, str | None] = {}
        for record, parameters in records.items():
            old, new = (name and name.rsplit("/", 2)[0] for name in (record, self(record)))
            for parameter in parameters:
                renamed = self(parameter)
                owners[f"{old}/{parameter}"] = new and renamed and f"{new}/{renamed}"
                owners[master_name(parameter)] = renamed and master_name(renamed)
        result: dict[str, str] = {}
        for name in names:
            owner = next((above for above in lineage(name) if above in owners), None)
            if owner is None:
                new = self(name)
            else:
                new = (moved := owners[owner]) and moved + name.removeprefix(owner)
            if new and result.setdefault(new, name) != name:
                raise StateMismatchError(
                    f"`rename` turns both {some([result[new], name])} into {printable(new)}"
                )
        if self._unused:
            raise StateMismatchError(
                f"`rename` has patterns that match nothing: {some(sorted(self._unused))}. "
                f"They are searched for in names such as {some(result, 3)}"
            )
        return result
