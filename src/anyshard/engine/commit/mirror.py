"""Commits a checkpoint that one root already has to a second one."""

from collections.abc import Callable, Collection, Sequence

from anyshard.engine.commit.catalog import CheckpointInfo
from anyshard.engine.commit.copy import copy_files
from anyshard.engine.commit.transaction import Begun, Content, Root
from anyshard.engine.read.native import open_checkpoint
from anyshard.format.manifest import Blob, DataFile
from anyshard.format.schema import damaged
from anyshard.storage import Store, locate, read_metadata


def mirror(
    source: Store,
    root: Root,
    name: str,
    writers: Sequence[int],
    doomed: Callable[[list[CheckpointInfo]], Collection[str]],
) -> None:
    """Collective. Each file is copied by the rank that wrote it, and keeps its token."""
    team, folder = root.team, source.child(name)
    checkpoint = open_checkpoint(team, [folder])
    checkpoint.files.share_reads = False
    manifest = checkpoint.manifest
    mine = [f for f, writer in zip(manifest.files, writers, strict=True) if writer == team.rank]

    def write(begun: Begun) -> list[DataFile]:
        copy_files(checkpoint.files, mine, begun.folder)
        return mine

    def describe(begun: Begun, _: list[DataFile]) -> Content:
        extras = team.call(
            lambda: {p: read_metadata(folder, p) for p in manifest.extras}, "reading"
        )
        for path, data in extras.items():
            if Blob.of(data) != manifest.extras[path]:
                raise damaged(locate(folder, path), "it fails its checksum")
        return Content(manifest, extras)

    root.commit(name, manifest.untokened, write, describe, token=manifest.token, doomed=doomed)
