"""DCP's `save` and `async_save`."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.staging import BlockingAsyncStager, DefaultStager
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType, AsyncSaveResponse

from anyshard.frameworks.torch.fingerprints import fingerprint_of
from anyshard.integrations.dcp import arguments, leaves, wrappers
from anyshard.integrations.dcp.arguments import PathLike
from anyshard.integrations.dcp.exceptions import as_dcp_error, dcp_errors
from anyshard.integrations.dcp.groups import note_save, ranks_of, saver_for, wait_for_saves
from anyshard.integrations.dcp.results import metadata_of
from anyshard.run.fqns import FqnSave, OwnEntry, Ranks, Saved, StateDicts
from anyshard.run.trainer_options import state_dict_options


def save(
    state_dict: Mapping[str, Any],
    storage_writer: Any = None,
    *,
    checkpoint_id: PathLike | None = None,
    planner: Any = None,
    process_group: Any = None,
    no_dist: bool = False,
    use_collectives: bool = True,
    weights: str | None = "model",
    assets: Any = None,
    checkpoint_options: Mapping[str, Any] | None = None,
) -> Metadata:
    """Save a state dict, and wait until it is durable. Every rank calls it.

    Args:
        state_dict: Tensors, plain values and `Stateful` objects, nested in dicts and lists.
        storage_writer: A plain `FileSystemWriter`, which stands for its `path` and `overwrite`.
        checkpoint_id: A folder, or an `s3://`, `gs://` or `az://` URL. A checkpoint that is there
            is replaced atomically.
        planner: A plain `DefaultSavePlanner`, or None.
        process_group: The ranks that save together. By default, all.
        no_dist: Save without the other ranks.
        use_collectives: If False, a load gives each rank its own value of what differs between the
            ranks. They still meet.
        weights: The key of the dict of tensors that is written as model files. It may also be in
            a top-level `Stateful`'s state dict. DCP has no such argument.
        assets: Files to commit beside the weights, as for `anyshard.save`. Nor has DCP this one.
        checkpoint_options: A dict with any of `Checkpointer`'s `compress="lossless"`, `memory`,
            `replicas`, `timeout` and `on_save`. This too is anyshard's own.

    Returns:
        The FQN, shape, dtype and stored chunks of everything that the ranks have saved.

    Raises:
        CheckpointException: On every rank, if the save fails on any. It is a `CheckpointError` too.

    Example:
        dcp.save({"app": AppState(model, optimizer)}, checkpoint_id="checkpoint")
    """
    walk, options = leaves.Walk(), state_dict_options(checkpoint_options)
    with dcp_errors():
        to = arguments.destination(checkpoint_id, storage_writer, planner)
        wait_for_saves(to.path)
        state = _with_state_dicts(state_dict)
        request = FqnSave(
            path=to.path,
            overwrite=to.overwrite,
            ranks=_ranks(process_group, no_dist, checkpoint_options),
            state=partial(_take_apart, walk, state, by_rank=not use_collectives),
            weights=_weights_path(state_dict, state, weights),
            assets=assets,
            options=options,
        )
        return metadata_of(saver_for(process_group, no_dist).save(request), walk)


def async_save(
    state_dict: Mapping[str, Any],
    *,
    checkpoint_id: PathLike | None = None,
    storage_writer: Any = None,
    planner: Any = None,
    process_group: Any = None,
    async_checkpointer_type: AsyncCheckpointerType = AsyncCheckpointerType.THREAD,
    async_stager: Any = None,
    no_dist: bool = False,
    use_collectives: bool = True,
    weights: str | None = "model",
    assets: Any = None,
    checkpoint_options: Mapping[str, Any] | None = None,
) -> Future[Metadata] | AsyncSaveResponse:
    """Copy a state dict, and save the copy in the background. Every rank calls it.

    The state may change once this returns. It first waits for the process group's last save, whose
    plan and buffer it reuses. The interpreter waits for the last save before it exits.

    Args:
        async_checkpointer_type: Either is accepted, and a thread writes.
        async_stager: DCP's own stagers are not run, since the save has a buffer of its own. What
            any other stages is saved in place of the state.

    The other arguments are those of `save`.

    Returns:
        A future of what `save` returns or raises. If the stager stages in the background, an
        `AsyncSaveResponse` with that future, whose staging is already complete.

    Example:
        future = dcp.async_save(state_dict, checkpoint_id=f"run/step-{step}")
    """
    walk, options = leaves.Walk(), state_dict_options(checkpoint_options)
    with dcp_errors():
        to = arguments.destination(checkpoint_id, storage_writer, planner)
        wait_for_saves(to.path)
        state, is_response = _stage(_with_state_dicts(state_dict), async_stager)
        request = FqnSave(
            path=to.path,
            overwrite=to.overwrite,
            ranks=_ranks(process_group, no_dist, checkpoint_options),
            state=partial(_take_apart, walk, state, by_rank=not use_collectives),
            weights=_weights_path(state_dict, state, weights),
            assets=assets,
            options=options,
        )
        task, saved = saver_for(process_group, no_dist).start(request)
    note_save(task, to.path)
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    task.add_done_callback(partial(_complete, future, saved, walk))
    if not is_response:
        return future
    staged: Future[None] = Future()
    staged.set_result(None)
    return AsyncSaveResponse(staging_completion=staged, upload_completion=future)


def save_state_dict(
    state_dict: Mapping[str, Any],
    storage_writer: Any,
    process_group: Any = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    planner: Any = None,
) -> Metadata:
    """DCP's older name for `save`. `coordinator_rank` has no effect."""
    return save(
        state_dict, storage_writer, planner=planner, process_group=process_group, no_dist=no_dist
    )


def _ranks(group: Any, no_dist: bool, options: Mapping[str, Any] | None) -> Ranks:
    """With the group's timeout, unless the options have one."""
    ranks = ranks_of(group, no_dist)
    return replace(ranks, timeout=(options or {}).get("timeout", ranks.timeout))


def _with_state_dicts(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """The state with the `state_dict()` of each top-level object in its place."""
    arguments.check_state(state_dict)
    return {k: v.state_dict() if leaves.is_stateful(v) else v for k, v in state_dict.items()}


def _stage(state: dict[str, Any], stager: Any) -> tuple[dict[str, Any], bool]:
    """What to save, and whether DCP would have staged it in the background."""
    if stager is None or type(stager) is BlockingAsyncStager:
        return state, False
    if type(stager) is DefaultStager:
        return state, stager._config.use_async_staging
    staged = stager.stage(state)
    if isinstance(staged, Future):
        return staged.result(), True
    if stager.should_synchronize_after_execute:
        stager.synchronize_staging()
    return staged, False


def _weights_path(
    given: Mapping[str, Any], state: Mapping[str, Any], weights: str | None
) -> tuple[str, ...] | None:
    """The keys that lead to the weights in `state`, which has the state dicts of `given`."""
    if weights is None:
        return None
    if not isinstance(weights, str):
        raise TypeError(f"`weights` is a key of the state or None, not a {type(weights).__name__}")
    if weights not in state:
        for key, value in state.items():
            if leaves.is_stateful(given.get(key)) and isinstance(value, Mapping):
                if weights in value:
                    return key, weights
    return (weights,)


def _take_apart(walk: leaves.Walk, state: Mapping[str, Any], by_rank: bool) -> StateDicts:
    tensors: list[torch.Tensor] = []
    values: list[object] = []

    def visit(fqn: str, container: Any, key: Any, value: Any) -> object:
        if isinstance(value, torch.Tensor) and not leaves.is_plain(value):
            value = wrappers.unwrapped(value)
            if leaves.describes_itself(value):
                value = leaves.chunks_to_save(fqn, value)
            elif (shard := wrappers.packed_shard(value)) is not None:
                tensors.append(value)  # which leaves the state without a fingerprint
                values.append(shard.local)
                return {shard.key: OwnEntry(shard.local)}
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            return value
        values.append(value.state_dict() if leaves.is_stateful(value) else value)
        return OwnEntry(values[-1])

    nested = walk.copy(state, visit)
    fingerprint = fingerprint_of(tensors, walk.outline)
    return StateDicts(nested=nested, values=values, fingerprint=fingerprint, by_rank=by_rank)


def _complete(future: Future[Metadata], saved: Saved, walk: leaves.Walk, task: Future[str]) -> None:
    try:
        task.result()
        future.set_result(metadata_of(saved, walk))
    except BaseException as error:
        future.set_exception(as_dcp_error(error))
