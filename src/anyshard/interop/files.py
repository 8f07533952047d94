"""Another tool's folder, and the small files in it: JSON and safetensors headers."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from typing import Any, TypeVar

import msgspec

from anyshard.engine.read.source import StoredShard
from anyshard.errors import CorruptCheckpointError, printable, some
from anyshard.format.dtypes import BY_TAG
from anyshard.format.header import decode_header, header_size
from anyshard.format.schema import check_size, damaged, is_inside, parse
from anyshard.layout import Box
from anyshard.ranks.team import Team
from anyshard.ranks.watchdog import share_out
from anyshard.storage import FileInfo, Reader, Store, locate, read_range

T = TypeVar("T")
R = TypeVar("R")


class _Header(msgspec.Struct):
    metadata: dict[str, Any] | None = msgspec.field(default=None, name="__metadata__")


@contextmanager
def opened(store: Store, path: str) -> Iterator[Reader]:
    """A file that the checkpoint needs, so that its absence or early end is damage."""
    try:
        with closing(store.open(path)) as reader:
            yield reader
    except FileNotFoundError:
        raise damaged(locate(store, path), "it is missing") from None
    except EOFError:
        raise damaged(locate(store, path), "it is cut short") from None


def read_small(store: Store, path: str) -> bytes:
    with opened(store, path) as reader:
        check_size(reader.size, locate(store, path))
        return read_range(reader, 0, reader.size)


def read_text(store: Store, path: str) -> str:
    """Text as an editor may have saved it: UTF-8 or UTF-16, with or without a BOM."""
    data = read_small(store, path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise damaged(locate(store, path), f"it is not UTF-8 text ({error})") from None


def read_json(store: Store, path: str, kind: type[T]) -> T:
    try:  # Python's dialect, since configs and training logs hold NaN and Infinity
        return msgspec.convert(json.loads(read_text(store, path)), kind)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise damaged(locate(store, path), f"it is not the JSON expected ({error})") from None


def read_header(store: Store, path: str) -> tuple[dict[str, StoredShard], dict[str, Any]]:
    """A safetensors file's tensors and metadata."""
    where = locate(store, path)
    with opened(store, path) as reader:
        size = header_size(read_range(reader, 0, min(8, reader.size)), reader.size, where)
        header = read_range(reader, 0, size)
        slots = decode_header(header, reader.size, where)
    tensors = {
        key: StoredShard(Box.whole(s.shape), BY_TAG[s.dtype].name, path, size + s.data_offsets[0])
        for key, s in slots.items()
    }
    return tensors, parse(header[8:], _Header, where).metadata or {}


def read_safetensors(store: Store, path: str) -> dict[str, StoredShard]:
    return read_header(store, path)[0]


@contextmanager
def expecting(tool: str, where: str) -> Iterator[None]:
    """Code in here may take a file's structure for granted."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        detail = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise damaged(where, f"it is not laid out as {tool} writes it: {detail}") from error


class Folder:
    """A checkpoint's folder or one within it. `path` gives names as the store knows them."""

    def __init__(self, team: Team, store: Store, prefix: str = "") -> None:
        self.team, self.store, self._prefix = team, store, prefix

    def path(self, name: str) -> str:
        if not is_inside(name):
            raise damaged(self.where(), f"it names a file outside its folder: {name}")
        return f"{self._prefix}/{name}" if self._prefix else name

    def where(self, name: str | None = None) -> str:
        return locate(self.store, self._prefix if name is None else self.path(name))

    def child(self, name: str) -> "Folder":
        return Folder(self.team, self.store, self.path(name))

    @cached_property
    def _items(self) -> dict[str, FileInfo]:
        return dict(sorted(self.store.list(self._prefix).items()))

    @cached_property
    def files(self) -> dict[str, int]:
        return {name: item.size for name, item in self._items.items() if not item.is_folder}

    @cached_property
    def folders(self) -> list[str]:
        return [name for name, item in self._items.items() if item.is_folder]

    def first(self, *names: str) -> str | None:
        return next((name for name in names if name in self.files), None)

    def json(self, name: str, kind: type[T]) -> T:
        return read_json(self.store, self.path(name), kind)

    def incomplete(self, tool: str, missing: Iterable[str]) -> CorruptCheckpointError:
        return CorruptCheckpointError(
            f"{printable(self.where())} is an incomplete {tool} checkpoint: it has "
            f"{some(self._items, 8) or 'nothing'}, but lacks {some(missing)}. Bring back what is "
            "missing, or use an older checkpoint"
        )

    def require(self, tool: str, names: Iterable[str]) -> None:
        paths = {name: self.path(name) for name in names}
        if missing := [name for name in paths if name not in self.files and "/" not in name]:
            raise self.incomplete(tool, missing)

    def each(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """`work` for every item, with as many reads in flight as the store is good for."""
        listed, results = list(items), {}

        def one(index: int) -> None:
            results[index] = work(listed[index])
            self.team.watchdog.tick()

        threads = self.store.readers if self.store.remote else 1
        if tasks := share_out(one, range(len(listed)), threads):
            self.team.run(tasks, f"reading {printable(self.where())}")
        return [results[index] for index in range(len(listed))]
