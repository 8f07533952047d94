"""The fixture `storage`, which runs a test once on each kind of storage."""

import shutil

import pytest

from . import mounts, storages
from .sandbox import Sandbox

_MOUNT = ("fuse", "minio", "rclone")
# For each name: the class, its arguments, and the marks that say what it needs.
STORAGES = {
    "ext4": (storages.Disk, ["ext4"], ["ext4"]),
    "tmpfs": (storages.Disk, ["tmpfs"], []),
    "s3": (storages.Bucket, ["s3"], ["minio", "rclone"]),
    "az": (storages.Bucket, ["az"], ["azurite", "rclone"]),
    "gs": (storages.GoogleBucket, [], []),
    "s3fs": (storages.MountedBucket, [mounts.S3fs], [*_MOUNT, "s3fs"]),
    "rclone": (storages.MountedBucket, [mounts.Rclone], _MOUNT),
    "rclone_cache": (storages.MountedBucket, [mounts.CachedRclone], _MOUNT),
}


def _parameters(*names):
    return [
        pytest.param(
            name,
            id=name.replace("_", "-"),
            marks=[getattr(pytest.mark, m) for m in ("slow", "namespaces", *STORAGES[name][2])],
        )
        for name in names
    ]


@pytest.fixture(scope="session")
def sandbox(tmp_path_factory):
    sandbox = Sandbox(tmp_path_factory.mktemp("sandbox"))
    yield sandbox
    sandbox.close()


def _provide(sandbox, scratch, name, *more):
    kind, arguments, _ = STORAGES[name]
    storage = sandbox.create(kind, scratch, *arguments, *more)
    yield storage
    if sandbox.is_running:
        storage.close()
    shutil.rmtree(scratch / "contents", ignore_errors=True)


@pytest.fixture(params=_parameters(*STORAGES))
def storage(request, sandbox, tmp_path):
    yield from _provide(sandbox, tmp_path, request.param)


@pytest.fixture(params=_parameters("rclone_cache"))
def write_back(request, sandbox, tmp_path):
    """A mount that uploads files after it has reported them as synced."""
    yield from _provide(sandbox, tmp_path, request.param)


@pytest.fixture(params=_parameters("s3fs", "rclone"))
def mounted_twice(request, sandbox, tmp_path):
    """One bucket with two mounts, as two nodes would have it."""
    yield from _provide(sandbox, tmp_path, request.param, 2)
