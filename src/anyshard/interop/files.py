"""Another tool's folder, and the checks on what is read from it.

A reader validates what it has decoded before it relies on it: with `msgspec.convert` for a whole
structure, or with the helpers here for one item. `expecting` reports a failed check as damage.
Any other exception in a reader is a bug of ours, and is left to show as one.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import cached_property
from typing import Annotated, Any, TypeVar

import msgspec

from anyshard.errors import CorruptCheckpointError, printable, some
from anyshard.format.schema import check_size, damaged, is_inside
from anyshard.interop.pickles.refused import Refused
from anyshard.ranks.team import Team
from anyshard.ranks.watchdog import worker_tasks
from anyshard.storage import FileInfo, Reader, Store, locate, read_range

T = TypeVar("T")
R = TypeVar("R")

# Small enough for sums of them to fit in 64 bits.
Bounded = Annotated[int, msgspec.Meta(ge=0, lt=1 << 48)]
BoundedShape = Annotated[tuple[Bounded, ...], msgspec.Meta(max_length=32)]


class MalformedError(ValueError):
    """A file's contents are not as its tool writes them. `expecting` adds which file and tool."""


@contextmanager
def expecting(tool: str, where: str) -> Iterator[None]:
    """Reports the checks that fail in here as damage to `where`."""
    try:
        yield
    except (MalformedError, msgspec.ValidationError) as error:
        raise damaged(where, f"it is not laid out as {tool} writes it: {error}") from error


def required(mapping: object, key: object, kind: type = object) -> Any:
    """`mapping[key]`, which a file must have, and as an instance of `kind`."""
    if not isinstance(mapping, dict) or key not in mapping:
        raise MalformedError(f"it lacks {key!r}")
    if not isinstance(mapping[key], kind):
        if isinstance(mapping[key], Refused):
            raise mapping[key].error
        raise MalformedError(f"its {key!r} is a {type(mapping[key]).__name__}")
    return mapping[key]


def number(kind: Callable[[Any], T], value: object) -> T:
    """`int` or `float` of a value in a file, which may be one of NumPy's, or text."""
    try:
        return kind(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise MalformedError(str(error)) from None


def paired(left: Collection[T], right: Collection[R], what: str) -> Iterator[tuple[T, R]]:
    """Zips two lists from a file that must be equally long."""
    if len(left) != len(right):
        raise MalformedError(f"{what} differ in number: {len(left)} and {len(right)}")
    return zip(left, right, strict=True)


def parse_json(data: bytes | str, kind: type[T], where: str) -> T:
    """JSON in Python's dialect, since configs and training logs hold NaN and Infinity."""
    try:
        return msgspec.convert(json.loads(data), kind)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise damaged(where, f"it is not the JSON expected ({error})") from None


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


def read_at(store: Store, path: str, offset: int, size: int) -> bytes:
    with opened(store, path) as reader:
        return read_range(reader, offset, size)


def has_file(store: Store, name: str) -> bool:
    """Whether there is such a file, also in a folder that this user may not list."""
    try:
        item = store.list(brief=True).get(name)
    except PermissionError:
        return _opens(store, name)
    return item is not None and not item.is_folder


def _opens(store: Store, path: str) -> bool:
    try:
        store.open(path).close()
    except FileNotFoundError:
        return False
    except PermissionError:
        if store.remote:  # S3 says this of an absent object, to those who may not list
            return False
        raise
    return True


def _version(item: FileInfo | None) -> object:
    return item and (item.size, item.modified or item.stamp)


def _is_litter(name: str) -> bool:
    """Whether a file system or a desktop put it in a folder, and not a checkpoint's writer."""
    return name.startswith("._") or name in (".DS_Store", "lost+found", "__MACOSX")


class Folder:
    """A checkpoint's folder or one within it, listed once.

    Nothing here is collective: the team only lends its threads and its watchdog.
    """

    def __init__(self, team: Team, store: Store, prefix: str = "") -> None:
        self.team, self.store, self._prefix = team, store, prefix
        # Both are shared with the folders within this one.
        self._listings: dict[str, dict[str, FileInfo]] = {}  # by prefix
        self.used: set[str] = set()  # the paths given to `open`

    def path(self, name: str) -> str:
        """A file's name as the store knows it."""
        if not is_inside(name):
            raise damaged(self.where(), f"it names a file outside its folder: {name}")
        return f"{self._prefix}/{name}" if self._prefix else name

    def where(self, name: str | None = None) -> str:
        """The full location of the folder, or of a file in it, for messages."""
        return locate(self.store, self._prefix if name is None else self.path(name))

    def child(self, name: str) -> "Folder":
        child = Folder(self.team, self.store, self.path(name))
        child._listings, child.used = self._listings, self.used
        return child

    def has_changed(self) -> bool:
        """Whether a file that was `used` has been deleted or rewritten since it was listed."""
        used = [path.rpartition("/") for path in list(self.used)]
        now = {p: self.store.list(p) for p in self._listings.keys() & {p for p, _, _ in used}}
        return any(
            _version(self._listings[prefix].get(name)) != _version(now[prefix].get(name))
            for prefix, _, name in used
            if prefix in now
        )

    @cached_property
    def _items(self) -> dict[str, FileInfo]:
        items = self.store.list(self._prefix)
        self._listings.setdefault(self._prefix, items)
        return {name: items[name] for name in sorted(items) if not _is_litter(name)}

    @cached_property
    def files(self) -> dict[str, int]:
        """Their sizes, by name."""
        return {name: item.size for name, item in self._items.items() if not item.is_folder}

    @cached_property
    def folders(self) -> list[str]:
        return [name for name, item in self._items.items() if item.is_folder]

    def has(self, name: str) -> bool:
        """Whether the file is there. Unlike `files`, it needs no permission to list the folder."""
        try:
            return name in self.files
        except PermissionError:
            return _opens(self.store, self.path(name))

    def size(self, name: str) -> int:
        """That of a file that the checkpoint needs, here or in a folder within."""
        if name in self.files:
            return self.files[name]
        with opened(self.store, self.path(name)) as reader:
            return reader.size

    def first(self, *names: str) -> str | None:
        return next((name for name in names if name in self.files), None)

    def matching(self, pattern: re.Pattern[str] | str) -> list[re.Match[str]]:
        return [found for name in self.files if (found := re.fullmatch(pattern, name))]

    def open(self, name: str) -> AbstractContextManager[Reader]:
        """A file of tensors, whose bytes will be read later by what is learnt of it now."""
        with suppress(PermissionError):
            self._items  # noqa: B018  # listed before it is read, for `has_changed`
        self.used.add(self.path(name))
        return opened(self.store, self.path(name))

    def read(self, name: str) -> bytes:
        """A whole file that ought to be small."""
        with opened(self.store, self.path(name)) as reader:
            check_size(reader.size, self.where(name))
            return read_range(reader, 0, reader.size)

    def text(self, name: str) -> str:
        """Text as an editor or a shell may have saved it: UTF-8 or UTF-16, with a BOM or none."""
        data = self.read(name)
        try:
            return data.decode(json.detect_encoding(data))
        except UnicodeError as error:
            raise damaged(self.where(name), f"it is not UTF-8 text ({error})") from None

    def json(self, name: str, kind: type[T]) -> T:
        return parse_json(self.read(name), kind, self.where(name))

    def incomplete(self, tool: str, missing: Iterable[str]) -> CorruptCheckpointError:
        return CorruptCheckpointError(
            f"{printable(self.where())} is an incomplete {tool} checkpoint: it has "
            f"{some(self._items, 8) or 'nothing'}, but lacks {some(missing)}. Bring back what is "
            "missing, or use an older checkpoint"
        )

    def require(self, tool: str, names: Iterable[str]) -> None:
        """Raise unless the files are there. Those in subfolders are checked when opened."""
        paths = {name: self.path(name) for name in names}
        if missing := [name for name in paths if "/" not in name and not self.has(name)]:
            raise self.incomplete(tool, missing)

    def each(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """`work` for every item, with as many reads in flight as the store is good for."""
        listed, results = list(items), {}

        def one(index: int) -> None:
            results[index] = work(listed[index])
            self.team.watchdog.tick()

        threads = self.store.readers if self.store.remote else 1
        if tasks := worker_tasks(one, range(len(listed)), threads):
            self.team.run(tasks, f"reading {printable(self.where())}")
        return [results[index] for index in range(len(listed))]
