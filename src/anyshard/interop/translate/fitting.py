"""Decides what each part of a foreign checkpoint is, and under which key it appears."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from anyshard.engine.read.source import StateOutline
from anyshard.format.names import escape, join
from anyshard.interop.contents import ForeignState, PerRank, is_flat, is_member, is_optimizer
from anyshard.interop.pickles.refused import Refused
from anyshard.interop.translate import numbered

# A branch is a dict that leads to a live module or the like.
PartKind = Literal["module", "optimizer", "scheduler", "rng", "branch", "data"]


def _spellings(*stems: str) -> list[str]:
    return [stem + end for stem in stems for end in ("", "_state_dict", "_state", "_states", "s")]


# Keys that mean the same to everyone, so that one may stand in for another.
_USUAL = {
    "module": [*_spellings("model"), "state_dict", "module", "net", "weights"],
    "optimizer": _spellings("optimizer", "optim", "opt"),
    "scheduler": _spellings("scheduler", "lr_scheduler"),
}


def _may_be_state(value: object) -> bool:
    return not isinstance(value, str | Refused | None)


def merged(live: Sequence[StateOutline]) -> StateOutline:
    """Everything that any rank has. An optimizer's groups are those of all its stages."""
    optimizers = {name: None for one in live for name in one.groups}
    return live[0]._replace(
        keys=list({key: None for one in live for key in one.keys}),
        modules=list({name: None for one in live for name in one.modules}),
        shapes={name: shape for one in live for name, shape in one.shapes.items()},
        groups={name: [g for one in live for g in one.groups.get(name, ())] for name in optimizers},
        schedulers=list({name: None for one in live for name in one.schedulers}),
        has_code=any(one.has_code for one in live),
    )


class Fit:
    """A foreign state's top-level parts, matched to a live state if there is one.

    Attributes:
        stages: The ranks' distinct outlines. There are none if the checkpoint is only opened.
        where: The checkpoint's location, for messages.
        live: All outlines merged.
        guide: The same, if it is to decide the keys. With `rename` they stay as `open` shows them,
            since that is what its patterns expect.
        main: The key of the model's weights, or empty.
    """

    def __init__(self, contents: ForeignState, stages: Sequence[StateOutline], where: str) -> None:
        self.contents, self.stages, self.where = contents, stages, where
        self.live = merged(stages) if stages else None
        self.rename = self.live.rename if self.live else None
        self.guide = self.live if self.rename is None else None
        self._keyed = contents.keyed
        self._tree = self._top_level(contents.tree)
        self.main = next((key for key in _USUAL["module"] if is_flat(self._tree.get(key))), "")
        if not self._keyed and "model" in self._tree:
            self.main = "model"
        if (guide := self.guide) is not None:
            self.main = self._move("module", guide.modules) or self.main
            self._move("optimizer", list(guide.groups))
            self._move("scheduler", guide.schedulers)

    def _top_level(self, tree: Any) -> dict[str, Any]:
        """The parts by escaped key. A bare state dict or optimizer is given its usual key."""
        wanted = self.guide.keys if self.guide else ()
        if (is_optimizer(tree) and "param_groups" not in wanted) or not isinstance(tree, dict):
            self._keyed = False
            return {"optimizer" if is_optimizer(tree) else "value": tree}
        if len(tree) == 1:  # DCP's tutorials put everything in one object
            ((key, inner),) = tree.items()
            if escape(key) not in wanted and isinstance(inner, dict):
                if any(is_flat(inner.get(usual)) for usual in _USUAL["module"]):
                    tree = inner
        # Saving code may put any value in a state dict, which `_metadata` shows this to be.
        is_state_dict = bool(self.live and self.live.has_code) and hasattr(tree, "_metadata")
        loose = OrderedDict(
            (key, value)
            for key, value in tree.items()
            if is_state_dict or is_member(key, value)
            if escape(key) not in wanted or self._is_member(key)
        )
        vars(loose).update(getattr(tree, "__dict__", {}))  # a state dict's `_metadata`
        dotted = any("." in str(key) and not isinstance(loose[key], Refused) for key in loose)
        is_bare = is_state_dict or is_flat(tree)
        if (
            loose
            and "model" not in tree
            and (is_bare or dotted or any(map(self._is_member, loose)))
        ):
            self._keyed = self._keyed and not is_bare
            tree = {"model": loose} | {k: v for k, v in tree.items() if k not in loose}
        return {escape(key): value for key, value in tree.items()}

    def _is_member(self, key: Any) -> bool:
        guide = self.guide
        return guide is not None and any(join(name, key) in guide.shapes for name in guide.modules)

    def _move(self, kind: str, names: Sequence[str]) -> str | None:
        """If the live state has one part of a kind, give the saved one its key. Returns that."""
        usual, taken = _USUAL[kind], self.guide.keys if self.guide else ()
        if self.contents.numbered and len(numbered.numbered_keys(self._tree, usual[0])) > 1:
            return self._move_numbered(usual[0], names)
        if len(names) != 1 or "/" in (name := names[0]):
            return None
        found = [key for key in usual if key in self._tree and key not in taken]
        found = [key for key in found if _may_be_state(self._tree[key])] or found
        # Some files have a name or the pickled object under "model", and its state beside that.
        is_free = not _may_be_state(self._tree.get(name))
        moves = is_free and bool(found) and (name in usual or not self._keyed)
        if moves:
            self._tree[name] = self._tree.pop(found[0])
        value = self._tree.get(name)
        if isinstance(value, list) and len(value) == 1:  # Lightning keeps lists of them
            self._tree[name] = value[0]
        return name if moves else None

    def _move_numbered(self, stem: str, names: Sequence[str]) -> str | None:
        """Give each of several saved parts of a kind its live key. Returns that of the first."""
        assert self.guide is not None
        matched = numbered.match(self._tree, stem, names, self.guide, self.where)
        for name, key in matched.items():
            self._tree[name] = self._tree.pop(key)
        return next((name for name, key in matched.items() if key == stem), None)

    def parts(self) -> Iterator[tuple[str, PartKind, Any]]:
        """Each name, with its kind and its value."""
        pending = list(self._tree.items())
        for name, value in pending:
            kind = self._kind(name, value)
            if kind == "branch":
                pending += [(join(name, key), child) for key, child in value.items()]
            yield name, kind, value

    def _kind(self, name: str, value: object) -> PartKind:
        if not isinstance(value, dict):
            return "data"
        if name == "rng" and value and all(isinstance(v, PerRank) for v in value.values()):
            return "rng"
        guide = self.guide
        if guide is None:
            dotted = is_flat(value) and any("." in str(key) for key in value)
            if name == self.main or dotted or (is_flat(value) and "weight" in value):
                return "module"
            if is_optimizer(value):
                return "optimizer"
            return "scheduler" if "last_epoch" in value and self._may_schedule(name) else "data"
        if name in guide.modules or (name == self.main and name not in guide.keys):
            return "module"
        if name in guide.groups and is_optimizer(value):
            return "optimizer"
        if name in guide.schedulers:
            return "scheduler"
        inner = (*guide.modules, *guide.groups, *guide.schedulers)
        return "branch" if any(n.startswith(f"{name}/") for n in inner) else "data"

    def _may_schedule(self, name: str) -> bool:
        return self.live is None or self.live_name(name) in self.live.schedulers

    def live_name(self, prefix: str) -> str | None:
        """What `rename` makes of the key of a module, an optimizer or a scheduler."""
        renamed = f"{prefix}/@" if self.rename is None else self.rename(f"{prefix}/@")
        return renamed and renamed.removesuffix("/@")
