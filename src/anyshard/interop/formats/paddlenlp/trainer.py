"""What the Trainer leaves beside the tensors: arguments, progress and signs of completion."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from anyshard.interop.files import Folder, read_small
from anyshard.interop.formats.paddlenlp.families import NAME
from anyshard.interop.pickles.unpickle import Record, records, unpickle

_SIGNAL = re.compile(r"\.(model|optimizer|master)_weight\.done\.(\d{1,7})")


class _Inert(Mapping[str, Callable[..., Record]]):
    """Scripts subclass the arguments, so any class may appear. None is imported."""

    def __getitem__(self, name: str) -> Callable[..., Record]:
        if name.partition(".")[0] in ("builtins", "collections", "numpy", "_codecs"):
            raise KeyError(name)
        return records(name)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def __len__(self) -> int:
        return 0

    def __bool__(self) -> bool:
        return True


def read_pickle(folder: Folder, name: str) -> Any:
    if name not in folder.files:
        return None
    return unpickle(read_small(folder.store, folder.path(name)), folder.where(name), _Inert())


def read_arguments(folder: Folder) -> dict[str, Any]:
    found = read_pickle(folder, "training_args.bin")
    return {} if found is None else dict(found.state)


def read_step(folder: Folder) -> int:
    if "trainer_state.json" not in folder.files:
        named = re.search(r"checkpoint-(\d{1,18})/?$", folder.where())
        return int(named[1]) if named else 0
    return int(folder.json("trainer_state.json", dict[str, Any])["global_step"])


def options(arguments: Mapping[str, Any]) -> list[str]:
    given = arguments.get("unified_checkpoint_config") or []
    return re.split(r"[ ,]+", given) if isinstance(given, str) else list(given)


def require_finished(folder: Folder, arguments: Mapping[str, Any], has_masters: bool) -> None:
    """Each rank of an asynchronous save leaves a sign for each family that it has written.

    Signs that were sent to another folder are out of reach. Then the files' sizes must do.
    """
    signs = [found for name in folder.files if (found := _SIGNAL.fullmatch(name))]
    saving = read_pickle(folder, ".saving_info") or {}
    sizes = [re.fullmatch(r"rng_state_(\d{1,7})\.pth", name) for name in folder.files]
    degrees = [arguments.get(f"{kind}_parallel_degree", 1) for kind in ("data", "sharding")]
    world = max(
        int(saving.get("world_size", 1)),
        *(int(degree) for degree in degrees),
        *(int(size[1]) for size in sizes if size),
        *(int(sign[2]) + 1 for sign in signs),
    )
    here = arguments.get("output_signal_dir") in (None, arguments.get("output_dir"))
    asynchronous = "async_save" in options(arguments) and world > 1  # one rank saves at once
    if not (signs or (asynchronous and here)):
        return
    skips = "skip_save_model_weight" in options(arguments) or saving.get("skip_save_model_weight")
    kinds = {sign[1] for sign in signs} - {"master"} | (set() if skips else {"model"})
    if any(name.startswith("optimizer") for name in folder.files) or (
        arguments and not arguments.get("ignore_save_lr_and_optim")
    ):
        kinds |= {"optimizer"} | ({"master"} if has_masters and not skips else set())
    folder.require(
        f"(its asynchronous save never finished) {NAME}",
        (f".{kind}_weight.done.{rank}" for kind in sorted(kinds) for rank in range(world)),
    )
