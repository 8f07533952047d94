"""What `save_state` and `load_state` do."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist

from anyshard.errors import CheckpointError, CorruptCheckpointError, log, printable, some
from anyshard.integrations.accelerate import stock
from anyshard.integrations.accelerate.callers import all_are_calling
from anyshard.integrations.accelerate.state import (
    CUSTOM,
    HEADER,
    LOADER,
    first_rank_fallbacks,
    needs_classes,
    state_of,
)
from anyshard.run.state_folders import StateFolders, numbered_path
from anyshard.run.trainer_options import trainer_options
from anyshard.run.trainers import PathSaver

_FINISHED = ("anyshard", "stock")
_TAKEN = (*_FINISHED, "shrunk")
_TRAILING_NUMBER = re.compile(r"(?<!\d)\d{1,18}$")
# With these, Accelerate leaves the models to another library, and gives the hooks none.
_ENGINES = ("FSDP", "DEEPSPEED", "MEGATRON_LM")


class Checkpoints:
    """One accelerator's saves and loads.

    Without `checkpoint_options`, whatever the stock methods accept must keep working. So a save
    that anyshard cannot make becomes a stock folder, with a warning.
    """

    def __init__(self, given: Mapping[str, Any] | None) -> None:
        options = trainer_options(given, own=["background"])
        self.given = None if given is None else dict(given)
        self._in_background = bool((given or {}).get("background", options.overlap))
        if options.memory is None and not self._in_background:
            options = dataclasses.replace(options, memory=0)  # the caller waits, so copy nothing
        self.saver = PathSaver(options)
        self._warned: set[str] = set()
        self.other_ranks: int | None = None  # how many saved the last load, unless as many run now

    def save(self, accelerator: Any, output_dir: Any, **arguments: Any) -> Any:
        """`arguments` are the stock method's others."""
        self.saver.wait()
        naming = accelerator.project_configuration
        root = _numbered_root(accelerator)
        if root is None and output_dir is None:
            raise TypeError("give `output_dir`, or turn on `automatic_checkpoint_naming`")
        path = os.fspath(output_dir) if root is None else numbered_path(root, naming.iteration)
        may_be_alone = root is None and self.given is None and _is_local(path)
        folders = self._folders(accelerator, "save_state", may_be_alone)
        if not naming.save_on_each_node:  # a name with the time in it may differ between ranks
            path = folders.of_first_rank(path)
        expired = [] if root is None else _make_room(folders, root, naming)
        if root is not None and folders.alone:
            accelerator.wait_for_everyone()  # or a slow rank would find the folder taken
        self._write(accelerator, folders, path, arguments)
        for other in expired:
            self.saver.delete(other, accelerator.is_main_process)
        if expired and not self._in_background:
            accelerator.wait_for_everyone()
        naming.iteration += 1
        return Path(path) if _is_local(path) else path

    def _folders(self, accelerator: Any, call: str, may_be_alone: bool) -> StateFolders:
        timeout, is_local_main = self.saver.options.timeout, accelerator.is_local_main_process
        alone = accelerator.num_processes > 1 and not dist.is_initialized()
        if may_be_alone and not alone and accelerator.num_processes > 1:
            is_ddp = accelerator.distributed_type.value.startswith("MULTI_")
            alone = is_ddp and not all_are_calling(call, is_local_main, timeout)
        return StateFolders(timeout, looks=is_local_main, alone=alone)

    def _write(
        self, accelerator: Any, folders: StateFolders, path: str, arguments: dict[str, Any]
    ) -> None:
        weights, reason = None, _reason_for_stock(accelerator, folders, arguments)
        may_be_stock = self.given is None and _is_local(path)
        if reason is None and may_be_stock and folders.any(needs_classes(accelerator)):
            reason = "the state of a registered object has instances of the program's own classes"
        if reason is None:
            replaced = stock.files_in(path) if accelerator.is_local_main_process else {}
            replaces = folders.any(replaced)
            weights, reason = _run_save_hooks(accelerator, folders, path)
        if reason is None:
            try:
                self._start(accelerator, folders, path)
            except CheckpointError as error:
                if not may_be_stock:
                    raise
                reason = f"anyshard refuses this state ({error})"
        if reason is not None:
            if not may_be_stock:
                raise CheckpointError(
                    f"nothing was saved: {reason}, which takes a stock folder. For one, give a "
                    "local path and no `checkpoint_options`"
                )
            self._write_stock(accelerator, folders, path, reason, weights=weights, **arguments)
            return
        if replaces:  # the stock `load_state` would take the old files
            self.saver.flush()
            stock.remove(replaced)
        elif not self._in_background:
            self.saver.wait()
        if _is_local(path) and accelerator.distributed_type.value not in _ENGINES:
            stock.update_model_file(accelerator, path)

    def _write_stock(
        self, accelerator: Any, folders: StateFolders, path: str, reason: str, **arguments: Any
    ) -> None:
        if accelerator.is_main_process and reason not in self._warned:
            self._warned.add(reason)
            log.warning("%s, so `save_state` writes a stock folder", reason)
        stock.save(accelerator, path, alone=folders.alone, **arguments)
        if not folders.alone:
            accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            folders.remove_ours(path)

    def _start(self, accelerator: Any, folders: StateFolders, path: str) -> None:
        state, (parent, name) = state_of(accelerator), _split(path)
        has_export = folders.has_model_files(path)
        state[HEADER] = {
            "keys": list(state),
            "step": accelerator.step,
            "accumulation": accelerator.gradient_accumulation_steps,
            "name": name,
            "ranks": accelerator.num_processes,
        }
        self.saver.root = self.saver.root or parent
        self.saver.save(
            path,
            _number_in(name),
            state,
            weights="model" if "model" in state and not has_export else None,
            assets=folders.our_descriptions(path) if has_export else None,
            over_dcp=True,
            # No later step stands in for a folder such as `best`, so it must not stay in a tier.
            resumable=bool(_TRAILING_NUMBER.search(name)),
        )

    def load(self, accelerator: Any, input_dir: Any, **arguments: Any) -> None:
        """`arguments` are the stock method's others."""
        root = _numbered_root(accelerator)
        if root is None and input_dir is None:
            raise ValueError("No input_dir provided and automatic checkpoint naming is disabled.")
        self.saver.wait(for_copy=True)
        folders = self._folders(accelerator, "load_state", may_be_alone=self.given is None)
        if input_dir is None:
            paths = self._newest_first(folders, root)  # type: ignore[arg-type]
        else:
            paths = self._copies_of(folders, os.path.expanduser(input_dir))
        for path in paths:
            try:
                ranks = self._read(accelerator, folders, path, arguments)
                break
            except CorruptCheckpointError as error:
                if input_dir is not None or path == paths[-1]:
                    raise
                log.warning("passed over %s: %s", printable(path), error)
        self.saver.resumed = path
        self.other_ranks = None if ranks == accelerator.num_processes else ranks
        if root is not None and (input_dir is None or _split(input_dir)[0] == _absolute(root)):
            # The stock method leaves it at 0, and the next save then fails or counts as the oldest.
            taken = [n for n, kind in folders.numbered(root).items() if kind in _TAKEN]
            last = max(taken + [_number_in(_split(other)[1]) for other in paths])
            naming = accelerator.project_configuration
            naming.iteration = max(naming.iteration, last + 1)

    def _newest_first(self, folders: StateFolders, root: str) -> list[str]:
        paths, kinds = [], folders.numbered(root)
        for number, kind in reversed(kinds.items()):
            if kind in _FINISHED:
                paths.append(numbered_path(root, number))
            elif not paths:
                path = printable(numbered_path(root, number))
                log.warning("passed over %s, which is incomplete or has only weights", path)
        if paths := self._with_tier(root, paths):
            return paths
        if "shrunk" in kinds.values():  # programs take a FileNotFoundError for a fresh run
            raise CheckpointError(
                f"the run in {printable(root)} has no checkpoint to resume from, and is not a "
                "fresh run: what it has is weights only. To start a new run from those, choose "
                'another `project_dir`, and call anyshard.load(path, {"model": model})'
            )
        raise FileNotFoundError(f"there is no finished checkpoint in {printable(root)}")

    def _copies_of(self, folders: StateFolders, path: str) -> list[str]:
        """The path, after any later save to it that is still only in the fast tier."""
        fast, (parent, name) = self.saver.options.fast, _split(path)
        if fast is None or not folders.has_tier(parent, fast):  # it may be another run's folder
            return [path]
        there = [path] if folders.kind(path) in _FINISHED else []
        newer = (other for other in self._with_tier(parent, there) if other != path)
        return [*(other for other in newer if _header(folders, other)[0]["name"] == name), path]

    def _with_tier(self, root: str, paths: list[str]) -> list[str]:
        # A saver of its own, since the one that saves may yet be given another root.
        with closing(PathSaver(self.saver.options, root)) as saver:
            return saver.with_tier(paths)

    def _read(
        self, accelerator: Any, folders: StateFolders, path: str, arguments: dict[str, Any]
    ) -> int:
        """Returns the number of processes that saved it."""
        if _is_local(path) and folders.kind(path) in ("stock", "none"):
            return stock.load(accelerator, path, **arguments)
        strict, (header, per_rank) = _is_strict(arguments), _header(folders, path)
        state, keys = state_of(accelerator), header["keys"]
        saved, live = (sum(key.startswith(CUSTOM) for key in side) for side in (keys, state))
        if saved != live:
            raise RuntimeError(
                f"Number of custom checkpoints in folder {printable(path)} does not match the "
                f"number of registered objects: it has {saved}, and {live} are registered. Call "
                "`register_for_checkpointing` with the same objects as the job that saved"
            )
        # Programs prepare loaders as they need them.
        state = {k: v for k, v in state.items() if k in keys or not k.startswith(LOADER)}
        if fallbacks := first_rank_fallbacks(state, per_rank):
            state |= fallbacks
            if accelerator.is_main_process:
                log.warning(
                    "the state of %s differed between the ranks that saved it, and their number "
                    "has changed, so all get rank 0's. To divide the saved states anew, give the "
                    "object load_rank_state_dicts(states)",
                    some(fallbacks),
                )
        if folders.alone:
            del state["rng"]
            log.warning("not all processes called `load_state`, so the generators are not restored")
        with _running_load_hooks(accelerator, path):
            folders.load(path, state, strict=strict)
        # It counts this rank's batches, and another number of them may now make up a step.
        old, new = header["accumulation"], accelerator.gradient_accumulation_steps
        accelerator.step = header["step"] if old == new else header["step"] // old * new
        return int(header["ranks"])


def _is_local(path: Any) -> bool:
    return "://" not in os.fspath(path)


def _absolute(path: Any) -> str:
    text: str = os.fspath(path)
    return os.path.abspath(text) if _is_local(text) else text.rstrip("/")


def _split(path: Any) -> tuple[str, str]:
    return os.path.split(_absolute(path))


def _number_in(name: str) -> int:
    """Accelerate counts no optimizer steps, so the number that ends a name stands for the step."""
    return int(found[0]) if (found := _TRAILING_NUMBER.search(name)) else 0


def _numbered_root(accelerator: Any) -> str | None:
    if not accelerator.project_configuration.automatic_checkpoint_naming:
        return None
    return os.path.join(accelerator.project_dir, "checkpoints")


def _make_room(folders: StateFolders, root: str, naming: Any) -> list[str]:
    """Collective: the folders that `total_limit` drops once the next one is saved."""
    number, limit = naming.iteration, naming.total_limit
    if folders.kind(path := numbered_path(root, number)) in _TAKEN:
        raise ValueError(
            f"Checkpoint directory {printable(path)} ({number}) already exists. Call "
            "`load_state()` first, or set `project_configuration.iteration` to the next number"
        )
    if limit is None:
        return []
    counted = {n: kind for n, kind in folders.numbered(root).items() if kind != "shrunk"}
    others = {n: kind in _FINISHED for n, kind in counted.items() if n != number}
    kept = [number, *(n for n in reversed(others) if others[n])][: max(limit, 1)]
    # An unfinished one among the kept may be on its way from the fast tier.
    dropped = (n for n in others if n not in kept and (others[n] or n < min(kept)))
    return [numbered_path(root, n) for n in dropped]


def _reason_for_stock(
    accelerator: Any, folders: StateFolders, arguments: Mapping[str, Any]
) -> str | None:
    kind = accelerator.distributed_type.value
    if kind in ("XLA", "MEGATRON_LM"):
        return f"the job runs under {kind}"
    if folders.alone:
        return "the processes did not call `save_state` together"
    if not arguments["safe_serialization"]:
        return "safe_serialization=False asks for pickled weights"
    if kind == "DEEPSPEED" and len(arguments) > 1:
        return "there are arguments for DeepSpeed's own `save_checkpoint`"
    return None


def _run_save_hooks(
    accelerator: Any, folders: StateFolders, path: str
) -> tuple[list[Any], str | None]:
    """Collective: the weights as the hooks leave them, and any reason for a stock folder."""
    hooks = _hooks(accelerator._save_model_state_pre_hook, path)
    weights = []
    if hooks:
        os.makedirs(path, exist_ok=True)
        if accelerator.distributed_type.value not in _ENGINES:
            weights = [accelerator.get_state_dict(m, unwrap=False) for m in accelerator._models]
    before = [dict(tensors) for tensors in weights]
    for hook in hooks:
        hook(accelerator._models, weights, path)
    is_same = len(weights) == len(before) and all(
        now.keys() == then.keys() and all(now[key] is then[key] for key in then)
        for now, then in zip(weights, before, strict=True)
    )
    if folders.any(not is_same):
        return weights, "a pre-hook has taken or changed the weights"
    return weights, None


def _hooks(registered: Mapping[int, Any], path: str) -> list[Any]:
    if registered and not _is_local(path):
        raise CheckpointError(
            f"pre-hooks need a local folder, and {printable(path)} is none. Give what they save to "
            "`register_for_checkpointing` instead"
        )
    return list(registered.values())


@contextmanager
def _running_load_hooks(accelerator: Any, path: str) -> Iterator[None]:
    """A model that a hook takes from its list keeps what the hook gave it."""
    offered = [] if accelerator.distributed_type.value in _ENGINES else accelerator._models
    left = list(offered)
    for hook in _hooks(accelerator._load_model_state_pre_hook, path):
        hook(left, path)
    # It must stay in the state, since it names its optimizer's parameters.
    taken = [model for model in offered if model not in left]
    tensors = [t.detach() for model in taken for t in (*model.parameters(), *model.buffers())]
    copies = [tensor.to("cpu", copy=True) for tensor in tensors]
    yield
    for tensor, copy in zip(tensors, copies, strict=True):
        tensor.copy_(copy)


def _header(folders: StateFolders, path: str) -> tuple[dict[str, Any], list[str]]:
    """Collective: the header, and the keys whose states were those of other ranks, one by one."""
    keys = folders.keys(path)
    if HEADER not in keys.saved:
        raise CheckpointError(
            f"{printable(path)} has only weights, or `save_state` did not write it. Load what it "
            'has with anyshard.load(path, {"model": model, ...})'
        )
    state: dict[str, Any] = {HEADER: None}
    folders.load(path, state)
    return dict(state[HEADER]), keys.of_other_ranks


def _is_strict(arguments: Mapping[str, Any]) -> bool:
    """The arguments of `torch.load` have no use here."""
    known = {"load_kwargs", "map_location", "strict", "load_module_strict"}
    if unknown := sorted(arguments.keys() - known):
        raise TypeError(
            f"`load_state` cannot honour {', '.join(unknown)} for anyshard's checkpoint. To load "
            "only a part of it, call anyshard.load(path, state)"
        )
    return bool(arguments.get("strict", arguments.get("load_module_strict", True)))
