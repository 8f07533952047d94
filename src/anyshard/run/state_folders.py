"""The folders of Accelerate's `save_state`, which hold our checkpoint or the stock files.

They may also hold anything else of the user's, so a save replaces files and never the folder.
"""

import os
import re
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, TypeVar

from anyshard.engine.commit import folder as folders
from anyshard.engine.commit.catalog import Catalog, FolderInfo
from anyshard.errors import log, printable
from anyshard.format.foreign import ADAPTER_FILE, DESCRIPTIONS, MODEL_FILE, MODEL_INDEX
from anyshard.format.manifest import MANIFEST
from anyshard.format.names import top
from anyshard.ranks.team import Team
from anyshard.run.loading import LoadOptions, State, load_newest
from anyshard.run.sources import resolve
from anyshard.run.teams import form_team, operation
from anyshard.run.tiers import FastTier, serves
from anyshard.run.trainer_files import small_file
from anyshard.storage import open_store

T = TypeVar("T")
Kind = Literal["none", "unfinished", "shrunk", "stock", "anyshard"]

# Where disks differ, the later one counts.
_PRECEDENCE: tuple[Kind, ...] = ("none", "unfinished", "shrunk", "stock", "anyshard")
_NUMBERED = re.compile(r"checkpoint_(0|[1-9][0-9]{0,17})")
_GENERATORS = re.compile(r"random_states_\d+\.pkl")  # written after the models and optimizers
_MODEL_FILES = {MODEL_FILE, MODEL_INDEX, ADAPTER_FILE, *DESCRIPTIONS}


class SavedKeys(NamedTuple):
    """The top-level keys of a checkpoint's state."""

    saved: list[str]
    of_other_ranks: list[str]  # those that differed between ranks, if their number has changed


class StateFolders:
    """What the ranks see between them. Each method is collective, unless they act `alone`."""

    def __init__(self, timeout: float, *, looks: bool, alone: bool = False) -> None:
        """`looks` is true on one rank of each host."""
        self._timeout, self._looks, self.alone = timeout, looks or alone, alone

    def _team(self) -> Team:
        if self.alone:
            return Team(None, self._timeout, one_call=True)
        return form_team(None, self._timeout)

    def _gather(self, look: Callable[[], list[T]], kind: type[T]) -> list[T]:
        """What each host finds, in the order of the ranks."""
        team = self._team()
        with operation(team, "looking for checkpoints"):
            mine = team.call(look, "listing") if self._looks else []
            answers = list[kind]  # type: ignore[valid-type]
            return team.all_reduce(mine, answers, _distinct, answers)

    def of_first_rank(self, text: str) -> str:
        return self._gather(lambda: [text], str)[0]

    def any(self, flag: object) -> bool:
        team = self._team()
        with operation(team, "saving"):
            return team.any(bool(flag))

    def kind(self, path: str) -> Kind:
        found = self._gather(lambda: [self._kind(path)], str)
        return max(kind for kind in enumerate(_PRECEDENCE) if kind[1] in found)[1]

    def numbered(self, root: str) -> dict[int, Kind]:
        """The folders that `automatic_checkpoint_naming` has made, by rising number."""

        def look() -> list[tuple[int, int]]:
            names = map(_NUMBERED.fullmatch, open_store(root, self._timeout).list(brief=True))
            numbers = (int(name[1]) for name in names if name)
            return [(n, _PRECEDENCE.index(self._kind(numbered_path(root, n)))) for n in numbers]

        return {n: _PRECEDENCE[kind] for n, kind in sorted(self._gather(look, tuple[int, int]))}

    def has_model_files(self, path: str) -> bool:
        """Whether files of the user's have the names that our model files need."""

        def look() -> list[str]:
            info = self._look(path)
            ours = () if info.summary is None else info.summary.fixed_names
            names = open_store(path, self._timeout).list(brief=True)
            return [name for name in names if name in _MODEL_FILES and name not in ours]

        return bool(self._gather(look, str))

    def our_descriptions(self, path: str) -> dict[str, bytes]:
        """The files such as `config.json` that a save which replaces ours would delete."""

        def look() -> list[str]:
            summary = self._look(path).summary
            return [name for name in DESCRIPTIONS if summary and name in summary.fixed_names]

        found = {name: small_file(path, name) for name in self._gather(look, str)}
        return {name: content for name, content in found.items() if content is not None}

    def has_tier(self, root: str, fast: FastTier) -> bool:
        """Whether a job has saved to this root through that tier."""
        stores = open_store(fast.root, self._timeout), open_store(root, self._timeout)
        return True in self._gather(lambda: [serves(*stores)], bool)

    def keys(self, path: str) -> SavedKeys:
        team = self._team()
        with operation(team, "load"):
            source = resolve(team, path)[0].open()
        entries = {} if source.world_size == team.size else source.entries
        differing = {top(name) for name, entry in entries.items() if entry.ranks is not None}
        return SavedKeys(sorted(set(map(top, source.entries))), sorted(differing))

    def load(self, path: str, state: State, *, strict: bool = True) -> None:
        """As `load_state_dict` does, it casts to the live dtypes."""
        team, options = self._team(), LoadOptions(strict, True, None, None, None, None)
        with operation(team, "load"):
            load_newest(team, resolve(team, path, state), state, options)

    def remove_ours(self, path: str) -> None:
        """Not collective: delete our checkpoint, and leave the folder's other files."""
        if (summary := self._look(path).summary) is not None:
            folders.remove(open_store(path), summary)

    def _look(self, path: str) -> FolderInfo:
        return Catalog(open_store(path, self._timeout), [""], brief=True).look("")

    def _kind(self, path: str) -> Kind:
        store = open_store(path, self._timeout)
        names = store.list(brief=True)
        stock = list(filter(_GENERATORS.fullmatch, names)) if os.path.isdir(path) else []
        if stock and MANIFEST in names:  # one was saved over the other
            written = partial(_written, store.location)
            newer: Kind = "stock" if max(map(written, stock)) > written(MANIFEST) else "anyshard"
            text = "%s has both a stock checkpoint and anyshard's; the %s one has the later time"
            log.warning(text, printable(path), newer)
            return newer
        if stock:
            return "stock"
        if MANIFEST in names:
            summary = self._look(path).summary
            return "shrunk" if summary is not None and summary.weights_only else "anyshard"
        if folders.has_marker(names):
            return "unfinished"
        return "anyshard" if self._look(path).status in ("damaged", "denied") else "none"


def numbered_path(root: str, number: int) -> str:
    return os.path.join(root, f"checkpoint_{number}")


def _written(folder: str, name: str) -> int:
    return os.stat(os.path.join(folder, name)).st_mtime_ns


def _distinct(lists: list[list[T]]) -> list[T]:
    return list(dict.fromkeys(item for items in lists for item in items))
