"""Where checkpoints live: one small protocol, with local files and object stores behind it."""

import os

from anyshard.errors import CheckpointError, printable
from anyshard.storage.base import Item, Reader, Store, Writer, locate, read_metadata, read_range
from anyshard.storage.local import LocalStore

__all__ = [
    "Item",
    "Location",
    "Reader",
    "Store",
    "Writer",
    "locate",
    "open_store",
    "read_metadata",
    "read_range",
    "split_location",
]

Location = str | os.PathLike[str]


def _normalize(location: Location) -> str:
    text = os.fspath(location).removeprefix("file://")
    if not text:
        raise CheckpointError("the path is empty; give a folder or a URL")
    return text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text))


def open_store(location: Location) -> Store:
    """The store for a folder or a URL. Nothing is touched yet."""
    text = _normalize(location)
    if "://" in text:
        raise CheckpointError(f"{printable(text)} is not a kind of storage that anyshard knows")
    return LocalStore(text)


def split_location(location: Location) -> tuple[str, str]:
    """A location's parent and last name. The name is empty at the top of a bucket or a disk."""
    text = _normalize(location)
    parent, _, name = text.rpartition("/")
    return (text, "") if parent.endswith(":/") or not name else (parent or "/", name)
