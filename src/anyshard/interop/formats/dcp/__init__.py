"""Folders of `torch.distributed.checkpoint`: a pickled index, and a `torch.save` for each chunk.

`index` reads the index, `items` the values and tensors in it, and `nesting` rebuilds the state.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from anyshard.engine.read.source import LiveKey, StateOutline
from anyshard.format.foreign import DCP_METADATA as METADATA
from anyshard.format.names import escape
from anyshard.interop.contents import ForeignState, step_in
from anyshard.interop.files import Folder, expecting
from anyshard.interop.formats.base import Format, FormatWriter
from anyshard.interop.formats.dcp.index import NAME as NAME
from anyshard.interop.formats.dcp.index import Fqn, Path, check_index
from anyshard.interop.formats.dcp.index import read_index as read_index
from anyshard.interop.formats.dcp.items import ItemReader
from anyshard.interop.formats.dcp.nesting import nest
from anyshard.interop.formats.dcp.per_rank import RANK_INDEX, read_joined
from anyshard.interop.pickles.torchfile import TORCH_NAMES
from anyshard.interop.source import ForeignSource, add_state, source_of
from anyshard.interop.translate.converting import as_transformers
from anyshard.interop.translate.fitting import merged
from anyshard.interop.translate.outlines import gather_keys, gather_outlines
from anyshard.interop.writing.job import Job
from anyshard.ranks.team import Team

_DATA = re.compile(r"__(\d{1,7})_\d+\.distcp")


class _Contents(NamedTuple):
    """A folder's values and lazy tensors by FQN, and where each was in the state."""

    items: dict[Fqn, Any]
    paths: dict[Fqn, Path]
    world_size: int

    def state(self, live: Iterable[LiveKey] = ()) -> ForeignState:
        tree = nest([(self.paths[fqn], item) for fqn, item in self.items.items()], live)
        step = step_in(tree)
        return ForeignState(NAME, tree, flat=self.items, step=step, world_size=self.world_size)


class _DcpSource(ForeignSource):
    """A folder as `open` shows it. A load nests the items anew, as the live state has them."""

    def __init__(self, folder: Folder, contents: _Contents) -> None:
        super().__init__(NAME, folder)
        self._contents = contents
        add_state(self, contents.state())

    def fit(self, team: Team, outline: Callable[[], StateOutline]) -> ForeignSource:
        mine = outline()
        stages, keys = gather_outlines(team, mine), gather_keys(team, mine)
        # An absent key was an empty dict only if this is the state that was saved. Otherwise its
        # items may lie under a key that this state lacks, or in a wrapper that `Fit` removes.
        saved = {escape(str(key)) for path in self._contents.paths.values() for key in path[:1]}
        if saved - {key.removeprefix("@") for key in merged(stages).keys}:
            keys = [key._replace(is_empty=key.is_empty and len(key.path) > 1) for key in keys]
        with expecting(NAME, self.path):
            return source_of(self._folder, self._contents.state(keys), live=stages)


def read_folder(folder: Folder) -> ForeignSource | None:
    contents = _read_contents(folder)
    return None if contents is None else _DcpSource(folder, contents)


def read_state(folder: Folder) -> ForeignState | None:
    """For formats that have DCP folders among their parts."""
    contents = _read_contents(folder)
    return None if contents is None else contents.state()


def state_of(folder: Folder, index: Any, allowed: Mapping[str, Any] = TORCH_NAMES) -> ForeignState:
    """For a tool that is built on DCP: the items of the index that it got from `read_index`.

    `allowed` says what the names in pickled values stand for.
    """
    return _contents_of(folder, index, allowed).state()


def _read_contents(folder: Folder) -> _Contents | None:
    if METADATA in folder.files:
        return _contents_of(folder, read_index(folder), TORCH_NAMES)
    if folder.matching(RANK_INDEX):
        world_size = _count_ranks(folder, _DATA, RANK_INDEX)
        return _Contents(*read_joined(folder, world_size), world_size)
    if folder.matching(_DATA):
        raise folder.incomplete(NAME, [METADATA])
    return None


def _contents_of(folder: Folder, unpickled: Any, allowed: Mapping[str, Any]) -> _Contents:
    index = check_index(folder, unpickled)
    items = ItemReader(folder, allowed).read_all(index.items)
    return _Contents(items, index.paths, _count_ranks(folder, _DATA))


def _count_ranks(folder: Folder, *patterns: re.Pattern[str]) -> int:
    """The index does not say, but each rank's files have its number."""
    ranks = (int(found[1]) for pattern in patterns for found in folder.matching(pattern))
    return max(ranks, default=0) + 1


def _stands_for_folder(name: str) -> bool:
    """A data file begins like a `torch.save`, but has only one rank's chunks."""
    return name == METADATA or bool(RANK_INDEX.fullmatch(name) or _DATA.fullmatch(name))


def write(job: Job) -> None:
    """The state as `get_state_dict` would have given it to DCP."""
    from anyshard.interop.writing.dcpfolder import save_folder
    from anyshard.interop.writing.torchstate import build_state

    job.note_positional()
    job = job.translated(as_transformers)
    save_folder(job, build_state(job, by_name=True))


_WRITER = FormatWriter("dcp", write, needs_torch=True)
FORMAT = Format(NAME, read_folder, stands_for_folder=_stands_for_folder, writer=_WRITER)
