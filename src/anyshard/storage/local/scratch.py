"""A folder on this host's own disk, for files on their way to storage that cannot stage them."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from anyshard.errors import CheckpointError
from anyshard.storage.local.store import LocalStore

_PREFIX = "anyshard-scratch-"
_FILES = "files"


@contextmanager
def scratch_folder() -> Iterator[str]:
    """An empty temporary folder, which `clear_scratch` leaves alone while this process lives."""
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as folder,
        LocalStore(folder).lock(0),
    ):
        os.mkdir(files := os.path.join(folder, _FILES))
        yield files


def clear_scratch() -> None:
    """Delete the folders that this user's killed processes have left."""
    with suppress(OSError):  # no temporary folder at all
        for left in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with suppress(OSError, CheckpointError):
                _delete_if_abandoned(left)


def _delete_if_abandoned(folder: Path) -> None:
    # Without its `files`, the owner may be about to lock it.
    if folder.is_symlink() or folder.stat().st_uid != os.getuid() or not (folder / _FILES).exists():
        return
    with LocalStore(str(folder)).lock(0):
        shutil.rmtree(folder / _FILES)
    folder.rmdir()
