"""Takes frozen weights over from the previous checkpoint when their content is the same."""

import logging
from collections.abc import Sequence

import msgspec
import xxhash

from anyshard.engine.commit.copy import copy_files
from anyshard.engine.commit.transaction import Begun, Root
from anyshard.engine.read.fetch import Fetcher
from anyshard.engine.save.plan import PlannedFile
from anyshard.engine.save.snapshot import Snapshot
from anyshard.errors import CheckpointError, printable
from anyshard.format.manifest import DataFile, sidecar_path
from anyshard.ranks.team import Team

log = logging.getLogger("anyshard")


def content_hash(team: Team, frozen: Sequence[PlannedFile], snapshot: Snapshot) -> str:
    """Collective: equal for two saves only if their frozen files would hold the same."""

    def mine() -> str:
        hasher = xxhash.xxh3_128()
        for file in frozen:
            slots = snapshot.by_file.get(file.stem, [])
            keys = [weight.spec.key for weight in file.weights] if file.writer == team.rank else []
            hasher.update(msgspec.msgpack.encode((file.stem, keys, [s.piece for s in slots])))
            for data in snapshot.stream(slots):
                hasher.update(data.data)
                team.watchdog.tick()
        return hasher.hexdigest()

    def join(hashes: list[str]) -> str:
        return xxhash.xxh3_128_hexdigest("".join(hashes).encode())

    return team.all_reduce(team.call(mine, "hashing frozen weights"), str, join, str)


def take_over(
    root: Root, begun: Begun, frozen: Sequence[PlannedFile], content: str
) -> list[DataFile] | None:
    """Collective: link this rank's frozen files, or return None if all must be written again."""
    team = root.team
    if not begun.older or begun.older[0].frozen != content:
        return None
    older = begun.older[0]
    folder = root.store.child(older.name)
    mine = [file for file in frozen if file.writer == team.rank]

    def listed() -> dict[str, DataFile]:
        summary, paths = (
            root.catalog.look(older.name).summary,
            {f.path(older.token) for f in frozen},
        )
        return {f.path: f for f in summary.files if f.path in paths} if summary else {}

    records = team.all_gather_dicts(
        team.call(listed, "listing") if root.is_leader else {}, DataFile
    )
    if len(records) < len(frozen):
        return None
    old = [records[file.path(older.token)] for file in mine]
    try:
        with team.together():
            files = Fetcher(team, folder)
            files.share_reads = False
            copy_files(files, old, None)
    except CheckpointError as error:
        if team.watchdog.failure is not None:
            raise
        if team.rank == 0:
            log.warning("writing the frozen weights again: %s", error)
        return None

    def link() -> None:
        for file, record in zip(mine, old, strict=True):
            path = file.path(begun.token)
            for source, target in ((record.path, path), (record.sidecar_path, sidecar_path(path))):
                root.store.copy(
                    f"{older.name}/{source}".lstrip("/"), f"{begun.name}/{target}".lstrip("/")
                )
                team.watchdog.tick()

    team.call(link, f"linking in {printable(begun.folder.location)}")
    team.barrier()  # a rank that has failed must not be waited for in the exchange
    return [
        msgspec.structs.replace(r, path=f.path(begun.token)) for f, r in zip(mine, old, strict=True)
    ]
