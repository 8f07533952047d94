"""A unified checkpoint under the names that ours of the same Paddle state would have."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from anyshard.engine.read.fetch import Fetcher
from anyshard.engine.read.source import (
    Entry,
    ListedSource,
    ShardQuery,
    Source,
    StateOutline,
    StoredShard,
)
from anyshard.errors import StateMismatchError, printable, some
from anyshard.format import values
from anyshard.format.dtypes import VALUE
from anyshard.format.manifest import Role
from anyshard.format.names import GROUP, MASTER, SCHEDULE, join, top
from anyshard.interop.files import Folder, expecting
from anyshard.interop.formats.paddlenlp import quantised, trainer
from anyshard.interop.formats.paddlenlp.families import INDEX, NAME, read_family
from anyshard.interop.translate.fitting import everyone
from anyshard.layout import Box, Shape
from anyshard.state.fused import parts_cut_apart

FIELDS = {"moment1_0": "exp_avg", "moment2_0": "exp_avg_sq", "moment2_max_0": "max_exp_avg_sq"}
_ALGORITHMS = {"exp_avg": "Adam", "velocity": "Momentum"}


class Unified(ListedSource):
    def __init__(self, folder: Folder) -> None:
        super().__init__(folder.where(), Fetcher(folder.team, folder.store), NAME)
        self.weights, self.step = "model", trainer.read_step(folder)
        self._shapes: dict[str, Shape] = {}  # of whole parameters, by path
        self._unplaced: dict[
            str, tuple[str, list[StoredShard], Role]
        ] = {}  # slices of no known axis
        arguments = trainer.read_arguments(folder)
        has_masters = any(name.startswith("master_weights") for name in folder.files)
        trainer.require_finished(folder, arguments, has_masters)
        model, optimizer, masters = (
            read_family(folder, stem, arguments)
            for stem in (
                "peft_model" if any(n.startswith("peft_model") for n in folder.files) else "model",
                "optimizer",
                "master_weights",
            )
        )
        weights = model or masters  # with skip_save_model_weight, the masters stand in
        if weights is None:
            raise folder.incomplete(NAME, [f"model{INDEX}"])
        if optimizer and optimizer.settings.get("master_weights") and masters is None:
            if any(slices[0].dtype != "float32" for slices in weights.slices.values()):
                raise folder.incomplete(NAME, [f"master_weights{INDEX}"])
        self._shapes = {p: s[0].box.shape for p, s in weights.slices.items() if len(s) == 1}
        for prefix, family in (("model", weights), (f"{MASTER}/model", masters)):
            for path, slices in family.slices.items() if family else ():
                self._tensor(join(prefix, path), path, slices, "parameter")
        schedule = trainer.read_pickle(folder, "scheduler.pdparams")
        if schedule is not None:
            self._value(f"scheduler/{SCHEDULE}/0", {"groups": [[]], "state": schedule})
        if optimizer is not None:
            self._optimizer(folder, optimizer.slices, _settings(arguments, schedule))
        if scaler := trainer.read_pickle(folder, "scaler.pdparams"):
            self._value("scaler", scaler)

    def _value(self, name: str, value: Any) -> None:
        data = np.frombuffer(values.encode(value, name), np.uint8)
        self.add(
            name, Entry(VALUE, ()), [StoredShard(Box.whole(data.shape), VALUE, "", 0, data=data)]
        )

    def _optimizer(
        self, folder: Folder, tensors: dict[str, list[StoredShard]], settings: dict[str, Any]
    ) -> None:
        states: dict[str, dict[str, list[StoredShard]]] = defaultdict(dict)
        for key, slices in tensors.items():
            path, field = key.split("/")
            states[path][field] = slices
        bits, algorithm = set(), None
        for path, state in states.items():
            ranks = zip(*state.values(), strict=True)
            expanded = [
                quantised.expand(folder.store, dict(zip(state, one, strict=True))) for one in ranks
            ]
            bits.add(expanded[0][1])
            for key in expanded[0][0]:
                field = FIELDS.get(key, key.removesuffix("_0"))
                algorithm = algorithm or _ALGORITHMS.get(field)
                name, slices = (
                    join(join("optimizer/model", path), field),
                    [e[key] for e, _ in expanded],
                )
                if "pow_acc" in field:
                    self.add(name, Entry(slices[0].dtype, slices[0].box.shape), slices[:1])
                else:
                    self._tensor(name, path, slices, "state")
        self.lossy = [f"optimizer moments in {n} bits" for n in sorted(filter(None, bits))]
        names = sorted(join("model", path) for path in states)
        record = {"algorithm": algorithm, "params": names, "settings": settings}
        self._value(f"optimizer/{GROUP}/0", record)

    def _tensor(self, name: str, path: str, slices: list[StoredShard], role: Role) -> None:
        local = slices[0].box.shape
        whole = local if len(slices) == 1 else self._shapes.get(path)
        if whole is None:
            self._unplaced[name] = path, slices, role
            whole, pieces = local, []
        else:
            pieces = slices[:1] if whole == local else _joined(path, slices, whole)
        self.add(name, Entry(slices[0].dtype, whole, role, "paddle"), pieces)

    def fit(self, destination: Callable[[], StateOutline]) -> Source:
        if self._unplaced:
            live = everyone(self.files.team, destination())
            unplaced, self._unplaced = self._unplaced, {}
            for name, (path, slices, role) in unplaced.items():
                theirs = join("model", path)
                theirs = (live.rename(theirs) or "") if live.rename else theirs
                if theirs in live.shapes:
                    self._shapes[path] = live.shapes[theirs]
                with expecting(NAME, self.path):
                    self._tensor(name, path, slices, role)
            self._require_placed([name for name in self._unplaced if top(name) in live.keys])
        return self

    def locate(self, queries: Sequence[ShardQuery]) -> list[list[StoredShard]]:
        self._require_placed([query.name for query in queries if query.name in self._unplaced])
        return super().locate(queries)

    def _require_placed(self, names: list[str]) -> None:
        if names:
            raise StateMismatchError(
                f"{printable(self.path)} has {some(names, 3)} only as tensor-parallel slices, and "
                "no file records their axis. Load it into the Paddle model, under the key 'model' "
                "and in any layout, and save that"
            )


def _joined(path: str, slices: list[StoredShard], whole: Shape) -> list[StoredShard]:
    """The axis is the one along which the slices are shorter than their parameter."""
    local, count = slices[0].box.shape, len(slices)
    axes = [d for d, (a, b) in enumerate(zip(local, whole, strict=True)) if a != b]
    parts = parts_cut_apart(path)
    if len(axes) != 1 or local[axes[0]] * count != whole[axes[0]] or local[axes[0]] % parts:
        raise ValueError(f"{count} slices of {local} do not make up {path}, of {whole}")
    if any((one.box.shape, one.dtype) != (local, slices[0].dtype) for one in slices):
        raise ValueError(f"the slices of {path} differ in shape or dtype")
    size = local[axes[0]] // parts

    def along(number: int, others: Shape) -> Shape:
        return tuple(number if d == axes[0] else other for d, other in enumerate(others))

    zero, pieces = (0,) * len(whole), []
    for rank, one in enumerate(slices):
        for part in range(parts):
            start = (part * count + rank) * size
            window = Box(along(start, zero), along(size, local)) if parts > 1 else None
            box = Box(along(start - part * size, zero), local)
            pieces.append(replace(one, box=box, window=window))
    return pieces


def _settings(arguments: dict[str, Any], schedule: dict[str, Any] | None) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if "adam_beta1" in arguments:
        settings["betas"] = float(arguments["adam_beta1"]), float(arguments["adam_beta2"])
        settings["eps"] = float(arguments["adam_epsilon"])
    if schedule is not None:
        rate = float(schedule["last_lr"])
        settings |= {"lr": rate, "base_lr": rate, "schedule": schedule}
    return settings
