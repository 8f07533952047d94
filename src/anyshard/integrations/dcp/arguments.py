"""Turns DCP's writers, readers and planners into a path and a few flags, or refuses them."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter

from anyshard.errors import CheckpointError, printable
from anyshard.integrations.dcp.reader import Reader

PathLike = str | os.PathLike[str]


class Destination(NamedTuple):
    """Where a save goes, and whether it may replace a checkpoint there."""

    path: PathLike
    overwrite: bool


def check_state(state_dict: object) -> None:
    if not isinstance(state_dict, Mapping):
        kind = type(state_dict).__name__
        raise CheckpointError(f"`state_dict` must be a dict such as {{'model': model}}, not {kind}")


def destination(checkpoint_id: PathLike | None, writer: Any, planner: object) -> Destination:
    """The default planner's options only say how DCP arranges its files, so all are accepted."""
    if planner is not None:
        _require_plain("planner", planner, DefaultSavePlanner)
    if writer is not None:
        _require_plain("storage_writer", writer, FileSystemWriter)
        if writer.transforms.extensions:
            names = ", ".join(type(one).__name__ for one in writer.transforms.extensions)
            raise CheckpointError(
                f"anyshard writes its own format, so it cannot apply the writer's extension "
                f"{printable(names)}. Leave `_extensions` out"
            )
    return Destination(_path(checkpoint_id, writer), writer is None or writer.overwrite)


def path_to_read(checkpoint_id: PathLike | None, reader: Any) -> PathLike:
    if reader is not None and type(reader) is not Reader:
        _require_plain("storage_reader", reader, FileSystemReader)
    return _path(checkpoint_id, reader)


def checked_load_planner(planner: Any) -> DefaultLoadPlanner:
    checked: DefaultLoadPlanner = DefaultLoadPlanner() if planner is None else planner
    _require_plain("planner", checked, DefaultLoadPlanner)
    return checked


def _path(checkpoint_id: PathLike | None, storage: Any) -> PathLike:
    if storage is None:
        if not checkpoint_id:
            raise RuntimeError(  # as DCP does
                "`checkpoint_id` must be specified if there is no storage_reader or storage_writer"
            )
        return checkpoint_id
    if checkpoint_id:
        storage.reset(checkpoint_id)
    # Not `storage.path` alone, which spoils the slashes of a URL.
    path: PathLike = checkpoint_id or storage.path
    return path


def _require_plain(argument: str, value: object, plain: type) -> None:
    """A subclass is refused too, since none of its methods would be called."""
    if (kind := type(value)) is not plain:
        cure = "none" if argument == "planner" else "a path or a URL as `checkpoint_id`"
        raise CheckpointError(
            f"anyshard plans and stores by itself, so it cannot use a {printable(kind.__name__)} "
            f"as `{argument}`. Pass a plain {plain.__name__}, or {cure}; or make this call with "
            "torch.distributed.checkpoint"
        )
