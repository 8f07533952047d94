"""A run's root as torchtitan lays it out: a `step-<n>` folder a checkpoint, ours or DCP's."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Literal, NamedTuple

from anyshard.engine.commit import folder as folders
from anyshard.engine.commit.catalog import Catalog, step_of
from anyshard.errors import CheckpointError, log, printable
from anyshard.format.foreign import (
    CONFIG,
    DCP_DATA,
    DCP_METADATA,
    MODEL_INDEX,
    NOTICE_TO_DCP,
    STEP_FOLDER,
)
from anyshard.format.names import top
from anyshard.interop.files import Folder
from anyshard.interop.translate.configs import encode_json, parse_config
from anyshard.interop.writing.assets import assets_in, with_dtype
from anyshard.ranks.team import Team
from anyshard.run.assets import Assets
from anyshard.run.saver import SaveTarget
from anyshard.run.teams import form_team, operation
from anyshard.run.trainer_files import delete_tree
from anyshard.storage import Store, open_store, split_location

Kind = Literal["checkpoint", "export", "shrunk", "damaged", "unfinished", "unknown"]


class StepFolder(NamedTuple):
    """One folder in the root.

    Its kind is "checkpoint" if it is ours or DCP's and committed; "export" if it is a model in
    Hugging Face's format; "shrunk" if it was cut down to its weights; "damaged" if it is ours and
    has lost files; "unfinished" if it is what a killed save or removal of ours left; and "unknown"
    for anything else that may hold state.
    """

    step: int
    name: str
    kind: Kind


def as_step_folder(to: SaveTarget) -> SaveTarget:
    """For a folder named `step-<n>`: record that step, and add the notice to DCP."""
    found = STEP_FOLDER.fullmatch(split_location(to.path)[1])
    if found is None:
        return to
    files = {} if to.assets is None else to.assets.read()
    return replace(to, step=int(found[1]), assets=Assets(files | {DCP_METADATA: NOTICE_TO_DCP}))


def export_assets(folder: str, dtype: str) -> dict[str, bytes]:
    """A model folder's config and tokenizer, for an export of weights in `dtype`.

    A failure is only a warning, since it must not cost a run its last save.
    """
    try:
        files = assets_in(Folder(Team(), open_store(folder)))
        if CONFIG in files:
            config = parse_config(files[CONFIG])
            config.pop("quantization_config", None)  # torchtitan dequantizes as it loads
            files[CONFIG] = with_dtype(encode_json(config), dtype)
        return Assets(files).read()
    except (OSError, CheckpointError) as error:
        text = "the export lacks the config and tokenizer of %s, so copy them beside it. Cause: %s"
        log.warning(text, printable(folder), printable(error))
        return {}


def agree_on_folders(root: str) -> list[StepFolder]:
    """Collective: what rank 0 sees in the root, the highest step first."""
    team = form_team()
    with operation(team, "resume"):
        found: list[StepFolder] = []
        if team.rank == 0:
            found = team.call(lambda: list_folders(open_store(root)), f"listing {printable(root)}")
        return team.broadcast(lambda: found, list[StepFolder])


def list_folders(root: Store) -> list[StepFolder]:
    catalog, found = Catalog(root), []
    for name, item in root.list(brief=True).items():
        if not item.is_folder:
            continue
        if match := STEP_FOLDER.fullmatch(name):
            found.append(StepFolder(int(match[1]), name, _kind(catalog, name)))
        elif (step := step_of(name)) is not None:  # a Checkpointer's
            found.append(StepFolder(step, name, "unknown"))
    return sorted(found, reverse=True)


def _kind(catalog: Catalog, name: str) -> Kind:
    info = catalog.look(name)
    if info.status == "denied":
        raise CheckpointError(info.problem)
    if info.status == "damaged":
        return "damaged"
    if info.checkpoint is not None:
        if info.checkpoint.weights_only:
            return "shrunk"
        if not info.checkpoint.whole:
            return "damaged"
        is_export = MODEL_INDEX in info.files and _has_only_weights(catalog.root.child(name))
        return "export" if is_export else "checkpoint"
    files = catalog.root.list(name, brief=True)
    # Even with our marker in it: DCP's checkpoint is whole until a save over it has committed.
    if DCP_METADATA in files and any(map(DCP_DATA.fullmatch, files)):
        return "checkpoint"
    if info.is_leftover:
        return "unfinished"
    return "export" if MODEL_INDEX in files else "unknown"


def _has_only_weights(folder: Store) -> bool:
    manifest = folders.read_manifest(folder)
    return all(top(name) == manifest.weights for name in manifest.tensors)


def prune(
    root: str, *, saved: int, keep: int, damaged: Collection[int], is_exempt: Callable[[int], bool]
) -> None:
    """On one rank, once the step `saved` is durable. A failure is only a warning.

    The last `keep` whole checkpoints up to that step stay, or all if `keep` is 0. Steps that a load
    found `damaged` do not count. Later steps, links and other tools' unknown folders stay too.
    """
    try:
        store = open_store(root)
        links = {name for name, item in store.list(brief=True).items() if item.is_link}
        # On a write-back mount the newest may not be uploaded yet, so nothing goes on its word.
        last = saved - 1 if store.write_back else saved
        found = [folder for folder in list_folders(store) if folder.step <= last]
        whole = [f.step for f in found if f.kind in ("checkpoint", "export")]
        whole = [step for step in whole if step not in damaged]
        oldest_kept = whole[keep - 1] if 0 < keep <= len(whole) else 0

        def is_expired(folder: StepFolder) -> bool:
            if folder.kind == "unfinished":
                return True
            if folder.step >= oldest_kept or is_exempt(folder.step):
                return False
            return folder.kind != "unknown" or _is_unfinished_dcp(store, folder.name)

        for folder in found:
            if folder.name not in links and is_expired(folder):
                _delete(store, folder.name)
    except (OSError, CheckpointError) as error:
        log.warning("could not prune %s: %s", printable(root), printable(error))


def _is_unfinished_dcp(root: Store, name: str) -> bool:
    files = root.list(name, brief=True)
    return bool(STEP_FOLDER.fullmatch(name)) and all(DCP_DATA.fullmatch(file) for file in files)


def _delete(root: Store, name: str) -> None:
    """In an order that never leaves a folder which looks whole and is not."""
    folder, info = root.child(name), Catalog(root, brief=True).look(name)
    if info.summary is not None and not folders.remove(folder, info.summary):
        return  # a follower holds it
    for entry_file in (DCP_METADATA, MODEL_INDEX):
        folder.delete(entry_file)
    if info.is_leftover:
        folders.clean(folder, None)
    delete_tree(folder)
