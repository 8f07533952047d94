"""What a format's module provides."""

from collections.abc import Callable
from typing import NamedTuple

from anyshard.interop.files import Folder
from anyshard.interop.source import ForeignSource
from anyshard.interop.writing.job import Job


class FormatWriter(NamedTuple):
    """One choice of `anyshard convert --to`.

    Attributes:
        name: As `--to` takes it.
        write: Writes the job's source into the job's folder. The file that readers start from
            comes last, since an object store shows each file at once.
        is_file: The result is one file, and not a folder.
        sharded: It honours `--max-shard-size`.
        needs_torch: `write` imports PyTorch. Nothing else in a format's module may.
    """

    name: str
    write: Callable[[Job], None]
    is_file: bool = False
    sharded: bool = False
    needs_torch: bool = False


class Format(NamedTuple):
    """Another tool's checkpoints: how to recognise, read and write them.

    A reader returns None for what is not of its format, so that the next one is asked. It raises
    for what is of its format but incomplete, lest a later reader take a part for the whole. It
    reads only metadata, runs no code from the files, and validates what it decodes (see
    `interop.files`).

    Attributes:
        name: The tool's, for messages.
        read_folder: Is asked when the user's path is a folder.
        read_file: Is asked when it is a file, with the folder and the file's name in it.
        stands_for_folder: Whether the path of a file with this name means its whole folder.
        writer: None if the format can only be read.
    """

    name: str
    read_folder: Callable[[Folder], ForeignSource | None] = lambda folder: None
    read_file: Callable[[Folder, str], ForeignSource | None] = lambda folder, name: None
    stands_for_folder: Callable[[str], bool] = lambda name: False
    writer: FormatWriter | None = None
