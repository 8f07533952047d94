"""What DCP's `HuggingFaceStorageWriter` leaves with `save_distributed=True`, unconsolidated.

Each rank writes its chunks to safetensors files of its own, and nobody writes an index. So nothing
records how many ranks there were, or how large a whole tensor is: it is as large as its chunks.
`hf_checks` looks for the signs of a missing file.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from anyshard.engine.read.source import LiveKey, StateOutline
from anyshard.errors import CheckpointError, log
from anyshard.format.foreign import CONFIG
from anyshard.format.names import escape, join, top
from anyshard.interop.contents import ForeignState
from anyshard.interop.files import Folder, MalformedError
from anyshard.interop.formats import huggingface
from anyshard.interop.formats.base import Format
from anyshard.interop.formats.dcp import hf_checks
from anyshard.interop.formats.dcp.chunk_files import Chunk, read_chunks
from anyshard.interop.formats.dcp.hf_checks import NAME, Doubt, RankFile
from anyshard.interop.source import ForeignSource, add_state, source_of
from anyshard.interop.tensors import LazyShard, LazyTensor
from anyshard.interop.translate.fitting import merged
from anyshard.interop.translate.outlines import gather_keys, gather_outlines
from anyshard.interop.translate.pretrained import PretrainedFolder
from anyshard.ranks.team import Team

_FILE = re.compile(r"shard-(\d{5})-model-(\d{5})-of-(\d{5})\.safetensors")
_SUBFOLDER = "sharded"  # where they go with `enable_consolidation=True`


def read_folder(folder: Folder) -> ForeignSource | None:
    """The consolidated model is preferred, if it is there too."""
    inner = folder
    if _SUBFOLDER in folder.folders and not folder.matching(_FILE):
        inner = folder.child(_SUBFOLDER)
    names = inner.matching(_FILE)
    if not names or folder.first(*huggingface.MODELS):
        return None
    files = inner.each(lambda name: _read_file(inner, name), names)
    hf_checks.require_numbers(inner, files)
    tensors = _join(files)
    config = folder.json(CONFIG, dict[str, Any]) if CONFIG in folder.files else {}
    hf_checks.require_whole_tensors(inner, tensors, config)
    state = PretrainedFolder(
        NAME,
        {"model": tensors},
        keyed=False,
        ordered=False,
        flat=tensors,
        world_size=max(file.shard for file in files),
        config=config,
        store=folder.store,
    )
    return _ShardsSource(folder, state, hf_checks.find_doubt(inner, files, tensors, config))


def _read_file(folder: Folder, name: re.Match[str]) -> RankFile:
    shard, part, parts = map(int, name.groups())
    return RankFile(shard=shard, part=part, parts=parts, chunks=read_chunks(folder, name[0]))


def _join(files: Iterable[RankFile]) -> dict[str, LazyTensor]:
    by_fqn: dict[str, list[Chunk]] = defaultdict(list)
    for file in files:
        for fqn, chunk in file.chunks.items():
            by_fqn[fqn].append(chunk)
    return {fqn: _tensor(fqn, chunks) for fqn, chunks in by_fqn.items()}


def _tensor(fqn: str, chunks: Sequence[Chunk]) -> LazyTensor:
    if len({(chunk.stored.dtype, len(chunk.box.shape)) for chunk in chunks}) > 1:
        raise MalformedError(f"the ranks' parts of {fqn} differ in dtype or in dimensions")
    ends = ([at + size for at, size in zip(*chunk.box, strict=True)] for chunk in chunks)
    shape = tuple(map(max, zip(*ends, strict=True)))
    shards = [
        LazyShard.filling(chunk.box, LazyTensor.of_stored(chunk.stored).stored)
        for chunk in chunks
        if chunk.box.size
    ]
    return LazyTensor(chunks[0].stored.dtype, shape, shards)


class _ShardsSource(ForeignSource):
    """The tensors as a model's weights. The files have FQNs, and not the nesting behind them."""

    def __init__(self, folder: Folder, state: ForeignState, doubt: Doubt) -> None:
        super().__init__(NAME, folder)
        self._state, self._by_fqn, self._doubt = state, state.tree["model"], doubt
        add_state(self, state)

    def check_whole(self) -> None:
        if self._doubt.is_likely:
            raise CheckpointError(self._doubt.message)
        log.warning("%s", self._doubt.message)

    def fit(self, team: Team, outline: Callable[[], StateOutline]) -> ForeignSource:
        mine = outline()
        stages, keys = gather_outlines(team, mine), gather_keys(team, mine)
        live, state = merged(stages), self._state
        if mine.rename is None and (tree := self._under_keys(live, keys)):
            state = replace(state, tree=tree, keyed=True)
        source = source_of(self._folder, state, live=stages)
        if mine.rename is None:
            hf_checks.require_live_shapes(source, live.shapes)
        # Only a module insists on its shapes: a dict or an object may take tensors of any size.
        others = set(live.keys).difference(live.modules)
        if team.rank == 0 and (not live.modules or others & set(map(top, source.entries))):
            log.warning("%s", self._doubt.message)
        return source

    def _under_keys(self, live: StateOutline, keys: Sequence[LiveKey]) -> dict[Any, Any]:
        """The tensors under the live state's keys, if their FQNs begin with those.

        Many models have paths that begin with `model.`, so the rest of a name must fit as well.
        """
        known = {".".join(key.path) for key in keys if len(key.path) == 2}
        tree: dict[Any, Any] = {}
        fits = False
        for fqn, tensor in self._by_fqn.items():
            key, _, rest = fqn.partition(".")
            if escape(fqn) in live.keys or not rest or key in self._by_fqn:
                tree[fqn] = tensor
                fits = fits or escape(fqn) in live.keys
            else:
                tree.setdefault(key, {})[rest] = tensor
                fits = fits or fqn in known or join(escape(key), rest) in live.shapes
        as_paths = (join(module, fqn) for module in live.modules for fqn in self._by_fqn)
        return tree if fits and live.shapes.keys().isdisjoint(as_paths) else {}


FORMAT = Format(NAME, read_folder, stands_for_folder=lambda name: bool(_FILE.fullmatch(name)))
