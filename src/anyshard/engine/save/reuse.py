"""Takes frozen weights over from the previous checkpoint when their content is the same."""

import msgspec
import xxhash

from anyshard.engine.commit.copy import copy_files
from anyshard.engine.commit.transaction import Transaction
from anyshard.engine.read.fetch import Fetcher
from anyshard.engine.save.plan import SavePlan
from anyshard.engine.save.stage import Staged
from anyshard.engine.save.weights import ModelTensor
from anyshard.errors import CheckpointError, log, printable
from anyshard.format.manifest import DataFile, sidecar_path
from anyshard.ranks.team import Team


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
    transaction: Transaction, plan: SavePlan, frozen_hash: str | None
) -> list[DataFile] | None:
    """Collective: verify and link this rank's frozen files. None if all must be written."""
    root, team = transaction.root, transaction.root.team
    older = transaction.placement.previous
    if frozen_hash is None or older is None or older.frozen != frozen_hash:
        return None
    frozen = [file for file in plan.files if file.frozen]

    def list_older() -> dict[str, DataFile]:
        summary = root.catalog.look(older.name).summary
        paths = {file.path(older.token) for file in frozen}
        return {file.path: file for file in summary.files if file.path in paths} if summary else {}

    listed = team.call(list_older, "listing") if root.is_leader else {}
    old_files = team.all_gather_dicts(listed, DataFile)
    if len(old_files) < len(frozen):
        return None
    mine = {  # the old files, by their new paths
        file.path(transaction.token): old_files[file.path(older.token)]
        for file in frozen
        if file.writer == team.rank
    }
    try:
        with team.together():
            fetcher = Fetcher(root.store.child(older.name))
            fetcher.share_reads = False
            copy_files(team, fetcher, list(mine.values()), None)
    except CheckpointError as error:
        if team.watchdog.failure is not None:
            raise
        if team.rank == 0:
            log.warning("writing the frozen weights again: %s", error)
        return None

    def link() -> None:
        for path, old in mine.items():
            for source, target in ((old.path, path), (old.sidecar_path, sidecar_path(path))):
                root.store.link(
                    f"{older.name}/{source}".lstrip("/"), f"{transaction.name}/{target}".lstrip("/")
                )
                team.watchdog.tick()

    team.call(link, f"linking in {printable(transaction.folder.location)}")
    team.barrier()  # a rank that has failed must not be waited for when weights are gathered
    return [msgspec.structs.replace(old, path=path) for path, old in mine.items()]
