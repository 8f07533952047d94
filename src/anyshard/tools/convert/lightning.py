"""`--to lightning`: the file that Lightning's own `Trainer` would have saved at that step.

The state's key "lightning" has Lightning's dict without the weights, optimizers and schedulers,
and under "anyshard" the notes that `integrations/lightning/strategy.py` adds.
"""

import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

from anyshard.errors import some
from anyshard.frameworks.torch import private
from anyshard.interop.writing.job import Job
from anyshard.interop.writing.torchfile import save_file
from anyshard.tools.convert.stock import StockState, refusal, require_exact, require_unshrunk

_SETTINGS = ("hyper_parameters", "datamodule_hyper_parameters")
_LIKE_REPR = re.compile(r"<.+>|[\w.]+\(.*\)", re.DOTALL)


def write(job: Job) -> None:
    require_unshrunk(job)
    state = StockState(job)
    checkpoint = state.of_rank("lightning") if state.has("lightning") else None
    if not isinstance(checkpoint, dict) or "anyshard" not in checkpoint:
        other = "--to trainer" if state.has("contents") else "--to hf or --to torch"
        raise refusal(job, "was not saved whole by anyshard's Lightning Trainer", f"Use {other}")
    require_exact(job)
    notes = checkpoint.pop("anyshard")
    weights = state.of_rank("model") if state.has("model") else {}
    checkpoint["state_dict"] = _with_wrappers(weights, notes.get("compiled", ()))
    checkpoint["state_dict"].update(notes["edits"])
    if "counts" in notes:
        optimizers, schedulers = notes["counts"]
        checkpoint["optimizer_states"] = list(map(state.optimizer, _keys("optimizer", optimizers)))
        checkpoint["lr_schedulers"] = list(map(state.scheduler, _keys("scheduler", schedulers)))
        _note_place_in_epoch(job, checkpoint, notes)
    _drop_our_loaders(checkpoint)
    _drop_text(job, checkpoint, notes.get("as_text"))
    state.report_notes()
    save_file(job, job.name, checkpoint)


def _keys(key: str, count: int) -> list[str]:
    return [f"{key}_{i}" if i else key for i in range(count)]


def _with_wrappers(weights: Mapping[str, Any], compiled: Sequence[str]) -> dict[str, Any]:
    """Our names leave out `torch.compile`'s wrappers. `compiled` has paths like `net._orig_mod`."""

    def wrapped(key: str) -> str:
        for path in sorted(compiled, key=len):
            outer = path.removesuffix("_orig_mod")
            if f"{key}.".startswith(outer) and not f"{key}.".startswith(f"{path}."):
                key = f"{path}.{key[len(outer) :]}".removesuffix(".")
        return key

    result = OrderedDict((wrapped(key), value) for key, value in weights.items())
    if metadata := private.metadata_of(weights):
        private.set_metadata(result, {wrapped(path): own for path, own in metadata.items()})
    return result


def _drop_our_loaders(checkpoint: dict[str, Any]) -> None:
    """Ours each left an empty state. Lightning refuses more states than it has stateful loaders."""
    loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
    if states := [state for state in loop.pop("combined_loader", ()) if state != {}]:
        loop["combined_loader"] = states


def _note_place_in_epoch(job: Job, checkpoint: Mapping[str, Any], notes: Mapping[str, Any]) -> None:
    progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress")
    within = progress and progress["current"]["ready"] and not progress["is_last_batch"]
    if within and (any(notes.get("positions", ())) or notes.get("streams")):
        job.note(
            "this was saved within an epoch. As from its own checkpoints, Lightning starts the "
            "loaders over for the rest of that epoch. Convert an epoch's end to avoid that"
        )
    if notes["gradients"]:
        job.note(
            "this was saved between the batches of one step. As in Lightning's own checkpoints, "
            "the gradients of those batches are left out"
        )


def _drop_text(
    job: Job, checkpoint: dict[str, Any], as_text: Mapping[str, Sequence[str]] | None
) -> None:
    """A hyperparameter that was an object is recorded as its `repr`, which no module can use."""
    for key in _SETTINGS:
        settings = checkpoint.get(key, {})
        if as_text is None:  # an older checkpoint, which does not say
            texts = [n for n, v in settings.items() if type(v) is str and _LIKE_REPR.fullmatch(v)]
            what = "may have been objects, and are only text"
        else:
            texts = [name for name in as_text.get(key, ()) if settings.pop(name, None) is not None]
            what = "were objects, and are left out"
        if texts:
            job.note(f"these {key} {what}. Pass them to load_from_checkpoint: {some(texts)}")
