"""Runs whose trainer names the folders, as Lightning's ModelCheckpoint does.

Each such folder is committed on its own, under its own lock, and its manifest knows nothing of the
others. So they are put in order by when they were saved.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from anyshard.engine.commit import folder as folders
from anyshard.engine.commit.catalog import Catalog, CheckpointInfo, FolderInfo, step_of
from anyshard.format.lineage import Lineage
from anyshard.storage import locate, open_store

# Lightning's, one of those after `set_aside`, and Accelerate's automatic ones.
_NAME = re.compile(r"[^.].*\.ckpt|replaced-.*\.ckpt\.\d+|checkpoint_\d{1,18}")
_LAST = re.compile(r"last(-v\d+)?\.ckpt")
_STEP = re.compile(r"(?:(?<![a-z_])step=|^checkpoint_(?=\d+$))(\d{1,18})")
# A metric such as "val/loss" puts a slash in the name, as in `epoch=3-val/loss=0.1.ckpt`.
_FIRST_PART = re.compile(r"(.*-)?(epoch|step)=\d+-.*")
# What follows such a slash. A folder with other names in it, such as `last.ckpt`, is another run.
_LATER_PART = re.compile(r"(?!epoch=|step=)[^=]+=.*")


def is_named(name: str) -> bool:
    """Whether a file or a folder has a name that Lightning gives its checkpoints."""
    return bool(_NAME.fullmatch(name))


def is_last(name: str) -> bool:
    """Whether it is the name under which ModelCheckpoint saves its newest state once more."""
    return bool(_LAST.fullmatch(name))


def step_in(name: str) -> int | None:
    """The step that a folder's name gives, whoever chose the name."""
    found = _STEP.search(name) if is_named(name) else None
    return int(found[1]) if found else step_of(name)


def step_at_most(name: str) -> int:
    """For a folder that cannot be read. One such as `last.ckpt` may be the newest."""
    step = step_in(name)
    return sys.maxsize if step is None and is_named(name) else step or 0


def without_repeats(checkpoints: Iterable[CheckpointInfo]) -> list[CheckpointInfo]:
    """Leave out a `last.ckpt` whose step is also there under another name, so it counts once."""
    found = list(checkpoints)
    steps = {info.step for info in found if not is_last(info.name)}
    return [info for info in found if not (is_last(info.name) and info.step in steps)]


class RunCatalog(Catalog):
    """The checkpoints of any run: its `checkpoint-<step>` folders, or else a trainer's own names.

    Whatever takes a run from the user finds its checkpoints with this. A save and a `Checkpointer`
    use a plain `Catalog`, so they never restore or prune a folder that a trainer has named.

    Attributes:
        is_named: Whether the root, as last listed, has no `checkpoint-<step>` folder.
        aliases: The links to another of the root's checkpoints, each with that one's name. They
            are not listed as checkpoints themselves.
    """

    is_named = False
    _is_own = False
    aliases: dict[str, str] = {}  # noqa: RUF012

    def names(self) -> list[str]:
        names = super().names()
        self.is_named, self.aliases = self._is_own or not names, {}
        if not self.is_named:
            return names
        for name in list(filter(_FIRST_PART.fullmatch, self.listing)):
            self._list_below(name)
        names = sorted(filter(is_named, self.listing))
        self.aliases = self._find_aliases(names)
        return [name for name in names if name not in self.aliases]

    def _list_below(self, name: str) -> None:
        """Add to the listing the rest of the names that begin with this folder."""
        if is_named(name) or not self.listing[name].is_folder or self.listing[name].is_link:
            return
        with suppress(PermissionError):
            for inner, item in self.root.list(name, brief=True).items():
                if _LATER_PART.fullmatch(inner):
                    self.listing |= {f"{name}/{inner}": item}
                    self._list_below(f"{name}/{inner}")

    def _find_aliases(self, names: list[str]) -> dict[str, str]:
        links = [name for name in names if self.listing[name].is_link]
        if not links:
            return {}
        places = {name: os.path.realpath(locate(self.root, name)) for name in names}
        own = {place: name for name, place in places.items() if name not in links}
        return {link: own[places[link]] for link in links if places[link] in own}

    def _look(self, name: str) -> FolderInfo:
        if not self.is_named:
            return super()._look(name)
        if name in self.listing and not self.listing[name].is_folder:
            return FolderInfo(name, "foreign")
        info = super()._look(name)
        may_be_running = info.is_leftover and not self._is_own
        if may_be_running and not folders.has_marker(self.root.list(name, brief=True)):
            return info._replace(unfinished=False)  # a job may have just taken the name, for a save
        if (checkpoint := info.checkpoint) is None:
            return info
        # As for checkpoints that record no lineage, `merge_disks` then links them by `sequence`.
        clock = checkpoint.lineage.clock
        lineage = Lineage(checkpoint.token, clock)
        return info._replace(checkpoint=checkpoint._replace(lineage=lineage, sequence=clock))

    @contextmanager
    def changing(self, name: str, timeout: float) -> Iterator[None]:
        if not self.is_named:
            yield
            return
        with open_store(locate(self.root, name), timeout).lock(timeout):
            yield
        self.root.remove_folder(name)  # the lock's file has kept it from being empty
        while name := name.rpartition("/")[0]:
            self.root.remove_folder(name)


class OwnCatalog(RunCatalog):
    """For the trainer as it starts: only `*.ckpt` counts, and an empty one is a leftover."""

    _is_own = True
