"""What the Trainer leaves beside the tensors: arguments, progress and signs of completion."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import msgspec

from anyshard.format.foreign import TRAINER_STATE
from anyshard.interop.files import Folder, number, required
from anyshard.interop.formats.paddlenlp.files import AXES, NAME
from anyshard.interop.pickles.unpickle import Instance, stand_ins, unpickle

PICKLED_STATE = "trainer_state.bin"  # what PaddleFormers has in place of the JSON file

_SIGNAL = re.compile(r"\.(model|optimizer|master)_weight\.done\.(\d{1,7})")


class _AnyClass(dict[str, object]):
    """Lets a pickle name any class, since scripts subclass the arguments. None is imported."""

    def __contains__(self, name: object) -> bool:
        return str(name).partition(".")[0] not in ("builtins", "collections", "numpy", "_codecs")

    def __missing__(self, name: str) -> object:
        return stand_ins(name)[name]


def read_pickle(folder: Folder, name: str) -> Any:
    if name not in folder.files:
        return None
    return unpickle(folder.read(name), folder.where(name), _AnyClass())


def read_arguments(folder: Folder) -> dict[str, Any]:
    found = read_pickle(folder, "training_args.bin")
    if found is None:
        return {}
    return msgspec.convert(found.state if isinstance(found, Instance) else None, dict)


def degrees(arguments: Mapping[str, Any]) -> dict[str, int]:
    """The number of ranks along each axis."""
    return {tag: _count(arguments.get(f"{axis}_parallel_degree")) for tag, axis in AXES.items()}


def _count(ranks: object) -> int:
    return int(msgspec.convert(number(int, ranks or 1), Annotated[int, msgspec.Meta(le=10**7)]))


def read_step(folder: Folder) -> int:
    if (state := read_pickle(folder, PICKLED_STATE)) is not None:
        fields = state.state if isinstance(state, Instance) else state
        return number(int, required(fields, "global_step"))
    if TRAINER_STATE not in folder.files:
        named = re.search(r"checkpoint-(\d{1,18})/?$", folder.where())
        return int(named[1]) if named else 0
    return number(int, required(folder.json(TRAINER_STATE, dict[str, Any]), "global_step"))


def _options(arguments: Mapping[str, Any]) -> list[str]:
    key = "unified_checkpoint_config"
    given = required(arguments, key, Iterable) if arguments.get(key) else []
    return re.split(r"[ ,]+", given) if isinstance(given, str) else list(given)


def require_finished(folder: Folder, arguments: Mapping[str, Any]) -> None:
    """Each rank of an asynchronous save leaves a sign for each family that it has written.

    Signs that were sent to another folder are out of reach. Then the files' sizes must do.
    """
    signs = folder.matching(_SIGNAL)
    saving = msgspec.convert(read_pickle(folder, ".saving_info") or {}, dict)
    world = max(
        _count(saving.get("world_size")),
        *(degrees(arguments)[tag] for tag in ("moe", "shard")),
        *(int(size[1]) for size in folder.matching(r"rng_state_(\d{1,7})\.pth")),
        *(int(sign[2]) + 1 for sign in signs),
    )
    here = arguments.get("output_signal_dir") in (None, arguments.get("output_dir"))
    asynchronous = "async_save" in _options(arguments) and world > 1  # one rank saves at once
    if not (signs or (asynchronous and here)):
        return
    skips = "skip_save_model_weight" in _options(arguments) or saving.get("skip_save_model_weight")
    kinds = {sign[1] for sign in signs} - {"master"} | (set() if skips else {"model"})
    saves_optimizer = bool(arguments) and not arguments.get("ignore_save_lr_and_optim")
    if saves_optimizer or folder.matching("optimizer.*"):
        kinds.add("optimizer")
        if not skips and folder.matching("master_weights.*"):
            kinds.add("master")
    folder.require(
        f"(its asynchronous save never finished) {NAME}",
        (f".{kind}_weight.done.{rank}" for kind in sorted(kinds) for rank in range(world)),
    )
