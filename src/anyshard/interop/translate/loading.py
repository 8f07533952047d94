"""Translates between Paddle and PyTorch for a live state, whose layers say what they need."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from anyshard.engine.read.source import Source
from anyshard.errors import log
from anyshard.format.foreign import CONFIG
from anyshard.format.names import top, unescape
from anyshard.interop.tensors import swapped
from anyshard.interop.translate import adam, configs, decoders, formers, modules
from anyshard.interop.translate.modules import SavedModule, Translation, saved_modules
from anyshard.layout import Shape
from anyshard.ranks.team import Team
from anyshard.state.categories import front_end_of
from anyshard.state.frontend.modules import ModuleTensor, ModuleView
from anyshard.state.restore.renaming import Rename, Renamer
from anyshard.state.tree import StateTree
from anyshard.state.unique import all_gather_named, all_gather_names, first_given

# By a class's module and name: whether its weight is transposed in the other framework.
_KNOWN_LAYERS = {
    re.compile(r"(torch|paddle)\.nn\..*:Linear"): True,
    re.compile(r"(torch|paddle)\.nn\..*:(Embedding|_ConvNd|LayerNorm)"): False,
    re.compile(r"paddle\.compat\..*:Linear"): False,
    re.compile(r"paddle\.distributed\..*:(Column|Row)(Sequence)?ParallelLinear"): True,
    re.compile(r"paddle\.distributed\..*:VocabParallelEmbedding"): False,
    re.compile(r"transformers\..*:Conv1D"): False,  # [in, out], as in Paddle
}
_CURE = (
    "Pass transpose=[...], with regular expressions for those of them that are to be "
    "transposed, or transpose=[] for none"
)


class _LiveTensor(NamedTuple):
    """What the ranks tell each other about a live parameter or buffer."""

    framework: str
    shape: Shape
    transposed: bool | None  # in the other framework; None if its layer is not known
    tied: bool


def _orientation(member: ModuleTensor) -> bool | None:
    if not member.path.endswith("weight"):
        return None
    for kind in type(member.owner).__mro__:
        for pattern, transposed in _KNOWN_LAYERS.items():
            if pattern.fullmatch(f"{kind.__module__}:{kind.__name__}"):
                return transposed
    return None


def _describe(member: ModuleTensor, live: StateTree) -> _LiveTensor:
    framework, tied = front_end_of(member.tensor).name, len(live.names[member.identity]) > 1
    return _LiveTensor(framework, member.local.layout.shape, _orientation(member), tied)


def _live_config(views: Iterable[ModuleView]) -> dict[str, Any]:
    texts = (view.export().files.get(CONFIG) for view in views)
    return configs.parse_config(next(filter(None, texts), b"{}"))


def cross(
    team: Team,
    source: Source,
    live: StateTree,
    rename: Rename,
    transpose: modules.Transpose,
    *,
    has_paddle: bool,
) -> Source:
    """Collective: the source as the live state's framework would have saved it.

    A Paddle checkpoint is also recast for a Paddle model that fuses other layers than it did.
    `has_paddle` says whether any rank's state has a Paddle layer.
    """
    rule = modules.transpose_rule(transpose)
    if not has_paddle and all(entry.origin != "paddle" for entry in source.entries.values()):
        return source
    firsts = (view.members[0] for views in live.modules.values() for view in views if view.members)
    in_paddle = any(front_end_of(member.tensor).name == "paddle" for member in firsts)
    saved = saved_modules(source).values()
    paths = [path for module in saved for path in module.tensors]
    fused = decoders.fusions([member.path for member in live.members.values()])
    native = in_paddle and all(module.framework == "paddle" for module in saved)
    if not team.any(bool(live.members) and not (native and fused == decoders.fusions(paths))):
        return source
    mine = {name: _describe(member, live) for name, member in live.members.items()}
    tensors = all_gather_named(team, mine, _LiveTensor)  # a pipeline stage knows only its own
    keys = set(all_gather_names(team, live.keys))
    return _Crossing(team, source, live, tensors, keys, Renamer(rename), rule).run(saved)


@dataclass
class _Crossing:
    """One translation. `tensors` and `keys` are those of all ranks, and `given` is the user's rule.

    `source` is replaced as each module is recast.
    """

    team: Team
    source: Source
    live: StateTree
    tensors: dict[str, _LiveTensor]
    keys: Collection[str]
    rename: Renamer
    given: modules.TransposeRule

    def __post_init__(self) -> None:
        self.to_paddle = any(tensor.framework == "paddle" for tensor in self.tensors.values())

    def _wanted(self, name: str) -> bool:
        return top(self.rename(name) or "") in self.keys

    def run(self, saved: Iterable[SavedModule]) -> Source:
        """Collective: the modules, and if any is the other framework's, the rest of the state."""
        wanted = [m for m in saved if self._wanted(f"{m.prefix}/{next(iter(m.tensors))}")]
        crossed = [self._module(module) for module in wanted]
        if not any(crossed):
            return self.source
        views = [view for views in self.live.optimizers.values() for view in views]
        betas = (g.settings["betas"] for v in views for g in v.groups() if "betas" in g.settings)
        mine = [float(beta) for beta in next(betas, ())]
        known = first_given(self.team, mine, list[float]) or []
        source = adam.translate_optimizers(
            self.team, self.source, self._wanted, to_paddle=self.to_paddle, betas=known
        )
        own = self.live.schedulers
        schedulers = all_gather_names(self.team, own)
        scheduled = any("schedule" in group.settings for view in views for group in view.groups())
        if not schedulers and self.team.any(scheduled) and self.team.rank == 0:
            log.warning(
                "the optimizer's learning rate schedule is not restored, since PyTorch's "
                "optimizers do not save theirs. Put the scheduler in the state, or step it yourself"
            )
        for name in schedulers:
            state = own[name][0].scheduler.state_dict() if name in own else {}
            adam.translate_schedule(self.team, source, name, state, sorted(self.tensors))
        return source

    def _config(self, prefix: str) -> dict[str, Any]:
        """Collective: the checkpoint's, or else the live model's. The checkpoint has only one."""
        if self.source.weights not in (None, prefix):
            if own := self._agreed(_live_config(self.live.modules.get(prefix, ()))):
                return own
        views = (view for views in self.live.modules.values() for view in views)
        return self._agreed(configs.saved_config(self.source) or _live_config(views))

    def _agreed(self, config: dict[str, Any]) -> dict[str, Any]:
        return first_given(self.team, config, dict[str, Any]) or {}

    def _module(self, module: SavedModule) -> bool:
        """Collective: recast a module. Returns whether it comes from the other framework.

        transformers' form is the common one. Tensors leave PaddleNLP's form for it, enter
        PaddleNLP's form from it, or do both in order to be fused otherwise.
        """
        prefix, from_paddle = module.prefix, module.framework == "paddle"
        ours = {n: t for n, t in self.tensors.items() if n.rpartition("/")[0] == prefix}
        theirs = {unescape(n.rpartition("/")[2]): t for n, t in (ours or self.tensors).items()}
        family, live_family = decoders.family_of(module.tensors), decoders.family_of(theirs)
        fuse = decoders.fusions(theirs)
        within_paddle = from_paddle and self.to_paddle
        fused_alike = fuse == decoders.fusions(module.tensors)
        if within_paddle and (not family or family != live_family or fused_alike):
            return False
        leaves = bool(from_paddle and family and (within_paddle or not live_family))
        enters = bool(self.to_paddle and live_family and (within_paddle or not family))
        if not (from_paddle or enters or (self.to_paddle and module.framework == "torch")):
            return False  # nothing says that it was the other framework's
        config = self._config(prefix) if leaves or enters else {}
        rule = (lambda *_: False) if within_paddle else self._transposes
        if leaves or not enters:
            known = Translation()
            if leaves and family:
                known = decoders.to_transformers(module, family, config)
            elif self.source.format == formers.TOOL and not self.to_paddle:
                known = formers.to_transformers(module, self._config(prefix))
            tensors = modules.complete(module, known, rule, _CURE)
            origin = "paddle" if self.to_paddle else "torch"
            self.source = modules.recast(self.team, self.source, tensors, origin)
            module = saved_modules(self.source)[prefix]
        if enters and live_family:
            head = theirs.get(decoders.HEAD)
            shapes = {path: tensor.shape for path, tensor in theirs.items()}
            tied = decoders.head_is_tied(shapes, live_family, head is None or head.tied)
            known = decoders.to_paddlenlp(module, live_family, config, tied, fuse)
            tensors = modules.complete(module, known, rule, _CURE)
            self.source = modules.recast(self.team, self.source, tensors, "paddle")
        return not within_paddle

    def _transposes(self, old: str, new: str, shape: Shape) -> bool | None:
        """Goes by the live layer's class, the user's patterns and the two shapes."""
        tensor = self.tensors.get(self.rename(new) or "")
        said = self.given(old, new, shape)
        if tensor is None:
            return bool(said)  # no live module has it
        square = shape[-1] == shape[-2]
        if tensor.transposed is not None and (square or said is None):
            return tensor.transposed
        return said if square else tensor.shape == swapped(shape)
