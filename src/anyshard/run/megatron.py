"""What Megatron's strategies need: its small files within our commit, and loads by its keys."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from anyshard.engine.commit.catalog import Catalog, step_of
from anyshard.engine.commit.folder import read_extra
from anyshard.engine.read.source import Source
from anyshard.errors import CheckpointError, CorruptCheckpointError, StateMismatchError, printable
from anyshard.format.dtypes import VALUE
from anyshard.format.manifest import MANIFEST
from anyshard.format.names import join, unescape
from anyshard.interop.contents import step_in
from anyshard.interop.files import Folder
from anyshard.interop.formats import megatron
from anyshard.interop.formats.megatron import BACKEND as BACKEND
from anyshard.interop.formats.megatron import COMMON_FILE, CONFIG_FILE, LAYOUT, OBJECTS
from anyshard.interop.formats.megatron import TORCH_DIST as TORCH_DIST
from anyshard.interop.formats.megatron import VERSION as VERSION
from anyshard.interop.formats.megatron import layout_of as layout_of
from anyshard.layout import Shape
from anyshard.ranks.team import Team
from anyshard.run.loading import LoadOptions, load_newest
from anyshard.run.newest import read_newest
from anyshard.run.sources import Candidate, newest, resolve
from anyshard.run.teams import form_team, operation
from anyshard.state.markers import Unlisted
from anyshard.storage import Store, open_store, read_metadata, split_location

State = dict[str, dict[str, Any]]


class StoredKeys(NamedTuple):
    """What a checkpoint has, by Megatron's keys."""

    tensors: dict[str, tuple[str, Shape]]  # the dtype and the shape of each
    objects: set[str]  # their unique keys


def state_of(tensors: Mapping[str, Any], objects: Mapping[str, Any]) -> State:
    """A state whose entries have the names that those of a `torch_dist` folder have."""
    state: State = {OBJECTS: dict(objects)} if objects else {}
    for key, tensor in tensors.items():
        state.setdefault(megatron.group_of(key), {})[key] = tensor
    return state


def stored_keys(path: str) -> StoredKeys:
    """Not collective, and reads only metadata."""
    return read_newest(path, _keys_of)


def _keys_of(source: Source) -> StoredKeys:
    keys = StoredKeys({}, set())
    for name, entry in source.entries.items():
        group, *below = map(unescape, name.split("/"))
        if len(below) == 1 and group == OBJECTS:
            keys.objects.add(below[0])
        elif len(below) == 1 and group == megatron.group_of(below[0]) and entry.dtype != VALUE:
            keys.tensors[below[0]] = entry.dtype, entry.shape
    return keys


def begin_save(
    path: str, describe: Callable[[], State], layout: Mapping[str, str], timeout: float
) -> tuple[State, int, dict[str, bytes]]:
    """Collective: the state, the step, and on rank 0 the files to commit with them.

    Megatron has already written `common.pt`, outside any transaction. Rank 0 takes it out of the
    folder again, and puts back that of the checkpoint which the save is going to replace.
    `layout` is saved with optimizer buckets.
    """
    team = form_team(None, timeout)
    with operation(team, "save"):
        step, extras = 0, dict[str, bytes]()
        if team.rank == 0:
            step, extras = team.call(partial(_take_common, team, path), f"reading {COMMON_FILE}")
        step = team.broadcast(lambda: step, int)
        state: State = {group: Unlisted(items) for group, items in describe().items()}
        if _has_buckets(state):
            state[LAYOUT] = dict(layout)
        return state, step, extras


def _take_common(team: Team, path: str) -> tuple[int, dict[str, bytes]]:
    store = open_store(path)
    folder, found = Folder(team, store), Catalog(store, [""]).look("")
    step = step_of(split_location(path)[1]) or 0
    if COMMON_FILE not in folder.files:  # the strategy was called directly
        return step, megatron.extras_for(None)
    common = folder.read(COMMON_FILE)
    with suppress(CheckpointError):  # Megatron may know how to read what we cannot
        step = step_in(megatron.read_common(folder)) or step
    copy = megatron.common_copy(found.summary.extras if found.summary else ())
    if copy is not None and copy in folder.files and not _says_torch_dist(store):
        store.put(COMMON_FILE, folder.read(copy))
    else:
        # A checkpoint of Megatron's own has lost that file, so it must no longer look finished.
        store.delete(CONFIG_FILE)
        store.delete(COMMON_FILE)
    return step, megatron.extras_for(common)


def _says_torch_dist(folder: Store) -> bool:
    """In a folder of ours, that means that Megatron's own strategy has saved there since."""
    with suppress(FileNotFoundError):
        return TORCH_DIST.encode() in read_metadata(folder, CONFIG_FILE)
    return False


def load_keys(
    path: str, describe: Callable[[StoredKeys], State], layout: Mapping[str, str], cast: bool
) -> None:
    """Collective: load the state that `describe` makes once it knows what the checkpoint has.

    The checkpoint must have all keys of the state, and may have more. If the state has optimizer
    buckets, `layout` must not contradict the one that they were saved under.
    """
    team = form_team()
    with operation(team, "load"):
        with team.together():
            source = newest(resolve(team, path)).open()
            team.call(partial(_check_common, source), f"reading {COMMON_FILE}")
            state = describe(_keys_of(source))
        if LAYOUT in source.entries and team.any(_has_buckets(state)):
            saved: dict[str, Any] = {LAYOUT: None}
            _load(team, source, saved, {LAYOUT}, cast)
            with team.together():
                _check_layout(layout, saved[LAYOUT])
        wanted = {join(group, key) for group, items in state.items() for key in items}
        _load(team, source, state, wanted, cast)


def _load(team: Team, source: Source, state: State, wanted: set[str], cast: bool) -> None:
    def keep(name: str) -> str | None:
        return name if "/".join(name.split("/")[:2]) in wanted else None

    options = LoadOptions(
        strict=True, cast=cast, rename=keep, transpose=None, share_reads=None, only=None
    )
    load_newest(team, [Candidate(source.path, lambda: source)], state, options)


def _has_buckets(state: State) -> bool:
    return any(megatron.is_bucket(key) for items in state.values() for key in items)


def _check_layout(live: Mapping[str, str], saved: Mapping[str, str]) -> None:
    """Buckets can have equal sizes under two layouts, such as EP4 and EP2 with expert TP2."""
    for what, here in live.items():
        if (there := saved.get(what, here)) != here:
            raise _other_layout(f"{what} is {here} here and {there} in the checkpoint")


def _other_layout(evidence: str) -> StateMismatchError:
    return StateMismatchError(
        f"the optimizer's buckets do not fit, and nothing was loaded: {printable(evidence)}. "
        "They name no parameter, so only the data parallel size may change. Resume under "
        "the layout that saved them, and save again with distrib_optim_sharding_type "
        "'fully_reshardable'; or leave the optimizer out"
    )


def _check_common(source: Source) -> None:
    """Megatron reads that file by itself, so it may be damaged, or of a save that never ended."""
    if source.manifest is None or source.folder is None:
        return
    blob = source.manifest.extras.get(COMMON_FILE)
    if blob is None or read_extra(source.folder, COMMON_FILE, blob) is not None:
        return
    if _says_torch_dist(source.folder):
        raise CheckpointError(
            f"Megatron's own strategy has saved over the checkpoint in {printable(source.path)}, "
            f"and left {MANIFEST} behind. Load the folder without a sharded_strategy"
        )
    copy = megatron.common_copy(source.manifest.extras) or "the saved one"
    raise CorruptCheckpointError(
        f"the {COMMON_FILE} in {printable(source.path)} is not the one that was saved with "
        f"its tensors. A later save to that folder may have been killed. Copy {copy} over it"
    )


def check_optimizer(shapes: Mapping[str, Shape], objects: Iterable[str], saved: StoredKeys) -> None:
    """Raise with the cure if a live optimizer, given by its keys, is sharded in another way."""
    absent = [key for key in objects if key not in saved.objects]
    absent += [k for k, shape in shapes.items() if saved.tensors.get(k, ("", None))[1] != shape]
    has_buckets = any(map(megatron.is_bucket, [*saved.tensors, *saved.objects]))
    for key in absent:
        if megatron.is_bucket(key) and has_buckets:
            raise _other_layout(f"the checkpoint has nothing that matches {key}")
        if has_buckets and megatron.group_of(key) == megatron.OPTIMIZER:
            raise StateMismatchError(
                f"the checkpoint lacks {printable(key)}, since its optimizer is in buckets that "
                "name no parameter. Give sharded_state_dict() the metadata that it was saved "
                "with, which dist_checkpointing.load_content_metadata() returns"
            )
