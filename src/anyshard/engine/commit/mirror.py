"""Commits a checkpoint that one root already has to a second one."""

from collections.abc import Sequence

from anyshard.engine.commit.cleanup import Retention
from anyshard.engine.commit.copy import copy_files
from anyshard.engine.commit.root import Root
from anyshard.engine.commit.transaction import begin
from anyshard.engine.read.native import open_checkpoint
from anyshard.format.manifest import Blob, Manifest
from anyshard.format.schema import damaged
from anyshard.storage import Store, locate, read_metadata


def mirror(
    source: Store, root: Root, name: str, writers: Sequence[int], retention: Retention
) -> None:
    """Collective. Each file is copied by the rank that wrote it, and keeps its token."""
    team, folder = root.team, source.child(name)
    checkpoint = open_checkpoint(team, [folder])
    checkpoint.share_reads(False)
    manifest = checkpoint.manifest
    mine = [f for f, writer in zip(manifest.files, writers, strict=True) if writer == team.rank]
    with begin(root, name, manifest.fixed_names, token=manifest.token) as transaction:
        copy_files(team, checkpoint.fetcher, mine, transaction.folder)
        transaction.gather_files(mine)
        extras = {}
        if root.is_leader:
            extras = team.call(lambda: _read_extras(folder, manifest), "reading")
        transaction.publish(manifest, extras)
        transaction.prune(retention)


def _read_extras(folder: Store, manifest: Manifest) -> dict[str, bytes]:
    extras = {path: read_metadata(folder, path) for path in manifest.extras}
    for path, data in extras.items():
        if Blob.of(data) != manifest.extras[path]:
            raise damaged(locate(folder, path), "it fails its checksum")
    return extras
