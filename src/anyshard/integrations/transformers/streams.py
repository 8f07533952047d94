"""Resumes an `IterableDataset` in the Trainer, which by itself knows only the step."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch.utils.data import IterableDataset
from transformers.trainer_utils import has_length

from anyshard import load
from anyshard.errors import StateMismatchError, log, printable
from anyshard.integrations._prepared import ResumableStream
from anyshard.integrations._prepared_order import note_division
from anyshard.integrations._stream_order import is_from_datasets, node_of, whole
from anyshard.integrations._stream_position import warn_of_count, ways_out

RUN_EPOCH = (  # the parameters of the stock Trainer's method
    *("model", "epoch", "train_dataloader", "steps_in_epoch", "num_update_steps_per_epoch"),
    *("trial", "ignore_keys_for_eval", "start_time", "resume_from_checkpoint", "epochs_trained"),
    "steps_trained_in_current_epoch",
)


@contextmanager
def noting_divisions(accelerator: Any) -> Iterator[None]:
    """Surrounds a call of `train`. A subclass may prepare another stream than `train_dataset`."""
    prepare, own = accelerator.prepare_data_loader, "prepare_data_loader" in vars(accelerator)

    def prepare_and_note(data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        loader = prepare(data_loader, *args, **kwargs)
        note_division(loader, data_loader, accelerator)
        return loader

    accelerator.prepare_data_loader = prepare_and_note
    try:
        yield
    finally:
        del accelerator.prepare_data_loader
        if own:
            accelerator.prepare_data_loader = prepare


def starts_over(trainer: Any, loader: Any) -> bool:
    """Whether the loader's saved position is not wanted, and so must not be refused."""
    return isinstance(loader, ResumableStream) and bool(trainer.args.ignore_data_skip)


def continue_from_position(loader: Any) -> bool:
    """Let a stream go on from its loaded position, if that says more than the Trainer's step."""
    if not isinstance(loader, ResumableStream) or loader.loaded_epoch is None:
        return False
    position = loader.position
    if has_length(loader) and position.remainder is None:
        return False
    position.resuming = True
    return True


def epochs_ahead(loader: Any, epochs_trained: int) -> int:
    """The Trainer takes a run over a stream without a length to be in its first epoch."""
    if not isinstance(loader, ResumableStream) or loader.loaded_epoch is None or has_length(loader):
        return 0
    return loader.loaded_epoch - epochs_trained


def resume_without_position(
    trainer: Any, loader: Any, path: str, contents: Sequence[str] | None
) -> None:
    """Collective: on another number of ranks, give a stream its position from the step, or refuse.

    `contents` are the checkpoint's keys, or None if it is the stock Trainer's.
    """
    args, is_ours = trainer.args, isinstance(loader, ResumableStream)
    stream = getattr(loader, "dataset", None)
    if not isinstance(stream, IterableDataset) or args.ignore_data_skip:
        return
    if is_ours and "data" in (contents or ()):
        return
    ranks = _stock_ranks(path) if contents is None else _saved_ranks(path)
    if ranks in (0, args.world_size):
        return
    if is_ours and _place_by_step(trainer, loader, ranks):
        return
    if is_ours or _may_be_divided_by_files(stream, ranks, args.world_size):
        raise StateMismatchError(
            f"the training stream of {printable(path)} was saved by {ranks} ranks with no position"
            + ways_out("with ignore_data_skip=True")
        )
    warn_of_count()


def _place_by_step(trainer: Any, loader: Any, ranks: int) -> bool:
    """False if it cannot. The total batch size must be the same, as for the stock Trainer."""
    state, per_step = trainer.state, trainer.args.gradient_accumulation_steps
    epoch, steps = 0, state.global_step
    if has_length(loader):
        epoch, steps = divmod(steps, -(-len(loader) // per_step))
    elif (state.epoch or 0) > 1:  # the step does not tell where a later epoch began
        return False
    width = state.train_batch_size * (1 if trainer.accelerator.split_batches else ranks)
    batches, rest = divmod(steps * per_step * loader.position.width, width)
    saved: dict[str, Any] = {"epoch": epoch, "batches": batches, "width": width}
    saved |= {"seed": None, "start": {}, "latest": {}, "now": {}}
    states = [saved] * ranks
    if rest or loader.refusal(states, same_world=False):
        return False
    if batches and width != loader.position.width:  # the accumulation may or may not make up for it
        log.warning(
            "the checkpoint has no position in the stream. Unless its run had %d samples in a step "
            "too, some samples are now skipped or repeated",
            per_step * loader.position.width,
        )
    loader.load_rank_state_dicts(states)
    loader.position.resuming = False  # until the Trainer asks for the rest of the epoch
    return True


def _may_be_divided_by_files(stream: Any, saved_ranks: int, ranks: int) -> bool:
    """For a loader that Accelerate has not prepared. Ranks that take turns can go on by a count."""
    if not is_from_datasets(stream):
        return False
    if ranks > 1 and node_of(stream) is None:
        return True
    strategy, shards = getattr(stream._distributed, "strategy", "auto"), whole(stream).num_shards
    if strategy != "auto":
        return strategy == "shards"
    return any(count > 1 and shards % count == 0 for count in (saved_ranks, ranks))


def _stock_ranks(path: str) -> int:
    """Each rank writes its generators' states. 0 if none did."""
    return len(glob.glob(os.path.join(glob.escape(path), "rng_state*.pth")))


class _RankCount:
    """Takes any saved value, to hear how many ranks saved it. 0 stands for as many as now."""

    ranks = 0

    def state_dict(self) -> None:
        return None

    def load_state_dict(self, state: Any) -> None:
        pass

    def load_rank_state_dicts(self, states: Sequence[Any]) -> None:
        self.ranks = len(states)


def _saved_ranks(path: str) -> int:
    load(path, {"contents": (count := _RankCount())})
    return count.ranks
