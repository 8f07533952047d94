"""Takes frozen weights over from the previous checkpoint when their content is the same.

A damaged file must not be taken over. On a local disk the old files are read back and checked. On
remote storage that would cost as much as writing them, so they are taken over only if this job's
last save made them, and a listing shows that nothing has written to them since.
"""

from collections.abc import Collection
from functools import partial

import msgspec
import xxhash

from anyshard.engine.commit.copy import copy_files
from anyshard.engine.commit.folder import read_summary
from anyshard.engine.commit.root import Root
from anyshard.engine.commit.transaction import Transaction
from anyshard.engine.read.fetch import Fetcher
from anyshard.engine.save.stage import Staged
from anyshard.engine.save.weights import ModelTensor
from anyshard.errors import CheckpointError, CorruptCheckpointError, log, printable
from anyshard.format.manifest import DataFile, sidecar_path
from anyshard.ranks.team import Team
from anyshard.storage import FileInfo, Store, locate

_PAUSE = 50  # saves without a link after one has failed, since finding that out may take minutes


def hash_frozen(team: Team, staged: Staged) -> str | None:
    """Collective: a hash of all that the frozen files would hold, or None if there are none."""
    frozen, snapshot = [file for file in staged.plan.files if file.frozen], staged.snapshot
    if not frozen:
        return None

    def hash_mine() -> str:
        hasher = xxhash.xxh3_128()
        for file in frozen:
            shards = snapshot.by_file.get(file.stem, [])
            tensors = list(map(_outline, file.weights)) if file.writer == team.rank else []
            hasher.update(msgspec.msgpack.encode((file.stem, tensors, [s.planned for s in shards])))
            for data in snapshot.stream(shards):
                hasher.update(data.data)
                team.watchdog.tick()
        return hasher.hexdigest()

    def hash_all(hashes: list[str]) -> str:
        return xxhash.xxh3_128_hexdigest("".join(hashes).encode())

    return team.all_reduce(team.call(hash_mine, "hashing frozen weights"), str, hash_all, str)


def _outline(tensor: ModelTensor) -> object:
    """All but the values that decides a model file's bytes."""
    mapped = [(entry.spec.name, place) for entry, place in tensor.parts if place is not None]
    return (tensor.key, tensor.shape, mapped or tensor.parts[0][0].spec.name)


def reuse_frozen(
    transaction: Transaction, staged: Staged, frozen_hash: str | None
) -> list[DataFile] | None:
    """Collective: link this rank's frozen files. None if all ranks must write theirs."""
    root, team, history = transaction.root, transaction.root.team, staged.history
    older = transaction.order.previous
    if frozen_hash is None or older is None or older.frozen != frozen_hash:
        return None
    flags = history.pause > 0, root.call(lambda: root.store.remote, "looking at")
    paused, remote = team.all_reduce(flags, tuple[bool, bool], _any_each, tuple[bool, bool])
    if paused:
        history.pause -= 1
        return None
    folder, frozen = root.store.child(older.name), [f for f in staged.plan.files if f.frozen]
    ours = [file for file in frozen if file.writer == team.rank]
    old_files = history.files
    if not remote and any(file.path(older.token) not in old_files for file in ours):
        old_files = root.call(partial(_listed_in, folder), "reading")
    unknown = any(file.path(older.token) not in old_files for file in ours)
    if remote and root.is_leader:
        here = (file for file in frozen if root.leaders[file.writer] == team.rank)
        unknown |= any(file.path(older.token) not in history.versions for file in here)
    if team.any(unknown):
        return None
    # The old files, by their new paths.
    mine = {file.path(transaction.token): old_files[file.path(older.token)] for file in ours}
    if remote:
        problem = _find_change(root, folder, history.versions)
    else:
        problem = _find_damage(team, folder, list(mine.values()))
    if problem is None:
        problem = _link(transaction, older.name, mine)
        if problem is not None:
            history.pause = _PAUSE
        elif remote:  # a server's copies take a while
            problem = _find_change(root, folder, history.versions)
        if problem is not None:
            _unlink(transaction, mine)
    if problem is None:
        return [msgspec.structs.replace(old, path=path) for path, old in mine.items()]
    if team.rank == 0:
        log.warning("writing the frozen weights again: %s", problem)
    return None


def remember_frozen(transaction: Transaction, staged: Staged, mine: list[DataFile]) -> None:
    """Once all ranks have their files in place: note this rank's, and the frozen ones' versions."""
    staged.history.files = {file.path: file for file in mine}
    paths = [file.path(transaction.token) for file in staged.plan.files if file.frozen]
    staged.history.versions = {}
    if paths and transaction.root.is_leader:
        paths += [sidecar_path(path) for path in paths]
        staged.history.versions = _list_versions(transaction.root, transaction.folder, paths)


def _list_versions(root: Root, folder: Store, paths: Collection[str]) -> dict[str, str]:
    """For each of these files that is there, a text that changes when the file is written to."""

    def list_files() -> dict[str, FileInfo]:
        return folder.list() | {f"state/{n}": item for n, item in folder.list("state").items()}

    listed = root.call(list_files, "listing")
    found = {path: listed[path] for path in paths if path in listed}
    return {path: f"{item.size}-{item.modified or item.stamp}" for path, item in found.items()}


def _any_each(flags: list[tuple[bool, bool]]) -> tuple[bool, bool]:
    return any(first for first, _ in flags), any(second for _, second in flags)


def _listed_in(folder: Store) -> dict[str, DataFile]:
    """The files of the checkpoint in a folder, by path. None of them if this disk lacks it."""
    try:
        return {file.path: file for file in read_summary(folder).files}
    except (FileNotFoundError, PermissionError, CorruptCheckpointError):
        return {}


def _find_change(root: Root, folder: Store, versions: dict[str, str]) -> str | None:
    """Collective: say which file no longer has the version that its leader has noted, if any."""
    now = _list_versions(root, folder, versions) if versions else {}
    changed = [path for path, version in versions.items() if now.get(path) != version]
    problem = f"{printable(locate(folder, changed[0]))} has changed" if changed else None
    return _first_problem(root.team, problem)


def _find_damage(team: Team, folder: Store, files: list[DataFile]) -> str | None:
    """Collective: read the files back, and say what is wrong with any rank's."""
    try:
        with team.together():
            fetcher = Fetcher(folder)
            fetcher.share_reads = False
            copy_files(team, fetcher, files, None)
    except CheckpointError as error:
        if team.watchdog.failure is not None:
            raise
        return str(error)
    return None


def _link(transaction: Transaction, older: str, files: dict[str, DataFile]) -> str | None:
    """Collective: give files of the folder `older` their new paths. Says why any rank could not."""
    root = transaction.root

    def link() -> str | None:
        for path, old in files.items():
            for source, target in ((old.path, path), (old.sidecar_path, sidecar_path(path))):
                try:
                    root.store.link(
                        f"{older}/{source}".lstrip("/"), f"{transaction.name}/{target}".lstrip("/")
                    )
                except OSError as error:
                    return f"they cannot be linked: {printable(error)}"
                root.team.watchdog.tick()
        return None

    return _first_problem(root.team, root.call(link, "linking in"))


def _unlink(transaction: Transaction, paths: Collection[str]) -> None:
    """Collective: remove the new names. Writing to one would change the older checkpoint too."""
    root = transaction.root

    def unlink() -> None:
        for path in (*paths, *map(sidecar_path, paths)):
            transaction.folder.delete(path)
            root.team.watchdog.tick()

    root.call(unlink, "cleaning")
    root.team.barrier()  # a rank that has failed must not be waited for when weights are gathered


def _first_problem(team: Team, mine: str | None) -> str | None:
    """Collective: the problem of the lowest rank that has one."""

    def first(problems: list[str]) -> str:
        return next(filter(None, problems), "")

    return team.all_reduce(mine or "", str, first, str) or None
