"""Runs the code with which torch modules save and load themselves.

A model that has any such code goes through its real `state_dict` and `load_state_dict`, so that
order, prefixes and metadata are torch's. What passes through unchanged is recognised, and is
written from the members' memory and read into it, as for any other model.

`detection` finds the code, `model` makes a wrapped or flattened model fit to run it, and `saving`
and `loading` run it. A load reads through `lazy_reads`, and keeps an `undo` log.
"""

from collections.abc import Callable

from anyshard.frameworks.torch import private
from anyshard.frameworks.torch.protocol import loading, saving
from anyshard.frameworks.torch.protocol.model import Model
from anyshard.state.frontend.modules import ModuleTensor
from anyshard.state.frontend.protocol import Loader, ModuleCode, SavedStateDict, StateDict


class TorchCode(ModuleCode):
    """The saving and loading code of a model in which the walk has found some."""

    def __init__(self, model: Model) -> None:
        self._model, self.saves = model, model.saves
        self.only_post_hooks = not (model.saves or model.reads_keys)

    def state_dict(self, select: Callable[[ModuleTensor], bool]) -> StateDict:
        return saving.state_dict(self._model, select)

    def loader(self, saved: SavedStateDict) -> Loader:
        return loading.TorchLoader(self._model, saved)

    def run_post_hooks(self) -> None:
        for module, code in self._model.coded:
            for hook in code.post_hooks:
                private.run_load_hook(hook, module)
