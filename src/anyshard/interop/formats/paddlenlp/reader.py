"""Reads a unified checkpoint, under the names that ours of the same Paddle state would have."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec

from anyshard.engine.read.source import ShardQuery, StateOutline, StoredShard
from anyshard.errors import StateMismatchError, printable, some
from anyshard.format import values
from anyshard.format.manifest import Role
from anyshard.format.names import join, master_name, top
from anyshard.interop.files import Folder, MalformedError, expecting, paired
from anyshard.interop.formats.paddlenlp import files, quantized, records, trainer
from anyshard.interop.formats.paddlenlp.experts import Experts
from anyshard.interop.formats.paddlenlp.files import NAME, Tensors
from anyshard.interop.source import ForeignSource
from anyshard.interop.tensors import LazyTensor, concat
from anyshard.interop.translate.fitting import merged
from anyshard.layout import Shape
from anyshard.ranks.team import Team
from anyshard.state.fused import parts_cut_apart


def read_folder(folder: Folder) -> ForeignSource | None:
    return _read(folder) if files.is_unified(folder) else None


def _read(folder: Folder, live: Sequence[StateOutline] = ()) -> ForeignSource:
    with expecting(NAME, folder.where()):
        step, arguments = trainer.read_step(folder), trainer.read_arguments(folder)
        trainer.require_finished(folder, arguments)
        parallel = bool(arguments.get("use_expert_parallel")) if arguments else None
        saved = files.read_all(folder, trainer.degrees(arguments), parallel)
        experts = Experts([family or {} for family in saved], live)
        weights, masters, optimizer = (experts.merged(family or {}) for family in saved)
        source = _UnifiedSource(folder, weights, merged(live) if live else None, experts.unplaced)
        for prefix, tensors in (("model", weights), (master_name("model"), masters)):
            for path, shards in tensors.items():
                source.add_tensor(join(prefix, path), path, shards, "parameter")
        schedule = trainer.read_pickle(folder, files.SCHEDULER)
        if schedule is not None:
            records.add_schedule(source, "scheduler", schedule)
        if saved[2] is not None:
            source.add_optimizer(optimizer, records.settings(arguments, schedule))
        if scaler := trainer.read_pickle(folder, "scaler.pdparams"):
            source.add_value("scaler", scaler)
    source.weights, source.step = "model", step
    if source.unplaced:
        source.refit = partial(_read, folder)
    source.require_placed([n for n in source.unplaced if any(top(n) in s.keys for s in live)])
    return source


class _UnifiedSource(ForeignSource):
    """A source that puts tensor-parallel shards together as they are added.

    No file records the axis that they were cut along, so it is inferred from the shape of the whole
    parameter, which the saved weights or the live model may give. Entries for which neither does
    are `unplaced`: they are listed, but cannot be read. So are those of the paths in `experts`,
    which several ranks saved.
    """

    def __init__(
        self, folder: Folder, weights: Tensors, live: StateOutline | None, experts: set[str]
    ) -> None:
        super().__init__(NAME, folder)
        self._weights, self._live, self._experts = weights, live, experts
        self.unplaced: dict[str, str] = {}  # the parameter's path, by entry name

    def locate(self, team: Team, queries: Sequence[ShardQuery]) -> list[list[StoredShard]]:
        self.require_placed([query.name for query in queries if query.name in self.unplaced])
        return super().locate(team, queries)

    def require_placed(self, unplaced: list[str]) -> None:
        if experts := [name for name in unplaced if self.unplaced[name] in self._experts]:
            raise StateMismatchError(
                f"several ranks' experts are named {some(experts, 3)} in {printable(self.path)}, "
                "and no file records their global numbers. Load it into a model, under the key "
                "'model', that has all the experts or declares each rank's with Numbered"
            )
        if unplaced:
            raise StateMismatchError(
                f"{printable(self.path)} has {some(unplaced, 3)} only as tensor-parallel slices, "
                "and no file records their axis. Load it into the Paddle model, under the key "
                "'model' and in any layout, and save that"
            )

    def add_value(self, name: str, value: object) -> None:
        values.encode(value, name)  # refuses a pickled class now, and not when it is read
        super().add_value(name, value)

    def add_tensor(self, name: str, path: str, shards: list[StoredShard], role: Role) -> None:
        dtype, local = shards[0].dtype, shards[0].box.shape
        whole = local if len(shards) == 1 else self._whole_shape(path)
        if whole is None or path in self._experts:
            self.unplaced[name], whole = path, None
        tensor = LazyTensor(dtype, local, []) if whole is None else _joined(path, shards, whole)
        self.add(name, tensor, "paddle", role)

    def _whole_shape(self, path: str) -> Shape | None:
        if len(saved := self._weights.get(path, [])) == 1:
            return saved[0].box.shape
        if (live := self._live) is None:
            return None
        name = join("model", path)
        return live.shapes.get((live.rename(name) or "") if live.rename else name)

    def add_optimizer(self, tensors: Tensors, settings: dict[str, Any]) -> None:
        states: dict[str, Tensors] = defaultdict(dict)
        for key, shards in tensors.items():
            path, field = msgspec.convert(key.split("/"), tuple[str, str])
            states[path][field] = shards
        bits = set()
        for path, state in states.items():
            if len({len(shards) for shards in state.values()}) > 1:
                raise MalformedError(f"the ranks have different state for {path}")
            each = (dict(zip(state, one, strict=True)) for one in zip(*state.values(), strict=True))
            ranks = [quantized.expand(self.folder, fields) for fields in each]
            bits.add(ranks[0][1])
            for key in ranks[0][0]:
                field = records.field_name(key)
                shards = [fields[key] for fields, _ in ranks]
                name = join(join("optimizer/model", path), field)
                if "pow_acc" in field:
                    self.add(name, LazyTensor.of_stored(shards[0]), origin="")
                else:
                    self.add_tensor(name, path, shards, "state")
        self.lossy = [f"optimizer moments in {n} bits" for n in sorted(filter(None, bits))]
        named = {join("model", path): state for path, state in states.items()}
        records.add_group(self, "optimizer", named, settings)


def _joined(path: str, shards: list[StoredShard], whole: Shape) -> LazyTensor:
    """The axis is the one along which the shards are shorter than their parameter."""
    ranks = [LazyTensor.of_stored(shard) for shard in shards]
    local, count, parts = ranks[0].shape, len(ranks), parts_cut_apart(path)
    if local == whole:
        return ranks[0]
    axes = [d for d, (a, b) in enumerate(paired(local, whole, f"{path}'s dimensions")) if a != b]
    if len(axes) != 1 or local[axes[0]] * count != whole[axes[0]] or local[axes[0]] % parts:
        raise MalformedError(f"{count} slices of {local} do not make up {path}, of {whole}")
    if len({(rank.shape, rank.dtype) for rank in ranks}) > 1:
        raise MalformedError(f"the slices of {path} differ in shape or dtype")
    axis, size = axes[0], local[axes[0]] // parts
    return concat([rank.narrow(axis, p * size, size) for p in range(parts) for rank in ranks], axis)
