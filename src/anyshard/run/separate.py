"""For trainers that save a model and its optimizer in separate calls, each to its own folder.

The masters go with the model. So the weights never disagree with them, and the two folders can be
loaded in either order.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from anyshard.engine.commit.catalog import step_of
from anyshard.errors import CheckpointError, printable
from anyshard.run.teams import form_team, operation
from anyshard.state.separate import NamesOnly, WithMasters
from anyshard.storage import open_store, split_location
from anyshard.storage.base import read_metadata

_LABEL = "saved_by.txt"
_Place = tuple[int, int, list[str], bool]  # a group, a position in it, names, and if trainable


def model_state(model: Any) -> dict[str, Any]:
    """The state to save for a model. To load it, `{"model": model}` will do."""
    return {"model": WithMasters(model)}


def optimizer_state(
    optimizer: Any, find_model: Callable[[], Any], whole: Sequence[Sequence[Hashable]] | None = None
) -> dict[str, Any]:
    """Collective: the state of an optimizer alone.

    Args:
        optimizer: The optimizer.
        find_model: Gives the model that names its parameters. If it raises, all ranks do.
        whole: For a load, if ranks have different parameters: the identities in each group before
            the model was divided. They show ties between stages, and give names to files that know
            parameters only by position.
    """
    team = form_team()
    with operation(team, "name the optimizer's parameters"):
        model = NamesOnly(find_model(), "model")
        if whole is not None:
            everyone = team.all_gather(_places(model, whole), list[_Place])
            _join_stages(model, whole, [place for places in everyone for place in places])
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


def on_any_rank(flag: bool) -> bool:
    """Collective: whether it is true on any rank."""
    team = form_team()
    with operation(team, "load"):
        return team.any(flag)


def step_in(path: str) -> int:
    """The step of a folder named `checkpoint-<step>`. 0 for any other."""
    return step_of(split_location(path)[1]) or 0


def claim(path: str, call: str) -> Mapping[str, bytes]:
    """Collective: the assets that mark a checkpoint as that of one `call`, such as "save_model".

    Raises if another call's checkpoint is at `path`, since a save would replace it.
    """
    team, store = form_team(), open_store(path)

    def previous() -> str:
        try:
            return read_metadata(store, _LABEL).decode(errors="replace").strip()
        except (FileNotFoundError, NotADirectoryError):
            return call

    with operation(team, call):
        if team.rank == 0 and (other := team.call(previous, f"reading {store.location}")) != call:
            raise CheckpointError(
                f"{printable(path)} holds what {printable(other)} saved, which {printable(call)} "
                "would replace. Give each its own folder"
            )
    return {_LABEL: f"{call}\n".encode()}
