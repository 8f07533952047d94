"""Crossing into a live state, whose modules say which way round their matrices are."""

import json
import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

from anyshard.engine.read.source import Source
from anyshard.format.names import top, unescape
from anyshard.interop.translate import adam, configs, decoders
from anyshard.interop.translate.modules import (
    SavedModule,
    Transpose,
    complete,
    patterns_judge,
    recast,
    saved_modules,
)
from anyshard.interop.translate.recast import Recast, swapped
from anyshard.layout import Shape
from anyshard.state.frontend import ModuleTensor, ModuleView
from anyshard.state.restore.renaming import Rename, Renamer
from anyshard.state.tree import StateTree, front_end_of

log = logging.getLogger("anyshard")

# By the start of a class's module and its name: whether its weight is transposed in the other.
_KNOWN_LAYERS = {
    ("torch.nn.", "Linear"): True,
    ("paddle.nn.", "Linear"): True,
    ("paddle.compat.", "Linear"): False,
    **{
        ("paddle.distributed.", f"{cut}{kind}ParallelLinear"): True
        for cut in ("Column", "Row")
        for kind in ("", "Sequence")
    },
    ("paddle.distributed.", "VocabParallelEmbedding"): False,
    **{
        (package, name): False
        for package in ("torch.nn.", "paddle.nn.")
        for name in ("Embedding", "_ConvNd", "LayerNorm")
    },
    ("transformers.", "Conv1D"): False,  # [in, out], as in Paddle
}
_CURE = (
    "Pass transpose=[...], with regular expressions for those of them that are to be "
    "transposed, or transpose=[] for none"
)


class _Tensor(NamedTuple):
    framework: str
    shape: Shape
    transposed: bool | None
    tied: bool


def _orientation(member: ModuleTensor) -> bool | None:
    if not member.path.endswith("weight"):
        return None
    for kind in type(member.owner).__mro__:
        for (package, name), transposed in _KNOWN_LAYERS.items():
            if kind.__name__ == name and kind.__module__.startswith(package):
                return transposed
    return None


def _live_config(views: Iterable[ModuleView]) -> dict[str, Any]:
    texts = (view.export().files.get(configs.CONFIG) for view in views)
    return dict(json.loads(next(filter(None, texts), b"{}")))


def cross(
    source: Source, live: StateTree, rename: Rename = None, transpose: Transpose = None
) -> Source:
    """Collective: the source as the live state's framework would have saved it."""
    given, team = patterns_judge(transpose), source.files.team
    origins = {entry.origin for entry in source.entries.values()}
    firsts = (view.members[0] for views in live.modules.values() for view in views if view.members)
    in_paddle = any(front_end_of(member.tensor).name == "paddle" for member in firsts)
    if not team.any(in_paddle or ("paddle" in origins and bool(live.members))):
        return source
    modules = saved_modules(source)
    paths = [path for module in modules.values() for path in module.shapes]
    fused = decoders.fusions([member.path for member in live.members.values()])
    native = in_paddle and {m.framework for m in modules.values()} <= {"paddle"}
    if not team.any(bool(live.members) and not (native and fused == decoders.fusions(paths))):
        return source
    return _Crossing(source, live, Renamer(rename), given).run(modules)


class _Crossing:
    def __init__(self, source: Source, live: StateTree, rename: Renamer, given: Any) -> None:
        self.source, self.live, self.rename, self.given = source, live, rename, given
        self.team = source.files.team
        mine = {
            name: _Tensor(
                front_end_of(member.tensor).name,
                member.local.layout.shape,
                _orientation(member),
                len(live.names[member.identity]) > 1,
            )
            for name, member in live.members.items()
        }
        self.tensors = self.team.all_gather_dicts(
            mine, _Tensor
        )  # a pipeline stage knows only its own
        self.keys = set(self.team.all_gather_dicts(dict.fromkeys(live.keys, 0), int))
        self.to_paddle = any(tensor.framework == "paddle" for tensor in self.tensors.values())

    def _wanted(self, name: str) -> bool:
        return top(self.rename(name) or "") in self.keys

    def run(self, modules: dict[str, SavedModule]) -> Source:
        crossed = False
        for module in modules.values():
            if self._wanted(f"{module.prefix}/{next(iter(module.shapes))}"):
                crossed |= self._module(module)
        if not crossed:
            return self.source
        source = Recast(self.source)
        views = [view for views in self.live.optimizers.values() for view in views]
        betas = (g.settings["betas"] for v in views for g in v.groups() if "betas" in g.settings)
        mine = [float(beta) for beta in next(betas, ())]
        known = next(filter(None, self.team.all_gather(mine, list[float])), None)
        adam.translate_optimizers(source, self.to_paddle, self._wanted, known)
        own = self.live.schedulers
        schedulers = sorted(self.team.all_gather_dicts(dict.fromkeys(own, 0), int))
        scheduled = any("schedule" in group.settings for view in views for group in view.groups())
        if not schedulers and self.team.any(scheduled) and self.team.rank == 0:
            log.warning(
                "the optimizer's learning rate schedule is not restored, since PyTorch's "
                "optimizers do not save theirs. Put the scheduler in the state, or step it yourself"
            )
        for name in schedulers:
            state = own[name][0].scheduler.state_dict() if name in own else {}
            adam.translate_schedule(source, name, state, sorted(self.tensors))
        return source

    def _config(self, prefix: str) -> dict[str, Any]:
        """Collective: the checkpoint's, or else the live model's. The checkpoint has only one."""
        if self.source.weights not in (None, prefix):
            if own := self._agreed(_live_config(self.live.modules.get(prefix, ()))):
                return own
        views = (view for views in self.live.modules.values() for view in views)
        return self._agreed(configs.saved_config(self.source) or _live_config(views))

    def _agreed(self, config: dict[str, Any]) -> dict[str, Any]:
        return dict(self.team.all_gather_dicts({"": config} if config else {}, Any).get("", {}))

    def _module(self, module: SavedModule) -> bool:
        """Returns whether it comes from the other framework."""
        prefix, from_paddle = module.prefix, module.framework == "paddle"
        ours = {n: t for n, t in self.tensors.items() if n.rpartition("/")[0] == prefix}
        theirs = {unescape(n.rpartition("/")[2]): t for n, t in (ours or self.tensors).items()}
        family, live_family = decoders.family_of(module.shapes), decoders.family_of(theirs)
        fuse = decoders.fusions(theirs)
        refit = from_paddle and self.to_paddle
        if refit and (
            not family or family != live_family or fuse == decoders.fusions(module.shapes)
        ):
            return False
        opening = bool(from_paddle and family and (refit or not live_family))
        closing = bool(self.to_paddle and live_family and (refit or not family))
        if not (opening or closing or (from_paddle or module.framework == "torch")):
            return False  # nothing says that it was the other framework's
        if not (from_paddle or self.to_paddle):
            return False
        config = self._config(prefix) if opening or closing else {}
        judge = (lambda *_: False) if refit else self._judge
        if opening or not closing:
            known, body = {}, ("", "")
            if opening and family:
                tied = decoders.saved_tied(module.shapes, module.aliases, family, config)
                known = decoders.to_transformers(module.shapes, family, config, tied)
                body = f"{family}.", "model."
            origin = "paddle" if self.to_paddle else "torch"
            recipes = complete(module, known, body, judge, _CURE)
            self.source = recast(self.source, prefix, recipes, origin)
            module = saved_modules(self.source)[prefix]
        if closing and live_family:
            head = theirs.get(decoders.HEAD)
            shapes = {path: tensor.shape for path, tensor in theirs.items()}
            tied = decoders.head_is_tied(shapes, live_family, head is None or head.tied)
            known = decoders.to_paddlenlp(module.shapes, live_family, config, tied, fuse)
            recipes = complete(module, known, ("model.", f"{live_family}."), judge, _CURE)
            self.source = recast(self.source, prefix, recipes, "paddle")
        return not refit

    def _judge(self, old: str, new: str, shape: Shape) -> bool | None:
        tensor = self.tensors.get(self.rename(new) or "")
        said: bool | None = self.given and self.given(old, new, shape)
        if tensor is None:
            return bool(said)  # no live module has it
        square = shape[-1] == shape[-2]
        if tensor.transposed is not None and (square or said is None):
            return tensor.transposed
        return said if square else tensor.shape == swapped(shape)
