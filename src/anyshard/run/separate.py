"""For trainers that save a model and its optimizer in separate calls, each to its own folder.

The masters go with the model. So the weights never disagree with them, and the two folders can be
loaded in either order.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from anyshard.engine.commit.catalog import step_of
from anyshard.errors import CheckpointError, printable
from anyshard.format.foreign import MODEL_INDEX
from anyshard.format.manifest import MANIFEST
from anyshard.run.teams import form_team, operation
from anyshard.state.separate import NamesOnly, WithMasters
from anyshard.state.unique import key_of
from anyshard.storage import Location, obstacle, open_store, read_metadata, split_location

_LABEL = "saved_by.txt"
_Place = tuple[int, int, list[str], bool]  # a group, a position in it, names, and if trainable


def model_state(model: Any) -> dict[str, Any]:
    """The state to save for a model. To load it, `{"model": model}` will do."""
    return {"model": WithMasters(model)}


def names_only(model: Any) -> NamesOnly:
    """What to put under "model" to load an optimizer, and leave its model as it is."""
    return NamesOnly(model, "model")


def optimizer_state(
    optimizer: Any,
    find_model: Callable[[], Any],
    whole: Sequence[Sequence[Hashable]] | None = None,
    timeout: float = 600,
) -> dict[str, Any]:
    """Collective: the state of an optimizer alone.

    Args:
        optimizer: The optimizer.
        find_model: Gives the model that names its parameters. If it raises, all ranks do.
        whole: For a load, if ranks have different parameters: the identities in each group before
            the model was divided. They show ties between stages, and give names to files that know
            parameters only by position.
        timeout: Seconds without progress after which every rank raises.
    """
    team = form_team(None, timeout)
    with operation(team, "name the optimizer's parameters"):
        model = names_only(find_model())
        if whole is not None:
            mine = _places(model, whole)  # the same on all ranks of a stage
            stages = team.all_gather_unique([key_of(mine).hex()], lambda _: mine, list[_Place])
            _join_stages(model, whole, [place for places in stages.values() for place in places])
    return {"model": model, "optimizer": optimizer}


def _places(model: NamesOnly, whole: Sequence[Sequence[Hashable]]) -> list[_Place]:
    return [
        (group, position, found[0], found[1].trainable)
        for group, identities in enumerate(whole)
        for position, identity in enumerate(identities)
        if (found := model.parameters.get(identity))
    ]


def _join_stages(
    model: NamesOnly, whole: Sequence[Sequence[Hashable]], places: list[_Place]
) -> None:
    """Give this rank's parameters the names that they have on other ranks too."""
    model.groups = [[("", False)] * len(identities) for identities in whole]
    for group, position, names, trainable in reversed(places):
        model.groups[group][position] = names[0], trainable
        if found := model.parameters.get(whole[group][position]):
            found[0].extend(name for name in names if name not in found[0])


def on_any_rank(flag: bool, timeout: float) -> bool:
    """Collective: whether it is true on any rank."""
    team = form_team(None, timeout)
    with operation(team, "load"):
        return team.any(flag)


def step_in(path: str) -> int:
    """The step of a folder named `checkpoint-<step>`. 0 for any other."""
    return step_of(split_location(path)[1]) or 0


def absolute(path: Location) -> str:
    """One spelling of a path or URL, which does not depend on the working directory."""
    return open_store(path).location


def checkpoint_at(path: Location, timeout: float) -> Location:
    """Collective: our checkpoint if `path` is its index, which lists no masters. Else `path`."""
    folder, name = split_location(path)
    if name != MODEL_INDEX:
        return path
    team = form_team(None, timeout)
    with operation(team, "load"):
        is_ours = MANIFEST in team.call(open_store(folder).list, f"listing {printable(folder)}")
        return folder if team.any(is_ours) else path


def write_file(path: Location, data: bytes) -> None:
    """Write or replace a small file atomically, and make the folders above it."""
    folder, name = split_location(path)
    open_store(folder).put(name, data)


def read_file(path: Location) -> bytes:
    folder, name = split_location(path)
    return read_metadata(open_store(folder), name)


def claim(path: Location, call: str, timeout: float) -> Mapping[str, bytes]:
    """Collective: the assets that mark a checkpoint as that of one `call`, such as "save_model".

    Raises if a file or another call's checkpoint is at `path`, since a save would replace it.
    """
    team, store = form_team(None, timeout), open_store(path)

    def check() -> None:
        where = printable(store.location)
        if problem := obstacle(store):
            raise CheckpointError(
                f"{printable(call)} makes a folder at {where}, but {problem}. Save to another "
                "path, or move that away"
            )
        try:
            other = read_metadata(store, _LABEL).decode(errors="replace").strip()
        except FileNotFoundError:
            return
        if other != call:
            raise CheckpointError(
                f"{where} holds what {printable(other)} saved, which {printable(call)} would "
                "replace. Give each its own folder"
            )

    with operation(team, call):
        if team.rank == 0:
            team.call(check, f"reading {store.location}")
    return {_LABEL: f"{call}\n".encode()}
