"""A source as the nested state dict that PyTorch's own tools would have been given."""

import datetime
import inspect
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from decimal import Decimal
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from anyshard.engine.read.scan import record_kind
from anyshard.errors import CheckpointError, CorruptCheckpointError, printable, some
from anyshard.format import values
from anyshard.format.dtypes import BY_NUMPY, VALUE, as_bytes
from anyshard.format.names import EXTRA, GROUP, SCHEDULE, unescape
from anyshard.frameworks.torch.tensors import torch_dtype
from anyshard.interop.writing.job import Job, Output
from anyshard.state import registry
from anyshard.tools.inspect import natural

Record = dict[str, Any]

# A checkpoint leaves out how the step is computed; DCP insists on finding it.
_KERNEL = ("foreach", "fused", "capturable", "differentiable")


class StateBuilder:
    """`by_name` gives optimizers the shape of `get_state_dict`, and not of `state_dict`."""

    def __init__(self, job: Job, by_name: bool) -> None:
        self.job, self.by_name = job, by_name
        self.entries = job.source.entries
        self._tensors: dict[Output, torch.Tensor] = {}
        self._notes: dict[str, dict[str, None]] = defaultdict(dict)
        self._children: dict[str, dict[str, None]] = defaultdict(dict)
        for name in sorted(self.entries, key=natural):
            while name:
                parent = name.rpartition("/")[0]
                self._children[parent][name] = None
                name = parent

    def build(self) -> dict[str, Any]:
        job = self.job
        stored = (copy for copy in job.scanner.stored() if copy.dtype != VALUE)
        job.expect(job.output(copy.name, copy.rank) for copy in stored)
        job.note_refused()
        keys = [name for name in self._children[""] if name not in job.scanner.refused]
        state = {_key(name): self._node(name, None) for name in keys}
        for sentence, names in self._notes.items():
            job.note(f"{sentence}: {some(names)}")
        return state

    def _note(self, sentence: str, name: str) -> None:
        self._notes[sentence][name] = None

    def _below(self, name: str) -> Iterator[str]:
        if name in self.entries:
            yield name
        for child in self._children.get(name, ()):
            yield from self._below(child)

    def _ranks(self, name: str) -> list[int]:
        """The ranks that each need their own version of all that is under a name."""
        below = list(self._below(name))
        entry = self.entries.get(name)
        if entry is None or not entry.ranks or entry.role == "buffer":
            if any(self.entries[n].role != "state" or record_kind(n) for n in below):
                return []
        return sorted({rank for n in below for rank in self.entries[n].ranks or ()})

    def _node(self, name: str, rank: int | None) -> Any:
        children = self._children.get(name, {})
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
            return _generators(found) if {"python", "numpy"} <= found.keys() else found
        copies = self.job.scanner.copies(name)
        copy = next((c for c in copies if c.rank == rank), copies[0])
        if copy.rank is not None and rank is None:
            self._note("buffers that differed between ranks take the lowest rank's copy", name)
        if copy.dtype != VALUE:
            return self._tensor(self.job.output(name, copy.rank))

        def child(ref: values.Ref) -> Any:
            return self._node(f"{name}/{ref.segment}", rank)

        return self._plain(
            values.decode(self.job.scanner.encoded(copy), name, child, registry.unpack), name
        )

    def _tensor(self, output: Output) -> torch.Tensor:
        if output not in self._tensors:
            memory, at = torch.empty(output.nbytes, dtype=torch.uint8), 0
            for array in self.job.stream(output):
                memory.numpy()[at : at + array.nbytes] = as_bytes(array)
                at += array.nbytes
            dtype = torch_dtype(output.dtype)
            tensor = memory.view(dtype) if at else torch.empty(0, dtype=dtype)
            self._tensors[output] = tensor.reshape(output.shape)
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

    def _records(self, name: str, kind: str) -> list[Record]:
        scanner, records = self.job.scanner, []
        for child in self._children[f"{name}/{kind}"]:
            copies = scanner.copies(child)
            scanner.record(copies[0], kind)
            found = [
                values.decode(scanner.encoded(c), child, unpack=registry.unpack) for c in copies
            ]
            essence = {_encoded({**r, "order": None, "position": None}) for r in found}
            if len(essence) > 1:
                raise self._per_rank([name])
            if len(found) > 1:
                found[0].pop("order", None)
            records.append(self._plain(found[0], name))
        return records

    def _per_rank(self, names: list[str]) -> CheckpointError:
        return CheckpointError(
            f"each rank stored its own {some(names)}, which this format has no place for. Take "
            "the weights alone with --to hf, or keep everything with --to anyshard"
        )

    def _scheduler(self, name: str) -> Any:
        states = [record["state"] for record in self._records(name, SCHEDULE)]
        distinct = list({_encoded(state): state for state in states}.values())
        if len(distinct) > 1:
            self._note("pipeline stages' different schedulers became a list", name)
        return distinct if len(distinct) > 1 else distinct[0]

    def _optimizer(self, name: str) -> dict[str, Any]:
        records = sorted(self._records(name, GROUP), key=lambda r: r.get("position", 0))
        if own := [n for n in self._below(name) if self.entries[n].ranks and not record_kind(n)]:
            raise self._per_rank(own)
        modules = {p.rpartition("/")[0] for record in records for p in record["params"]}

        def label(parameter: str) -> str:
            return _key(parameter) if len(modules) == 1 else unescape(parameter.replace("/", "."))

        ordered = [r.get("position") for r in records] == list(range(len(records)))
        ordered = ordered and all("order" in record for record in records)
        numbered = ordered and not self.by_name
        if not ordered and not self.by_name:
            sentence = (
                "the order of the parameters is unknown, so state is keyed by name. Load it with "
                "set_optimizer_state_dict, which goes by name, and not with load_state_dict"
            )
            self._note(sentence, name)
        state: dict[Any, Any] = {}
        groups: dict[object, Record] = {}
        count = 0
        for i, record in enumerate(records):
            settings = _kernel(record.get("algorithm")) | record["settings"]
            # Stages' groups are one of the whole model. Left apart, a load by position refuses.
            same = (record.get("position"), _encoded(settings)) if self.by_name else i
            group = groups.setdefault(same, {**settings, "params": []})
            for parameter in _in_order(record, name):
                key = count if numbered else label(parameter)
                count += 1
                group["params"].append(key)
                if numbered or self.by_name:  # DCP insists on them if the live optimizer has them
                    group.setdefault("param_names", []).append(label(parameter))
                if fields := self._children.get(f"{name}/{parameter}"):
                    state[key] = {_key(field): self._node(field, None) for field in fields}
        result = {"state": state, "param_groups": list(groups.values())}
        for child in self._children.get(f"{name}/{EXTRA}", ()):
            extra = self._node(child, None)
            state.update(extra.pop("state", {}))
            result.update(extra)
        return result


def _key(name: str) -> str:
    return unescape(name.rpartition("/")[2])


def _encoded(value: Any) -> bytes:
    return values.encode(value, "a setting", registry.pack)


def _in_order(record: Record, name: str) -> list[str]:
    names = record["params"]
    if "order" not in record:
        return sorted(names, key=natural)
    if sorted(record["order"]) != list(range(len(names))):
        raise CorruptCheckpointError(f"a group of {printable(name)} has an impossible order")
    return [names[i] for i in record["order"]]


def _kernel(algorithm: Any) -> Record:
    kind = getattr(torch.optim, str(algorithm), None)
    if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        return {}
    parameters = inspect.signature(kind).parameters
    return {key: parameters[key].default for key in _KERNEL if key in parameters}


def _generators(found: Mapping[str, Any]) -> dict[str, Any]:
    """PyTorch's generators take their state as a tensor."""
    return {
        key: torch.tensor(list(state), dtype=torch.uint8) if type(state) is bytes else state
        for key, state in found.items()
    }


def _simpler(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype in BY_NUMPY:
        data = torch.from_numpy(as_bytes(np.ascontiguousarray(value)).copy())
        dtype = torch_dtype(value.dtype.name)
        return (data.view(dtype) if value.size else data.to(dtype)).reshape(value.shape)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, defaultdict | Namespace):
        return dict(value if isinstance(value, defaultdict) else vars(value))
    if isinstance(value, deque | range | frozenset):
        return tuple(value) if isinstance(value, frozenset) else list(value)
    if isinstance(value, PurePath | Decimal | datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    return value
