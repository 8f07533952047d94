"""Calls a model's `load_state_dict` with a checkpoint's keys."""

import inspect
from collections import Counter, OrderedDict
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from functools import cached_property, partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from anyshard.engine.shards import LocalShard
from anyshard.errors import CheckpointError, log, printable
from anyshard.format.dtypes import DTYPES
from anyshard.frameworks.torch import devices, private, tensors
from anyshard.frameworks.torch.protocol import bitsandbytes, detection, memory
from anyshard.frameworks.torch.protocol.lazy_reads import LazyReads
from anyshard.frameworks.torch.protocol.leftovers import LeftoverKeys
from anyshard.frameworks.torch.protocol.model import Model, OpenModel, opened, patch
from anyshard.frameworks.torch.protocol.saving import Item, trace
from anyshard.frameworks.torch.protocol.undo import UndoLog
from anyshard.layout import Layout
from anyshard.state.frontend.modules import ModuleTensor, OpaqueMember
from anyshard.state.frontend.protocol import Loader, LoadOutcome, SavedStateDict

# Tensors that the code computes with are read one by one. So small ones are read together first.
SMALL_BYTES, SMALL_TOTAL = 64 << 10, 16 << 20
_TORCHS_ERROR = "Error(s) in loading state_dict"


class TorchLoader(Loader):
    """Builds the state dict, calls `load_state_dict` once, and reports what came of it."""

    _view: OpenModel
    _lazy: LazyReads

    def __init__(self, model: Model, saved: SavedStateDict) -> None:
        self._model, self._saved = model, saved
        self._log = UndoLog(model.outer.modules())
        self._by_path = {member.path: member for member in model.members}
        self._outcome = LoadOutcome()
        self._supplied: set[str] = set()  # keys whose values are the live model's
        self._reported = False  # torch has reached the end of its own loading

    @property
    def can_undo(self) -> bool:
        return self._log.is_complete

    def undo(self) -> None:
        self._log.undo()

    def run(self) -> LoadOutcome:
        model, outcome = self._model, self._outcome
        model.prepare()
        with opened(model) as self._view:
            lazy = self._lazy = LazyReads(self._view, self._saved, self._log)
            try:
                self._load(self._state_dict())
            except CheckpointError:
                raise
            except Exception as error:
                log.debug("the loading code of %s failed", model.name, exc_info=True)
                outcome.problems.append(_describe(model.name, error))
            vars(self).pop("_template", None)
            outcome.problems += lazy.problems
            if not outcome.problems:
                lazy.read()  # those that the code has kept
        outcome.deferred, outcome.written = lazy.deferred, lazy.written
        outcome.tied = {} if model.saves else lazy.sources  # saving code may set ties apart
        outcome.copy_out = self._copy_out
        outcome.finish = self._finish
        return outcome

    def _copy_out(self, member: ModuleTensor, into: LocalShard) -> None:
        layout = member.local.layout
        if member in self._view.hollow:
            layout = Layout.whole(layout.shape)
        memory.copy_into(into, self._view.tensors[member], layout)

    def _finish(self) -> None:
        for member in self._lazy.filled - self._lazy.deferred.keys():
            self._copy_out(member, member.local)
        for member in self._model.members:
            own = dict(private.parameters(member.owner).items())
            now = own.get(member.path.rpartition(".")[2])
            if member.is_parameter and now is not member.tensor and member not in self._view.hollow:
                for hook in private.state_hooks(member.owner)[3].values():
                    if detection.is_wrappers(hook):  # FSDP2 must learn of the new parameter
                        private.run_load_hook(hook, member.owner)

    @cached_property
    def _template(self) -> dict[str, Item]:
        """The live state dict. The saving code runs for it, so it is made only if it is needed."""
        with self._lazy.watching():
            return self._live_items()

    def _live_items(self) -> dict[str, Item]:
        """A load must not keep what saving code does to the model, such as refreshing a buffer."""
        with self._lazy.reverting():
            return trace(self._model, self._view, self._lazy.readable)[0]

    def _patterns(self) -> dict[str, Any]:
        others = ((k, item.value) for k, item in self._template.items())
        return {
            k: _without_values(value)
            for k, value in others
            if k not in self._saved.tensors and not isinstance(value, Tensor)
        }

    def _state_dict(self) -> dict[str, Any]:
        """By torch's keys."""
        model, saved, view = self._model, self._saved, self._view
        # Only the live state dict can tell how other keys are sharded, or what they are called.
        placed = view.is_wrapped or not (all(map(_is_plain, model.members)) or self._has_members())
        if model.saves and model.reads_keys and placed:
            patterns = self._patterns()
        else:
            patterns = {key: _without_values(o.state_dict()) for key, o in model.objects.items()}
        found = saved.read_values(patterns, self._patterns)
        is_raw = self._is_raw(found)
        direct = self._defer_directly(is_raw)
        if is_raw:  # torch cannot tell what is missing, since it is given the live state dict
            self._supplied.update(self._by_path)
            self._outcome.missing += [m.path for m in self._absent({*saved.tensors, *found})]
        absent = [m for m in model.members if m.path not in saved.tensors and m.path not in found]
        lacking = any(map(self._is_left_out, absent))
        template: Mapping[str, Item] = {}
        if model.saves and (is_raw or (model.reads_keys and (lacking or placed))):
            template = self._template
        keys = [key for key in saved.tensors if key not in direct]
        found |= {key: self._stand_in(key, template.get(key)) for key in keys}
        self._read_small(keys)
        if template:
            self._supply_items(found, template, is_raw)
        else:
            self._supply_members(found, absent)
        order = {key: i for i, key in enumerate(template or self._by_path)}
        state: Any = OrderedDict(
            (template[key].key if key in template else self._torch_key(key), found[key])
            for key in sorted(found, key=lambda key: order.get(key, len(order)))
        )
        metadata = {path: self._metadata(path, module) for path, module in view.modules.items()}
        if any(own is not None for own in metadata.values()):
            private.set_metadata(state, metadata)
        return state  # type: ignore[no-any-return]

    def _has_members(self) -> bool:
        """Whether each saved key is a member as it is, whose sharding we know without any code."""
        saved, model = self._saved, self._model
        known = all(key in self._by_path or key in model.objects for key in saved.entries)
        return known and not saved.may_be_transformed

    def _torch_key(self, key: str) -> str:
        return self._view.theirs(key) if key in self._by_path else self._view.theirs_once(key)

    def _metadata(self, path: str, module: torch.nn.Module) -> dict[str, Any] | None:
        if self._saved.is_raw:
            return {"version": private.module_version(module)}
        return self._saved.metadata(*self._view.spellings(path))

    def _is_raw(self, values: Mapping[str, Any]) -> bool:
        """Whether the checkpoint has this model's members without what its saving code does."""
        if not (self._saved.is_raw and self._model.saves):
            return False
        # A user may have saved a state dict, or an older model that the loading code converts.
        keys = {*self._saved.tensors, *values}
        return not any(self._is_in_other_keys(member, keys) for member in self._absent(keys))

    def _absent(self, keys: Collection[str]) -> list[ModuleTensor]:
        """The members that the checkpoint should have, and has not among these keys."""
        return [m for m in self._model.members if m.path not in keys and not self._is_left_out(m)]

    def _is_in_other_keys(self, member: ModuleTensor, keys: set[str]) -> bool:
        """Whether the model's own code may explain why a member's name is not among the keys."""
        if keys.issuperset(key for key, item in self._template.items() if member in item.sources):
            return True
        unknown = keys - self._template.keys() - self._by_path.keys()
        above = tuple(prefix for prefix in self._coded_prefixes if member.path.startswith(prefix))
        return any(key.startswith(above) for key in unknown)

    @cached_property
    def _coded_prefixes(self) -> list[str]:
        """How the keys of each module that has its own code begin."""
        coded, view = {id(module) for module, _ in self._model.coded}, self._view
        paths = (path for path, module in view.modules.items() if id(module) in coded)
        return [view.ours(f"{path}.") if path else "" for path in paths]

    def _defer_directly(self, is_raw: bool) -> set[str]:
        """Note copies for what is stored as it is in memory. Returns the keys that this takes.

        That is the parts of quantized weights, and all members if no saving code ran for them.
        """
        saved, direct = self._saved, set()
        for member in self._model.members:
            if type(member) is OpaqueMember:
                for part in member.parts:
                    if part.path in saved.tensors:
                        self._lazy.deferred[part] = part.path
                        direct.add(part.path)
                    elif saved.selects(member):
                        self._outcome.missing.append(part.path)
            elif is_raw and member.path in saved.tensors:
                first = self._lazy.member_of(self._view.tensors[member]) or member
                self._lazy.deferred[first] = member.path
                self._lazy.kept.add(member.identity)
                direct.add(member.path)
        return direct

    def _stand_in(self, key: str, item: Item | None) -> Tensor:
        """A hollow tensor, sharded as the live value with its key is."""
        dtype, shape, origin = self._saved.tensors[key]
        member = self._by_path.get(key) if item is None else item.member
        like: Any = item.value if item else member and self._view.tensors[member]
        if member is not None and member not in self._view.hollow:
            if type(member) is not OpaqueMember and member.local.layout.shape == shape:
                if tensors.is_opaque(type(like)):  # no rank can make another, so it stands in
                    self._lazy.deferred[member] = key
                    return self._view.tensors[member]
                tensor = tensors.empty_like(like.detach(), dtype, tuple(like.shape))
                return self._lazy.hollow(key, _plain(tensor), member.local.layout)
        if isinstance(like, Tensor) and tensors.local_tensor(like) is not like:
            if tuple(like.shape) == shape and memory.signature(like) is not None:
                tensor = tensors.empty_like(like, dtype, shape)
                return self._lazy.hollow(key, tensor, tensors.local_of(tensor, key).layout)
        tensor = tensors.empty(dtype, shape, devices.place_of(origin))
        return self._lazy.hollow(key, tensor, Layout.whole(shape))

    def _read_small(self, keys: list[str]) -> None:
        if self._saved.has_masters or any(m.master for m in self._model.members):
            return  # only a noted copy fills a master from the saved tensor
        small, left = [], SMALL_TOTAL
        names = Counter(member.identity for member in self._model.members)
        for key in keys:
            if key in self._by_path and names[self._by_path[key].identity] > 1:
                continue  # only noted copies are compared
            dtype, shape, _ = self._saved.tensors[key]
            if (size := prod(shape) * DTYPES[dtype].size) <= min(SMALL_BYTES, left):
                small.append(key)
                left -= size
        self._lazy.read(small)

    def _is_left_out(self, member: ModuleTensor) -> bool:
        """Whether the checkpoint rightly has no key for it."""
        return not self._saved.selects(member) or bool(getattr(member, "parts", ()))

    def _supply_members(self, state: dict[str, Any], absent: list[ModuleTensor]) -> None:
        """The code may count on keys that `only` left out, so those get the live values."""
        for member in filter(self._is_left_out, absent):
            if self._model.saves:  # under an unknown key; but then no code looks at it
                self._supplied.add(member.path)
            elif member.path not in state:
                state[member.path] = self._view.tensors[member]
                self._supplied.add(member.path)

    def _supply_items(self, state: dict[str, Any], items: Mapping[str, Item], raw: bool) -> None:
        for key, item in items.items():
            left_out = bool(item.sources) and all(map(self._is_left_out, item.sources))
            if key not in state and (left_out or raw):
                state[key] = item.value
                self._supplied.add(key)
                if key in self._by_path or not any(s.path in state for s in item.sources):
                    self._lazy.kept.update(source.identity for source in item.sources)

    def _load(self, state: dict[str, Any]) -> None:
        root, lazy, outcome = self._view.root, self._lazy, self._outcome
        unseen = len(outcome.missing)  # keys that the code is not told of, and so cannot excuse
        code = detection.code_of(root)
        overridden = code is not None and "load_state_dict" in code.methods
        options = _options(root.load_state_dict, keep_default=self._saved.strict and overridden)
        with ExitStack() as stack:
            for module in filter(bitsandbytes.is_quantized, self._view.modules.values()):
                keep = self._log.keep_attributes
                hook = partial(bitsandbytes.load_scales, module, self._is_kept, keep)
                patch(stack, private.state_hooks(module)[2], bitsandbytes, hook)
            hook = partial(self._report, dict(state))
            patch(stack, private.state_hooks(root)[3], self, hook)
            try:
                with lazy.watching():
                    result = root.load_state_dict(state, **options)
            except RuntimeError as error:
                if not ((outcome.missing or outcome.unexpected) and _only_names_keys(error)):
                    raise
                return
        if not self._reported and hasattr(result, "missing_keys"):
            self._report(state, root, result)
        if overridden and self._saved.strict:  # it has accepted what it did not raise for
            outcome.tolerated += outcome.missing[unseen:]
            del outcome.missing[unseen:]
            if not self._saved.is_shared:
                outcome.tolerated += outcome.unexpected
                outcome.unexpected = []

    def _is_kept(self, tensor: Tensor) -> bool:
        """Whether a member is to stay as it is, since the checkpoint lacks it."""
        with private.unobserved():
            member = self._lazy.member_of(tensor)
        if member is None or member.path in self._saved.tensors:
            return False
        return member.path in self._supplied

    def _report(self, state: dict[str, Any], _module: Any, keys: Any) -> None:
        """The last post-hook: settle the keys that are left, before torch raises for them."""
        self._reported = True
        left = LeftoverKeys(self._model, self._view, keys, self._supplied)
        if self._model.saves and (keys.missing_keys or keys.unexpected_keys):
            left.settle(state, self._live_items)
        self._outcome.missing += map(self._view.ours, keys.missing_keys)
        self._outcome.unexpected += map(self._view.ours, keys.unexpected_keys)
        self._outcome.tolerated += left.tolerated
        if self._saved.is_shared:
            keys.unexpected_keys.clear()


def _is_plain(member: ModuleTensor) -> bool:
    """Whether the code sees the whole tensor."""
    whole = member.local.layout.is_whole and member.declared is None
    return whole and tensors.local_tensor(member.tensor) is member.tensor


def _plain(tensor: Tensor) -> Tensor:
    """A file's tensors are of no subclass, unless they are distributed."""
    return tensor.as_subclass(Tensor) if tensors.local_tensor(tensor) is tensor else tensor


def _without_values(value: Any) -> Any:
    """Extra state as a pattern for the saved one, whose tensors must not be the live ones."""
    if isinstance(value, Tensor):
        return torch.empty_like(value)
    if type(value) in (dict, OrderedDict):
        return type(value)((key, _without_values(item)) for key, item in value.items())
    return type(value)(map(_without_values, value)) if type(value) in (list, tuple) else value


def _options(load_state_dict: Any, keep_default: bool) -> dict[str, bool]:
    """An override's own default for `strict` holds in a strict load. It may have none."""
    choices = [{}, {"strict": True}] if keep_default else [{"strict": False}, {}]
    return next((options for options in choices if _takes(load_state_dict, options)), {})


def _takes(function: Any, options: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(function).bind({}, **options)
    except TypeError:
        return False
    return True


def _only_names_keys(error: RuntimeError) -> bool:
    first, *lines = str(error).splitlines()
    return first.startswith(_TORCHS_ERROR) and all(" key(s) in " in line for line in lines)


def _describe(name: str, error: Exception) -> str:
    text = " ".join(str(error).split())
    if text.startswith(_TORCHS_ERROR):
        return f"in {printable(name)}, {printable(text.partition(': ')[2][:600])}"
    what = f"{type(error).__name__}: {printable(text[:600])}"
    return f"the loading code of {printable(name)} raised {what}"
