"""A Hugging Face folder's tensors, as `from_pretrained` would give them to the live model."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec import msgpack

from anyshard.errors import log, printable, some
from anyshard.format.names import join, unescape
from anyshard.format.schema import digest
from anyshard.interop.assembling import assembled
from anyshard.interop.contents import ForeignState
from anyshard.interop.tensors import LazyTensor
from anyshard.interop.translate import quantized
from anyshard.interop.translate.fitting import Fit
from anyshard.layout import Assembly, Shape
from anyshard.ranks.team import Team
from anyshard.state.frontend.pretrained import Conversion
from anyshard.state.packing import PackedList, PartPool
from anyshard.state.tree import StateTree
from anyshard.state.unique import all_gather_named
from anyshard.storage import Store

NAME = "Hugging Face"

Tensors = dict[str, Any]  # by path; all but extra state are lazy tensors
ByTable = Callable[[Tensors], Tensors]

_NARROWEST = "bool"  # a tensor without elements fits any dtype


@dataclass(kw_only=True)
class PretrainedFolder(ForeignState):
    """The contents of a folder whose weights are in a file that `from_pretrained` reads."""

    store: Store

    @property
    def is_saved_form(self) -> bool:
        """Whether `save_pretrained` wrote the files. Other tools put plain state dicts in them."""
        return "model_type" in self.config and self.format.startswith(NAME)


class _PackedConversion(NamedTuple):
    """One stage's prefix and `Conversion`, as they travel."""

    prefix: str
    tensors: PackedList
    ignored: PackedList
    other_heads: PackedList
    optional: PackedList


class LiveModels:
    """This rank's modules during one load, and what asking their library has found out.

    Attributes:
        optional: The live names that the folder need not have.
        left_out: The folder's entries that were dropped as another head's.
    """

    def __init__(self, team: Team, tree: StateTree) -> None:
        self.team, self._tree = team, tree
        self.optional: set[str] = set()
        self.left_out: list[str] = []

    def convert(
        self, key: str, saved: Mapping[str, Shape], live: Mapping[str, Shape]
    ) -> tuple[str, Conversion] | None:
        """Collective: the prefix and all stages' conversion, if the model is transformers'."""
        stages, pool = {}, PartPool()
        for view in self._tree.modules.get(key, ()):
            if (model := view.pretrained()) is not None:
                paths = [member.path for member in view.members]
                stages[digest(msgpack.encode(paths))] = model, set(paths)

        def convert(stage: str) -> _PackedConversion:
            model, own = stages[stage]
            conversion = model.convert(saved, live, own)
            return _PackedConversion(
                prefix=model.prefix,
                tensors=pool.pack(conversion.tensors.items()),
                ignored=pool.pack_names(conversion.ignored),
                other_heads=pool.pack_names(conversion.other_heads),
                optional=pool.pack_names(conversion.optional),
            )

        found = list(self.team.all_gather_unique(stages, convert, _PackedConversion).values())
        if not found:
            return None
        pool.all_gather(self.team)
        return found[0].prefix, _merged(found, pool)

    def dtypes(self) -> dict[str, str]:
        """Collective: those of all ranks' tensors, by name."""
        mine = {name: member.local.dtype for name, member in self._tree.members.items()}
        return all_gather_named(self.team, mine, str)


def as_loaded(prefix: str, saved: Tensors, fit: Fit, by_table: ByTable) -> Tensors:
    """Collective: a folder's tensors for the live state, dequantized and converted.

    `by_table` translates them as `open` does, without transformers.
    """
    return _FolderTranslation(prefix, fit, by_table).run(saved)


class _FolderTranslation:
    """Translates the weights of one folder. `key` is the name of the live module that gets them."""

    def __init__(self, prefix: str, fit: Fit, by_table: ByTable) -> None:
        assert isinstance(fit.contents, PretrainedFolder) and fit.live is not None
        self.prefix, self.fit, self.by_table = prefix, fit, by_table
        self.folder, self.live = fit.contents, fit.live
        self.models: LiveModels = fit.live.models
        self.key = (self.live_name("@") or "").rpartition("/")[0]

    def live_name(self, path: str) -> str | None:
        name = join(self.prefix, path)
        return name if self.fit.rename is None else self.fit.rename(name)

    def fitting(self, paths: Iterable[str]) -> int:
        """How many of them the live state has."""
        return sum(self.live_name(path) in self.live.shapes for path in paths)

    def run(self, saved: Tensors) -> Tensors:
        """Collective."""
        config, where = self.folder.config, self.fit.where
        if self.key not in self.live.modules:
            return self.by_table(saved)
        if not quantized.is_quantized(config, saved):
            return self.converted(saved)
        dtypes = self.models.dtypes()

        def live_dtype(path: str) -> str | None:
            return dtypes.get(self.live_name(path) or "")

        if quantized.is_kept(table := self.by_table(saved), live_dtype):
            return table
        tensors = self.converted(quantized.dequantized(saved, config, self.folder.store, where))
        quantized.set_dtypes(tensors, live_dtype, where)
        return tensors

    def converted(self, saved: Tensors) -> Tensors:
        """Collective: as transformers converts them, if the live model is one of its own."""
        names = ((name.rpartition("/"), shape) for name, shape in self.live.shapes.items())
        live = {unescape(path): shape for (key, _, path), shape in names if key == self.key}
        shapes = {name: t.shape for name, t in saved.items() if isinstance(t, LazyTensor)}
        found, table = self.models.convert(self.key, shapes, live), self.by_table(saved)
        if found is None:
            return table
        inner, conversion = found
        tensors = _applied(conversion, saved)
        bare = {path.removeprefix(inner): value for path, value in tensors.items()}
        if self.fit.rename is not None:  # it may be what adds the prefix
            tensors = max(bare, tensors, key=self.fitting)
        used = {key for tensor in conversion.tensors.values() for key in tensor.sources}
        if not self.folder.is_saved_form and all(self.fitting([key]) for key in used):
            whole = {id(tensor) for tensor in saved.values()}  # a state dict may still lack a tie
            tensors = {path: t for path, t in tensors.items() if id(t) in whole or path in saved}
            tensors |= saved
        elif self.prefers_names_of(table, tensors):
            tensors = self.with_names_of(table, bare | tensors)
        self.models.optional = {join(self.key, path) for path in conversion.optional}
        return self.without_spare(tensors, conversion)

    def prefers_names_of(self, table: Tensors, converted: Tensors) -> bool:
        """Whether the names that `open` shows fit better, or as well with the user's `rename`."""
        fit, table_fit = self.fitting(converted), self.fitting(table)
        if self.fit.rename is not None:
            return len(table) - table_fit <= len(converted) - fit
        return table_fit > fit

    def with_names_of(self, table: Tensors, converted: Tensors) -> Tensors:
        """The table never overrules transformers on a tensor's values, and loses no tie."""
        tensors = {path: converted.get(path, tensor) for path, tensor in table.items()}
        given = set(map(self.live_name, tensors))
        loaded = {
            id(converted[path]) for path in table if path in converted and self.fitting([path])
        }
        for path, tensor in converted.items():
            if id(tensor) in loaded and self.fitting([path]) and self.live_name(path) not in given:
                tensors[path] = tensor
        return tensors

    def without_spare(self, tensors: Tensors, conversion: Conversion) -> Tensors:
        """Drops what `from_pretrained` has no use for, unless `rename` has dealt with it."""
        names = {
            path: self.live_name(path) for path in (*conversion.ignored, *conversion.other_heads)
        }
        spare = {p: n for p, n in names.items() if p in tensors and n and n not in self.live.shapes}
        heads = sorted({spare[path] for path in conversion.other_heads if path in spare})
        if heads and self.models.team.rank == 0:
            log.warning(
                "%s has %d tensors of another head than the model's, which are left out: %s",
                printable(self.fit.where),
                len(heads),
                some(heads),
            )
        self.models.left_out = heads
        return {path: value for path, value in tensors.items() if path not in spare}


def _merged(stages: list[_PackedConversion], pool: PartPool) -> Conversion:
    def names(lists: Iterable[PackedList]) -> list[str]:
        return list(dict.fromkeys(name for packed in lists for name in pool.unpack_names(packed)))

    return Conversion(
        tensors=dict(item for stage in stages for item in pool.unpack(stage.tensors, Assembly)),
        ignored=names(stage.ignored for stage in stages),
        other_heads=names(stage.other_heads for stage in stages),
        optional=names(stage.optional for stage in stages),
    )


def _applied(conversion: Conversion, saved: Tensors) -> Tensors:
    """The converted tensors, and under their own names those that nothing is made of.

    They keep the order of the file, which tells an optimizer's parameters apart.
    """
    made: dict[Assembly, LazyTensor] = {}  # what is made alike stays tied
    outputs: dict[str, Tensors] = defaultdict(dict)  # by their first source
    used, empty = set[str](), {}
    for path, assembly in conversion.tensors.items():
        if not (sources := assembly.sources):
            empty[path] = LazyTensor(_NARROWEST, assembly.shape, [])
            continue
        if assembly not in made:
            made[assembly] = assembled(assembly, saved)
        used.update(sources)
        outputs[sources[0]][path] = made[assembly]
    tensors: Tensors = {}
    for key, value in saved.items():
        if key not in used:
            tensors.setdefault(key, value)
        tensors |= outputs.get(key, {})
    return tensors | {path: tensor for path, tensor in empty.items() if path not in tensors}
