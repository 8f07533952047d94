"""One blocking save to a folder that the caller names."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from anyshard.engine.commit.catalog import Catalog, CatalogCache, step_of
from anyshard.engine.commit.root import Root
from anyshard.format.codecs import Compress
from anyshard.ranks.team import Team
from anyshard.run.assets import Assets
from anyshard.run.saver import Saver, SaveTarget
from anyshard.run.step_folders import as_step_folder
from anyshard.run.teams import form_team
from anyshard.run.trainer_options import TrainerOptions
from anyshard.state.options import Omit, Only, SaveOptions
from anyshard.storage import Location, open_store, split_location


def save(
    path: Location,
    state: Mapping[Any, Any],
    *,
    weights: str | None = "model",
    only: Only = None,
    omit: Omit = None,
    compress: Compress | None = None,
    assets: Any = None,
    group: Any = None,
    timeout: float = 600,
) -> str:
    """Save `state` to the folder `path`, and wait until it is durable. Every rank calls it.

    A checkpoint that is already there is replaced atomically. A training loop should use a
    `Checkpointer`, which saves in the background.

    Args:
        path: A folder, or an `s3://`, `gs://` or `az://` URL. One named `checkpoint-<step>` joins
            the run in its parent folder.
        state: A dict of modules, optimizers, schedulers, tensors, plain values and objects with
            `state_dict`. Give the objects themselves, not their `state_dict()`.
        weights: The key of the module, or the dict of tensors, that is written as model files,
            which `transformers` opens.
        only: Which of the modules' tensors to save: "trainable", regular expressions, or a
            function of the name.
        omit: "masters" leaves out master weights; "weights" those that their masters reproduce.
        compress: "lossless", or "int8" or "int4" for Adam's moments.
        assets: Files to commit beside the weights: a path, a dict from name to bytes, an object
            with `save_pretrained`, or a list of those.
        group: The process group or device mesh that saves together. By default, all ranks.
        timeout: Seconds without progress after which every rank raises.

    Returns:
        The checkpoint's path.

    Raises:
        CheckpointError: On every rank, if the save fails on any.

    Example:
        >>> anyshard.save("final", {"model": model, "optimizer": optimizer})
    """
    options = TrainerOptions(omit=omit, compress=compress, timeout=timeout)
    return save_with(options, path, state, weights=weights, only=only, assets=assets, group=group)


def save_with(
    given: TrainerOptions,
    path: Location,
    state: Mapping[Any, Any],
    *,
    weights: str | None = "model",
    only: Only = None,
    assets: Any = None,
    group: Any = None,
) -> str:
    """Collective: `save`, with an integration's `checkpoint_options`."""
    options, files = SaveOptions(weights, only, given.omit, given.compress), Assets(assets)
    saver = Saver(form_team(group, given.timeout), memory=0)  # the caller waits: no snapshot
    to = replace(target_at(saver.team, path), assets=files, may_shrink=True, on_save=given.on_save)
    to.root.replicas = given.replicas
    if isinstance(state, Mapping) and "train_state" in state:  # torchtitan's
        to = as_step_folder(to)
    saver.save(state, options, to)
    return to.path


def target_at(team: Team, path: Location) -> SaveTarget:
    """A folder named `checkpoint-<step>` is committed in its run's root. Others are their own."""
    parent, name = split_location(path)
    step, timeout = step_of(name), team.watchdog.timeout
    if step is None:
        return SaveTarget(Root(team, Catalog(open_store(path, timeout), [""])), step=0, name="")
    store = open_store(parent, timeout)
    return SaveTarget(Root(team, Catalog(store, cache=_cache_of(store.location))), step, name)


@lru_cache(maxsize=4)
def _cache_of(root: str) -> CatalogCache:
    """So that a loop of `save` calls need not read every manifest of its root each time."""
    return CatalogCache()
