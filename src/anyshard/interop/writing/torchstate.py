"""A source as the nested state dict that PyTorch's own tools would have been given."""

import datetime
import inspect
from argparse import Namespace
from collections import ChainMap, Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from decimal import Decimal
from functools import partial
from io import BytesIO
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from anyshard.engine.read.index import NameTree
from anyshard.engine.read.scan import R
from anyshard.errors import CheckpointError, CorruptCheckpointError, printable, some
from anyshard.format import values
from anyshard.format.dtypes import BY_NUMPY, DTYPES, VALUE, as_bytes
from anyshard.format.names import (
    CUSTOM_STATE,
    EXTRA,
    GROUP,
    MASTER,
    SCHEDULE,
    natural,
    top,
    unescape,
)
from anyshard.format.records import METADATA, GroupRecord, ScheduleRecord, Settings, record_kind
from anyshard.frameworks.torch import private
from anyshard.frameworks.torch.tensors import torch_dtype
from anyshard.interop.writing.job import Job, Output
from anyshard.interop.writing.optimizers import optimizer_state_dict
from anyshard.interop.writing.unread import UnreadTensor, read_within
from anyshard.layout import Box
from anyshard.state import registry
from anyshard.state.fqns import BY_RANK, top_name
from anyshard.state.optimizer_dicts import KERNEL_SETTINGS

_FOR_EXPORT = dict.fromkeys(("order", "position", "kernel"))  # a record's fields that no load reads


def build_state(job: Job, by_name: bool) -> dict[str, Any]:
    """`by_name` gives optimizers the shape of `get_state_dict`, and not of `state_dict`."""
    manifest = job.source.manifest
    builder = _FqnStateBuilder if manifest is not None and manifest.by_fqn else StateBuilder
    return builder(job, by_name).build()


class StateBuilder:
    """Walks the entries' names as a tree. Each tensor becomes one `UnreadTensor`, so ties stay."""

    names_parameters = True  # whether an optimizer's groups get `param_names`

    def __init__(self, job: Job, by_name: bool) -> None:
        self.job, self.by_name = job, by_name
        self.entries = dict(sorted(job.source.entries.items(), key=lambda item: natural(item[0])))
        self._names = NameTree(self.entries)
        self._tensors: dict[Output, torch.Tensor] = {}
        self._notes: dict[str, dict[str, None]] = defaultdict(dict)

    def build(self) -> dict[str, Any]:
        job = self.job
        job.note_refused()
        keys = dict.fromkeys(map(top, self.entries))
        state = {_key(n): self._node(n, None) for n in keys if n not in job.scanner.refused}
        self.report_notes()
        return state

    def report_notes(self) -> None:
        """Warn of what was changed on the way."""
        for sentence, names in self._notes.items():
            self.job.note(f"{sentence}: {some(names)}")

    def state_at(self, name: str) -> Any:
        """One part of the state, such as an optimizer's state dict."""
        return self._node(name, None)

    def _note(self, sentence: str, name: str) -> None:
        self._notes[sentence][name] = None

    def _ranks(self, name: str) -> list[int]:
        """The ranks that each need their own version of all that is under a name."""
        below = list(self._names.below(name))
        entry = self.entries.get(name)
        if entry is None or not entry.ranks or entry.role == "buffer":
            if any(self.entries[n].role != "state" or record_kind(n) for n in below):
                return []
        return sorted({rank for n in below for rank in self.entries[n].ranks or ()})

    def _node(self, name: str, rank: int | None) -> Any:
        """All that is at and under a name. `rank` says whose copies, once that is chosen."""
        children = self._names.children(name)
        if name in self.job.scanner.refused:
            return None
        if f"{name}/{GROUP}" in children:
            return self._optimizer(name)
        if f"{name}/{SCHEDULE}" in children:
            return self._scheduler(name)
        if rank is None and (ranks := self._ranks(name)):
            self._note("what differed between ranks is kept under rank_0, rank_1, ...", name)
            return {f"rank_{r}": self._node(name, r) for r in ranks}
        if name not in self.entries:
            found = {_key(child): self._node(child, rank) for child in children}
            if {"python", "numpy"} <= found.keys():
                return _generators(found)
            return self._with_metadata(name, _with_custom_state(found))
        copy = self.job.copy_of(name, rank)
        if copy.rank is not None and rank is None:
            self._note("buffers that differed between ranks take the lowest rank's copy", name)
        if copy.dtype != VALUE:
            return self._tensor(self.job.output(name, copy.rank))

        def child(ref: values.Ref) -> Any:
            return self._node(f"{name}/{ref.segment}", rank)

        encoded = self.job.scanner.encoded(copy)
        return self._plain(values.decode(encoded, name, child, partial(self._unpack, name)), name)

    def _with_metadata(self, name: str, found: dict[str, Any]) -> dict[str, Any]:
        """Without their versions, a module's layers would take its state for an old one."""
        texts = self.job.source.modules or {}
        own = {_key(n): text for n, text in texts.items() if n.rpartition("/")[0] == name}
        if not own:
            return found
        paths = [key.split(".") for key in found]
        metadata = {
            ".".join(path[:end]): {"version": 1} for path in paths for end in range(len(path))
        }
        for path, text in own.items():
            decoded = values.decode(text.encode(), name, unpack=registry.unpack_plain)
            metadata[path] = self._plain(decoded, name)
        state = OrderedDict(found)
        private.set_metadata(state, metadata)
        return state

    def _unpack(self, name: str, packed: values.Packed) -> Any:
        if packed.framework == values.PYTHON:
            self._note("dataclasses, enums and their like became dicts and values in", name)
        else:  # a sparse or a quantized tensor, which is made of real ones
            packed = packed._replace(content=read_within(self.job, packed.content))
        return registry.unpack_plain(packed)

    def _tensor(self, output: Output) -> object:
        if output not in self._tensors:
            self._tensors[output] = UnreadTensor.of(output)
        return self._tensors[output]

    def _plain(self, value: Any, name: str) -> Any:
        """Only such types as `torch.load(weights_only=True)` builds."""
        kind = type(value)
        if kind in (dict, OrderedDict, Counter):
            return kind({self._plain(k, name): self._plain(v, name) for k, v in value.items()})
        if kind in (list, tuple, set):
            return kind(self._plain(item, name) for item in value)
        simple = _simpler(value)
        if simple is value:
            return value
        sentence = "types that weights_only=True refuses became tensors, lists, dicts or strings in"
        self._note(sentence, name)
        return self._plain(simple, name)

    def _records(self, name: str, segment: str, kind: type[R]) -> list[R]:
        """With frameworks' objects unpacked. All ranks' copies must agree, but for their order."""
        scanner, records = self.job.scanner, []
        for child in self._names.children(f"{name}/{segment}"):
            self.job.record(child, kind)  # checks that it is one
            encoded = [scanner.encoded(copy) for copy in scanner.copies(child)]
            found = [values.decode(data, child, unpack=registry.unpack_plain) for data in encoded]
            if len({_encoded({**r, **_FOR_EXPORT}) for r in found}) > 1:
                raise self._per_rank([name])
            if len(found) > 1:
                found[0].pop("order", None)
            records.append(kind.from_value(self._plain(found[0], name), child, scanner.source.path))
        return records

    def _per_rank(self, names: list[str]) -> CheckpointError:
        return CheckpointError(
            f"each rank stored its own {some(names)}, which this format has no place for. Take "
            "the weights alone with --to hf, or keep everything with --to anyshard"
        )

    def _scheduler(self, name: str) -> Any:
        states = [record.state for record in self._records(name, SCHEDULE, ScheduleRecord)]
        distinct = list({_encoded(state): state for state in states}.values())
        if len(distinct) > 1:
            self._note("pipeline stages' different schedulers became a list", name)
        return distinct if len(distinct) > 1 else distinct[0]

    def _optimizer(self, name: str) -> Any:
        records = sorted(self._records(name, GROUP, GroupRecord), key=lambda r: r.position or 0)
        below = self._names.below(name)
        if own := [n for n in below if self.entries[n].ranks and not record_kind(n)]:
            raise self._per_rank(own)
        modules = {p.rpartition("/")[0] for record in records for p in record.params}

        def label(parameter: str) -> str:
            return _key(parameter) if len(modules) == 1 else unescape(parameter.replace("/", "."))

        ordered = [r.position for r in records] == list(range(len(records)))
        ordered = ordered and all(record.order is not None for record in records)
        numbered = ordered and not self.by_name
        if not ordered and not self.by_name:
            sentence = (
                "the order of the parameters is unknown, so state is keyed by name. Load it with "
                "set_optimizer_state_dict, which goes by name, and not with load_state_dict"
            )
            self._note(sentence, name)
        state: dict[Any, Any] = {}
        groups: dict[object, Settings] = {}
        count = 0
        for i, record in enumerate(records):
            settings = self._kernel(record, name) | record.settings
            # Stages' groups are one of the whole model. Left apart, a load by position refuses.
            same = (record.position, _encoded(settings)) if self.by_name else i
            group = groups.setdefault(same, {**settings, "params": []})
            for parameter in _in_order(record, name):
                key = count if numbered else label(parameter)
                count += 1
                group["params"].append(key)
                # DCP insists on them if the live optimizer has them.
                if self.names_parameters and (numbered or self.by_name):
                    group.setdefault("param_names", []).append(label(parameter))
                if fields := self._names.children(f"{name}/{parameter}"):
                    state[key] = {_key(field): self._node(field, None) for field in fields}
        rests = [self._rest(child) for child in self._names.children(f"{name}/{EXTRA}")]
        return optimizer_state_dict(self.job, name, state, list(groups.values()), rests)

    def _kernel(self, record: GroupRecord, name: str) -> Settings:
        """The defaults of `KERNEL_SETTINGS`, which suit any device, for PyTorch's optimizers."""
        kind = getattr(torch.optim, str(record.algorithm), None)
        if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
            return {}
        parameters = inspect.signature(kind).parameters
        return {key: parameters[key].default for key in KERNEL_SETTINGS if key in parameters}

    def _rest(self, name: str) -> dict[str, Any]:
        """What an optimizer keeps for no parameter, with its metadata."""
        metadata = f"{name}/{METADATA}"
        found = self._node(metadata, None) if metadata in self.entries else {}
        return {**self._node(name, None), METADATA: found}


class _FqnStateBuilder(StateBuilder):
    """For what the drop-in for DCP saved. As in DCP, the state is the union of the ranks' keys."""

    def build(self) -> dict[str, Any]:
        state = super().build()
        state.pop(BY_RANK, None)
        if top_name(MASTER) in self.entries:
            state[MASTER] = state.pop(top_name(MASTER))
        return state

    def _node(self, name: str, rank: int | None) -> Any:
        if rank is not None:
            return super()._node(name, rank)

        def child(value: Any) -> Any:
            if type(value) is values.Ref:
                return self._node(f"{name}/{value.segment}", None)
            return self._plain(value, name)

        containers = self._containers(name)
        if containers and all(type(one) is dict for one in containers):
            return {key: child(value) for key, value in ChainMap(*containers).items()}
        if containers and all(type(one) is list for one in containers):
            return [child(value) for value in max(containers, key=len)]
        ranks = self._ranks(name)
        if len(ranks) > 1:
            if BY_RANK in self.entries:  # each rank's value is wanted
                return super()._node(name, None)
            self._note("as in DCP, what differed between ranks has the lowest rank's value", name)
        return super()._node(name, min(ranks, default=0))

    def _containers(self, name: str) -> list[Any]:
        """The ranks' distinct versions of a container, with a `Ref` for each child's entry."""
        if name not in self.entries or not self._names.children(name):
            return []
        scanner, unpack = self.job.scanner, partial(self._unpack, name)
        copies = [copy for copy in scanner.copies(name) if copy.dtype == VALUE]
        distinct = dict.fromkeys(bytes(scanner.encoded(copy)) for copy in copies)
        return [values.decode(data, name, lambda ref: ref, unpack) for data in distinct]

    def _plain(self, value: Any, name: str) -> Any:
        """DCP pickles any type, and its load hands that to the state as it is."""
        return value if self.by_name else super()._plain(value, name)

    def _tensor(self, output: Output) -> object:
        if self.by_name and self.entries[output.name].origin.startswith("numpy"):
            raw = self.job.read(output, Box.whole(output.shape))
            return raw.view(DTYPES[output.dtype].numpy)
        return super()._tensor(output)


def _with_custom_state(found: dict[str, Any]) -> dict[str, Any]:
    """Put what the first release set apart back among a module's keys."""
    for key in [key for key in found if key.rpartition(".")[2] == CUSTOM_STATE]:
        if isinstance(found[key], dict):
            prefix = key.removesuffix(CUSTOM_STATE)
            found |= {f"{prefix}{inner}": value for inner, value in found.pop(key).items()}
    return found


def _typed(data: torch.Tensor, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Bytes as a tensor. PyTorch cannot view an empty one as another dtype."""
    kind = torch_dtype(dtype)
    return data.view(kind).reshape(shape) if data.numel() else torch.empty(shape, dtype=kind)


def _key(name: str) -> str:
    return unescape(name.rpartition("/")[2])


def _encoded(value: Any) -> bytes:
    return values.encode(value, "a setting", registry.pack)


def _in_order(record: GroupRecord, name: str) -> list[str]:
    names = record.params
    if record.order is None:
        return sorted(names, key=natural)
    if sorted(record.order) != list(range(len(names))):
        raise CorruptCheckpointError(f"a group of {printable(name)} has an impossible order")
    return [names[i] for i in record.order]


def _generators(found: Mapping[str, Any]) -> dict[str, Any]:
    """PyTorch's generators take their state as a tensor."""
    return {
        key: torch.tensor(list(state), dtype=torch.uint8) if type(state) is bytes else state
        for key, state in found.items()
    }


def _simpler(value: Any) -> Any:
    """The nearest type that `weights_only=True` takes, or else the value itself."""
    if isinstance(value, np.ndarray) and value.dtype in BY_NUMPY:
        data = torch.from_numpy(as_bytes(np.ascontiguousarray(value)).copy())
        return _typed(data, value.dtype.name, value.shape)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, defaultdict | Namespace):
        return dict(value if isinstance(value, defaultdict) else vars(value))
    if isinstance(value, BytesIO):
        return value.getvalue()
    if isinstance(value, deque | range | frozenset):
        return tuple(value) if isinstance(value, frozenset) else list(value)
    if isinstance(value, PurePath | Decimal | datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    return value
