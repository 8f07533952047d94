"""Pairs the tensors of the checkpoints to average, and refuses those that are not one model's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from math import prod
from typing import Any, NamedTuple

import numpy as np

from anyshard.engine.read.removal import noticing_removal
from anyshard.engine.read.scan import Copy
from anyshard.engine.read.source import Source
from anyshard.errors import CheckpointError, log, printable, some
from anyshard.format.dtypes import VALUE, Array, widens
from anyshard.format.foreign import ADAPTER_CONFIG, CONFIG
from anyshard.format.names import unescape, without_custom_state
from anyshard.interop.translate.configs import parse_config
from anyshard.interop.writing.job import CASTABLE, Job
from anyshard.interop.writing.model import model_of
from anyshard.layout import Box
from anyshard.ranks.team import Team

_COMPARED = 1 << 20  # elements at a time
_COMPLEX = ("complex64", "complex128")
# Settings that say how a model was saved, and not what it computes.
_INCIDENTAL = {
    *("_name_or_path", "architectures", "dtype", "torch_dtype", "transformers_version"),
    *("use_cache", "inference_mode", "peft_version", "target_modules", "modules_to_save"),
}


class Input(NamedTuple):
    """One checkpoint. Its `job` reads it in PyTorch's form, and writes nothing."""

    job: Job
    opened: Source  # before any translation
    factor: float

    @property
    def where(self) -> str:
        return printable(self.opened.path)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """A block in which a checkpoint that has been pruned is not called damaged."""
        with noticing_removal(Team(), self.opened.path, self.opened.is_gone):
            yield


class Term(NamedTuple):
    """What one checkpoint adds to one tensor of the result."""

    input: Input
    copy: Copy
    is_master: bool = False

    def read(self, box: Box) -> Array:
        with self.input.reading():
            return self.input.job.scanner.read(self.copy, box)


class Tensor(NamedTuple):
    """A tensor of the result. Unless it `is_summed`, it is a copy of its one term."""

    dtype: str
    terms: list[Term]
    is_summed: bool = True


class _Model(NamedTuple):
    """What `match` keeps of an input. Not its assets, which may be large."""

    input: Input
    by_path: dict[str, str]  # the names of all its weights, by their paths in the model
    by_key: dict[str, str]  # those that its model files would have, by their keys there
    written: list[str]  # the names of those, and of those that the files would have in parts
    config: dict[str, Any] | None

    def copy(self, name: str) -> Copy:
        with self.input.reading():
            return self.input.job.copy_of(name, None)


def match(inputs: Sequence[Input], dtype: str | None) -> tuple[Job, dict[str, Tensor]]:
    """The job whose names, ties and assets the result takes; and its tensors, by those names.

    That is the last input that has a config, or else the last.
    """
    models = [_model(one) for one in inputs]
    template = next((m for m in reversed(models) if m.config is not None), models[-1])
    partners = [_partners(template, model) for model in models]
    index, tensors = template.input.job.scanner.index, {}
    mixed, counters = [], []
    for name in dict.fromkeys(map(index.stored_name, template.written)):
        names = [found[name] for found in partners]
        terms = [Term(m.input, m.copy(n)) for m, n in zip(models, names, strict=True)]
        own = template.copy(name)
        is_summed = own.dtype in (*CASTABLE, *_COMPLEX)
        is_summed &= not template.input.job.is_quantized(name)
        for term in terms:
            _require_alike(template.input, own, term, is_summed)
        if is_summed:
            result = dtype if dtype and own.dtype in CASTABLE else own.dtype
            tensors[name] = Tensor(result, [_widest(term) for term in terms])
            if not dtype and any(term.copy.dtype != own.dtype for term in terms):
                mixed.append(name)
            continue
        tensors[name] = Tensor(own.dtype, terms[-1:], is_summed=False)
        if other := next((term for term in terms[:-1] if not _are_equal(term, terms[-1])), None):
            _require_counter(other, terms[-1])
            counters.append(name)
    for model, found in zip(models, partners, strict=True):
        _require_ties(template, model, found)
        _warn_of_config(template, model)
    if mixed:
        text = "the dtypes differ, and the result has those of %s unless you give --dtype: %s"
        log.warning(text, template.input.where, some(mixed))
    if counters:
        log.warning(
            "integers are not averaged, and come from %s: %s", inputs[-1].where, some(counters)
        )
    return template.input.job, tensors


def _model(one: Input) -> _Model:
    with one.reading():
        files, prefix = model_of(one.job), f"{one.job.weights}/"
    by_path = {
        unescape(without_custom_state(name).removeprefix(prefix).replace("/", ".")): name
        for name, entry in one.job.source.entries.items()
        if name.startswith(prefix) and entry.dtype != VALUE
    }
    keys, config = files.keys | files.ties, None
    if data := files.assets.get(CONFIG, files.assets.get(ADAPTER_CONFIG)):
        with suppress(CheckpointError):  # a user's asset of that name may hold anything
            config = parse_config(data)
    by_key = {key: name for name, key in keys.items() if name not in files.mapped}
    return _Model(one, by_path, by_key, list(keys), config)


def _partners(template: _Model, model: _Model) -> dict[str, str]:
    """For each name of the template's, the name that the same tensor has in `model`.

    They meet by their paths, or else by their keys: `save_pretrained` renames some tensors.
    """
    failures = []
    for ours, theirs in ((template.by_path, model.by_path), (template.by_key, model.by_key)):
        found = {name: theirs[label] for label, name in ours.items() if label in theirs}
        for name in template.written:  # a file may have just one name of a tie
            stored = template.input.job.scanner.index.stored_name(name)
            if name in found:
                found.setdefault(stored, found[name])
        lacking = _unmatched(template, found.__contains__)
        extra = _unmatched(model, set(found.values()).__contains__)
        if not lacking and not extra:
            return found
        failures.append((lacking, extra))
    lacking, extra = failures[0]
    differences = [
        f"only {owner.input.where} has {some(names, 3)}"
        for owner, names in ((template, lacking), (model, extra))
        if names
    ]
    raise CheckpointError(
        f"these are not the weights of one model: {'; '.join(differences)}. If only their formats "
        "name them differently, convert each with --to hf --dtype fp32, and average the results"
    )


def _unmatched(model: _Model, is_matched: Callable[[str], bool]) -> list[str]:
    """Its tensors that have no partner under any of their names."""
    stored_name = model.input.job.scanner.index.stored_name
    matched = {stored_name(name) for name in model.by_path.values() if is_matched(name)}
    return [name for name in model.written if stored_name(name) not in matched]


def _require_alike(template: Input, own: Copy, term: Term, is_summed: bool) -> None:
    other = term.copy
    are_floats = is_summed and own.dtype in CASTABLE and other.dtype in CASTABLE
    if other.shape != own.shape or not (other.dtype == own.dtype or are_floats):
        raise CheckpointError(
            f"{printable(own.name)} is {own.dtype} of shape {own.shape} in {template.where}, and "
            f"{other.dtype} of shape {other.shape} in {term.input.where}. Only checkpoints of one "
            "model can be averaged"
        )


def _widest(term: Term) -> Term:
    """The weight's master, if it has one: that has the digits that rounding the weight has lost."""
    scanner, weight = term.input.job.scanner, term.copy
    if name := scanner.index.master_of(weight.name):
        master = scanner.index.stored_entry(name)
        if not master.ranks and master.shape == weight.shape and widens(weight.dtype, master.dtype):
            with term.input.reading():
                return Term(term.input, scanner.copies(name)[0], is_master=True)
    return term


def _are_equal(one: Term, other: Term) -> bool:
    if (one.copy.dtype, one.copy.shape) != (other.copy.dtype, other.copy.shape):
        return False
    windows = Box.whole(one.copy.shape).chunks(_COMPARED)
    return all(np.array_equal(one.read(window), other.read(window)) for window in windows)


def _require_counter(one: Term, other: Term) -> None:
    """Two terms differ that cannot be summed. Either will do for a counter, an index or a mask."""
    dtype, shape = one.copy.dtype, one.copy.shape
    is_small = prod(shape) == 1 or (dtype == "int32" and len(shape) == 1)
    if not (dtype in ("bool", "int64") or ("int" in dtype and is_small)):
        raise CheckpointError(
            f"{printable(one.copy.name)} looks quantized ({dtype}), and differs between "
            f"{one.input.where} and {other.input.where}. Codes cannot be averaged. Average "
            "checkpoints that are not quantized, and quantize the result"
        )


def _require_ties(template: _Model, model: _Model, partners: Mapping[str, str]) -> None:
    """The result has one tensor for a tie, so an input that has two must have them equal."""
    index = template.input.job.scanner.index
    for name in template.written:
        if (stored := index.tied_to(name)) is None or name not in partners:
            continue
        one, other = (Term(model.input, model.copy(partners[n])) for n in (name, stored))
        if one.copy != other.copy and not _are_equal(one, other):
            raise CheckpointError(
                f"{printable(name)} is tied to {printable(stored)} in {template.input.where}, and "
                f"differs from it in {model.input.where}. For an untied result, give that last"
            )


def _warn_of_config(template: _Model, model: _Model) -> None:
    ours, theirs = template.config or {}, model.config or {}
    shared = (ours.keys() & theirs.keys()) - _INCIDENTAL
    if keys := sorted(key for key in shared if ours[key] != theirs[key]):
        log.warning(
            "the result has the config of %s, from which that of %s differs in %s",
            template.input.where,
            model.input.where,
            some(keys),
        )
