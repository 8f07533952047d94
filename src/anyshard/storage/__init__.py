"""Where checkpoints live: one small protocol, with local files and object stores behind it."""

import os
import re

from anyshard.errors import CheckpointError, printable
from anyshard.format.schema import is_inside
from anyshard.storage.base import (
    TRIES,
    FileInfo,
    Reader,
    Store,
    TransientError,
    Writer,
    locate,
    read_metadata,
    read_range,
    write_file,
)
from anyshard.storage.local import LocalStore
from anyshard.storage.lock import busy
from anyshard.storage.object.settings import SCHEMES

__all__ = [
    "TRIES",
    "FileInfo",
    "Location",
    "Reader",
    "Store",
    "TransientError",
    "Writer",
    "busy",
    "is_url",
    "locate",
    "obstacle",
    "open_store",
    "read_metadata",
    "read_range",
    "split_location",
    "write_file",
]

Location = str | os.PathLike[str]

_URL = re.compile(r"([A-Za-z][\w+.-]*)://([^/]*)(?:/(.*))?", re.DOTALL)


def _normalize(location: Location) -> str:
    if not isinstance(location, str | os.PathLike):
        raise TypeError(
            f"a path or a URL is wanted, not a {type(location).__name__}; it comes before the state"
        )
    text = os.fspath(location).removeprefix("file://")
    if not text:
        raise CheckpointError("the path is empty; give a folder or a URL")
    if url := _URL.fullmatch(text):
        return text.rstrip("/") if url[2] else text
    if text.startswith(tuple(f"{scheme}:/" for scheme in SCHEMES)):
        raise CheckpointError(
            f"{printable(text)} has lost a slash, as a URL does in a pathlib.Path. Pass a string"
        )
    return os.path.abspath(os.path.expanduser(text))


def is_url(location: Location) -> bool:
    return _URL.fullmatch(_normalize(location)) is not None


def open_store(location: Location, timeout: float = 600) -> Store:
    """The store for a folder or a URL. Nothing is touched yet. Retries end within `timeout`."""
    text = _normalize(location)
    if (url := _URL.fullmatch(text)) is None:
        return LocalStore(text)
    scheme, bucket, prefix = url.groups("")
    if scheme not in SCHEMES:
        raise CheckpointError(
            f"{printable(text)} is not a kind of storage that anyshard knows; give a folder, or a "
            "URL that starts with s3://, gs:// or az://"
        )
    if not re.fullmatch(r"[\w.-]+", bucket) or (prefix and not is_inside(prefix)):
        raise CheckpointError(f"{printable(text)} is not of the form {scheme}://bucket/some/folder")
    try:
        from anyshard.storage.object.bucket import Bucket
        from anyshard.storage.object.store import ObjectStore
    except ModuleNotFoundError as error:
        raise CheckpointError(
            f"{printable(text)} needs obstore; install it with: pip install 'anyshard[cloud]'"
        ) from error
    return ObjectStore(Bucket(scheme, bucket, timeout), prefix)


def obstacle(store: Store) -> str | None:
    """Why a folder could not be made at this place, if that shows without trying."""
    path = store.location
    if _URL.fullmatch(path):
        return None
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    if os.path.isdir(path):
        return None
    kind = "a file" if os.path.exists(path) else "a link that leads nowhere"
    return f"{printable(path)} is {kind}"


def split_location(location: Location) -> tuple[str, str]:
    """A location's parent and last name. The name is empty at the top of a bucket or a disk."""
    text = _normalize(location)
    parent, _, name = text.rpartition("/")
    return (text, "") if parent.endswith(":/") or not name else (parent or "/", name)
