"""Plans a load by DCP's rules: each live leaf gets the saved one of its FQN, however it was nested.

Whatever else the checkpoint has is left alone.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from anyshard.engine.read.source import Expect, Source
from anyshard.errors import printable, some
from anyshard.format.dtypes import VALUE, convertible, widens
from anyshard.format.values import Ref
from anyshard.ranks.team import Team
from anyshard.state.categories import front_end_of
from anyshard.state.fqns import BY_RANK, OwnEntry, fqn_of, names_by_fqn
from anyshard.state.restore.classes import LiveClasses
from anyshard.state.restore.decoding import parse
from anyshard.state.restore.plan import RestorePlan
from anyshard.state.restore.view import CheckpointView, view_entries


@dataclass(frozen=True, kw_only=True)
class ByFqn:
    """Says that a load's state is flat: by FQN, a dense tensor or else an `OwnEntry`.

    Where a leaf is not filled in place, the load replaces it with the saved value.

    Attributes:
        allow_partial: Leave a leaf that the checkpoint lacks as it is.
        empty: The FQNs of the state's empty dicts.
        lengths: The length of each list whose items are leaves or have some, by its FQN.
        whole: The FQNs of leaves that take a whole saved dict too.
        nested: The state that was flattened. It shows the classes of saved instances.
    """

    allow_partial: bool
    empty: Sequence[str]
    lengths: Mapping[str, int]
    whole: frozenset[str]
    nested: Mapping[Any, Any]


class Derived(NamedTuple):
    """A leaf of the state dict of an optimizer or a scheduler that was saved as a live object.

    Attributes:
        name: The entry that it is, or that it comes from.
        value: Unless it is a tensor.
        is_stored: False for a setting that a checkpoint leaves out, so that the live one stays.
    """

    name: str
    is_tensor: bool
    value: object = None
    is_stored: bool = True


def plan_by_fqn(
    team: Team,
    source: Source,
    leaves: Mapping[str, Any],
    rules: ByFqn,
    expect: Expect,
    derive: Callable[[Source], Mapping[str, Derived]],
) -> RestorePlan:
    """Collective: read the wanted plain values, and match the leaves. No live value changes.

    `derive` is asked only if some leaf has no entry.
    """
    names = names_by_fqn(source.entries)
    holders = {fqn: _holder(fqn, names, source) for fqn in leaves if fqn not in names}
    values = [names[fqn] for fqn, leaf in leaves.items() if type(leaf) is OwnEntry and fqn in names]
    tensors = [
        names[fqn] for fqn, leaf in leaves.items() if type(leaf) is not OwnEntry and fqn in names
    ]
    saved = view_entries(
        team,
        source,
        at=[*tensors, *filter(None, holders.values())],
        under=values,
        by_rank=BY_RANK in source.entries or source.manifest is None,  # as DCP keeps no others
    )
    classes = LiveClasses({"nested": rules.nested, "leaves": list(map(_value, leaves.values()))})
    plan = RestorePlan(saved, cast=True, classes=classes, expect=expect)
    planner = _FqnPlanner(plan, rules)
    derived = derive(source) if holders else {}
    for fqn, leaf in leaves.items():
        if fqn in names:
            planner.add_entry(fqn, leaf, names[fqn])
        elif fqn in derived:
            planner.add_derived(fqn, leaf, derived[fqn])
        else:
            planner.add_inner(fqn, leaf, holders[fqn])
    planner.finish()
    if team.rank == 0:  # others have empty dicts on purpose, where rank 0 has the full state
        _warn_of_leftovers(plan, rules, {*names, *derived})
    return plan


def _warn_of_leftovers(plan: RestorePlan, rules: ByFqn, names: Collection[str]) -> None:
    """Leaving keys out is usual, but an empty dict or a short list is seldom meant that way."""
    saved = sorted(names)

    def has_below(fqn: str) -> bool:
        at = bisect_left(saved, f"{fqn}.")
        return at < len(saved) and saved[at].startswith(f"{fqn}.")

    for fqn in filter(has_below, rules.empty):
        plan.warn(
            "as in DCP, only keys that the state already has are loaded (an optimizer has its "
            "keys after a step, or from get_state_dict), so nothing is loaded into",
            fqn,
        )
    for fqn, length in rules.lengths.items():
        further = f"{fqn}.{length}"
        if further in names or has_below(further):
            plan.warn("as in DCP, the saved list's further items are not loaded into", fqn)


class _FqnPlanner:
    """Adds one leaf after another to a plan."""

    def __init__(self, plan: RestorePlan, rules: ByFqn) -> None:
        self._plan, self._saved, self._rules = plan, plan.saved, rules
        self._missing: list[str] = []
        self._inner: dict[str, dict[str, Any]] = {}  # by entry: the values in it, by FQN

    def add_entry(self, fqn: str, leaf: Any, name: str) -> None:
        """A leaf that has an entry of its own."""
        plan, saved = self._plan, self._saved
        rank = saved.whose_copy(name)
        dtype, shape = saved.form(name, rank)
        if dtype == VALUE:
            parsed = parse(saved.encoded(name, rank), name)
            if _is_flattened(parsed) and fqn not in self._rules.whole:
                self._missing.append(fqn)
                return
            plan.new_values[fqn] = plan.rebuild_parsed(parsed, name, _value(leaf))
        elif type(leaf) is OwnEntry:
            plan.new_values[fqn] = plan.rebuild(name, leaf.value)
        else:
            front_end = front_end_of(leaf)
            local = front_end.local(leaf, fqn)
            if shape != local.layout.shape:
                plan.problems.append(
                    f"Size mismatch between saved {shape} and current: {local.layout.shape} for "
                    f"{printable(fqn)} (build it as the saved one was, or leave it out)"
                )
                return
            if not widens(dtype, local.dtype):
                plan.warn(f"as in DCP, precision is lost from {dtype} to {local.dtype} in", fqn)
            if dtype == local.dtype or convertible(dtype, local.dtype):
                plan.fill(name, local, rank)
                plan.after_read.append(partial(front_end.written, leaf))
            else:
                plan.new_values[fqn] = plan.rebuild(name, leaf)
        plan.touched.add(name)
        if rank is not None and not saved.same_world:
            plan.warn(
                "as in DCP, every rank gets one rank's value of what differed between the ranks "
                "that saved",
                fqn,
            )

    def add_derived(self, fqn: str, leaf: Any, derived: Derived) -> None:
        if derived.is_tensor:
            self.add_entry(fqn, leaf, derived.name)
        elif derived.is_stored:
            build = self._plan.rebuild_parsed(derived.value, derived.name, _value(leaf))
            self._plan.new_values[fqn] = build

    def add_inner(self, fqn: str, leaf: Any, holder: str | None) -> None:
        """A leaf that may be within the plain value `holder`, as in `Checkpointer`'s folders."""
        if holder is not None and holder not in self._inner:
            self._inner[holder] = dict(_within(self._saved, holder))
        if holder is None or fqn not in self._inner[holder]:
            self._missing.append(fqn)
            return
        parsed = self._inner[holder][fqn]
        self._plan.new_values[fqn] = self._plan.rebuild_parsed(parsed, holder, _value(leaf))

    def finish(self) -> None:
        plan = self._plan
        if self._rules.allow_partial:
            for fqn in self._missing:
                plan.warn("the checkpoint lacks these keys, which keep their values", fqn)
        elif self._missing:
            plan.problems.append(
                f"Missing key in checkpoint state_dict: {some(self._missing)}. (Leave it out, or "
                "pass planner=DefaultLoadPlanner(allow_partial_load=True))"
            )
        plan.let_last_tie_win()


def _value(leaf: Any) -> Any:
    return leaf.value if type(leaf) is OwnEntry else leaf


def _holder(fqn: str, names: Mapping[str, str], source: Source) -> str | None:
    """The nearest plain value above an FQN."""
    while fqn := fqn.rpartition(".")[0]:
        if fqn in names and source.entries[names[fqn]].dtype == VALUE:
            return names[fqn]
    return None


def _children(parsed: object) -> Iterator[tuple[object, Any]]:
    if isinstance(parsed, dict):
        yield from parsed.items()
    elif isinstance(parsed, list):
        yield from enumerate(parsed)


def _is_flattened(parsed: object) -> bool:
    """Whether it is a dict whose children have entries, so that DCP has no key for it."""
    return isinstance(parsed, dict) and any(type(child) is Ref for child in parsed.values())


def _within(saved: CheckpointView, name: str) -> Iterator[tuple[str, Any]]:
    """The FQN and the parsed value of all that is nested in a plain value."""
    pending = [(fqn_of(name), parse(saved.encoded(name, saved.whose_copy(name)), name))]
    while pending:
        fqn, parsed = pending.pop()
        found = [(f"{fqn}.{key}", v) for key, v in _children(parsed) if type(v) is not Ref]
        yield from found
        pending += [item for item in found if isinstance(item[1], dict | list)]
