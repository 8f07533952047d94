"""Loads a checkpoint that `convert` made of a Hugging Face folder as that folder would load.

`convert` has no model, so it can neither ask transformers for the conversions nor dequantize.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from anyshard.engine.read.native import NativeSource
from anyshard.engine.read.source import Entry, Source, StateOutline
from anyshard.format.manifest import COPIED
from anyshard.format.names import unescape
from anyshard.interop.files import expecting
from anyshard.interop.tensors import LazyTensor
from anyshard.interop.translate import configs
from anyshard.interop.translate.fitting import Fit
from anyshard.interop.translate.outlines import gather_outlines
from anyshard.interop.translate.pretrained import NAME, PretrainedFolder
from anyshard.interop.translate.recast import Recast
from anyshard.interop.translate.weights import weights_of
from anyshard.ranks.team import Team
from anyshard.state.unique import first_given


def fitted(team: Team, source: Source, outline: Callable[[], StateOutline]) -> Source:
    """Collective: `source.fit`, which for such a checkpoint converts the weights."""
    if not (isinstance(source, NativeSource) and source.model_files == COPIED and source.weights):
        return source.fit(team, outline)
    result = Recast(source)
    result.modules = source.modules
    tensors = {key: LazyTensor.of_stored(s) for key, s in source.model_tensors(team).items()}
    stored = source.manifest.tensors
    for name, entry in stored.items():
        first = stored[entry.alias or name]
        if first.key in tensors or first.mapped:
            del result.entries[name]
        if entry.alias is not None and first.key in tensors:
            tensors.setdefault(unescape(name.partition("/")[2]), tensors[first.key])
    own = team.call(partial(configs.saved_config, source), "reading config.json")
    config = first_given(team, own, dict[str, Any]) or {}
    tree = {unescape(source.weights): tensors}
    folder = PretrainedFolder(NAME, tree, ordered=False, config=config, store=source.folder)
    with expecting(NAME, source.path):
        fit = Fit(folder, gather_outlines(team, outline()), source.path)
        weights = weights_of(fit.main, tensors, fit)
    for name, tensor in weights.tensors.items():
        tie = weights.ties.get(name)
        result.add(name, Entry(tensor.dtype, tensor.shape, "parameter", "torch", tie), tensor)
    return result
