"""Top-level state values for trainers that save a model and its optimizer in separate calls."""

from collections.abc import Hashable
from typing import Any

from anyshard.engine.read.source import StateOutline
from anyshard.format.names import join
from anyshard.state.categories import front_end_of
from anyshard.state.frontend.modules import ModuleTensor


class WithMasters:
    """A module that is saved with its master weights, though its optimizer is not in the state."""

    def __init__(self, module: Any) -> None:
        self.module = module


class NamesOnly:
    """A module that is neither saved nor loaded, and only names its optimizer's parameters.

    Attributes:
        parameters: The names and the member of each parameter, by identity.
        groups: The optimizer's groups before the model was cut into stages, if they are known,
            in the form of `StateOutline.groups`.
    """

    def __init__(self, module: Any, key: str) -> None:
        self.parameters: dict[Hashable, tuple[list[str], ModuleTensor]] = {}
        self.groups: list[list[tuple[str, bool]]] | None = None
        self.shapes = {}
        for member in front_end_of(module).module(module, key).members:
            if member.is_parameter:
                member.master = None  # it is saved with the module
                names, _ = self.parameters.setdefault(member.identity, ([], member))
                names.append(join(key, member.path))
                self.shapes[names[-1]] = member.local.layout.shape

    def add_to(self, outline: StateOutline) -> StateOutline:
        groups = {name: self.groups or own for name, own in outline.groups.items()}
        return outline._replace(shapes={**outline.shapes, **self.shapes}, groups=groups)
