"""The folders of transformers' Trainer and its kin, which stock code and callbacks use too."""

from collections.abc import Iterator
from contextlib import contextmanager

from anyshard.engine.commit.amend import Amendment
from anyshard.engine.commit.catalog import Catalog, step_of
from anyshard.engine.commit.survey import survey
from anyshard.errors import CheckpointError, log, printable, some
from anyshard.format.foreign import MODEL_FILE, REPLACEABLE_FILE
from anyshard.format.foreign import NOTICES_TO_TRAINER as NOTICES_TO_TRAINER
from anyshard.format.manifest import MANIFEST
from anyshard.run.teams import form_team, operation
from anyshard.storage import is_url, open_store, split_location


def is_step_folder(path: str) -> bool:
    return step_of(split_location(path)[1]) is not None


def require_fresh(root: str, output_dir: str) -> None:
    """Collective, for a root with nothing to resume: raise if either folder holds checkpoints.

    What a killed first save of ours has left is none, and nor is a model from `save_model`.
    """
    team = form_team()
    with operation(team, "resume"):
        for folder in dict.fromkeys([root, output_dir]):
            found = survey(team, [Catalog(open_store(folder))])
            names = {*(info.name for info in found.checkpoints), *found.unreadable}
            names.update(filter(_is_more_than_a_model, found.foreign))
            if names:
                raise CheckpointError(
                    f"{printable(folder)} holds {some(sorted(names))}, so this is not a fresh "
                    f"run, but {printable(root)} has no whole checkpoint of a Trainer to resume. "
                    "Give the path of one, or move these away to start afresh"
                )
        if team.rank == 0:
            log.info("no checkpoint in %s, so this is a fresh run", printable(root))


def _is_more_than_a_model(name: str) -> bool:
    return name == MANIFEST or "checkpoint" in name or name.startswith("optimizer")


def has_stock_files(path: str) -> bool:
    """Whether a folder has a stock Trainer's save, or the start of one."""
    return any(
        REPLACEABLE_FILE.fullmatch(name) or name.startswith(("trainer_state", "model_state"))
        for name in open_store(path).list(brief=True)
    )


def remove_exported_model(path: str) -> None:
    """Before a step is saved again: a callback's copy of the old weights would shadow the new."""
    folder = open_store(path)
    if not is_url(path) and MODEL_FILE in folder.list(brief=True):
        folder.delete(MODEL_FILE)


class CallbackEdits:
    """Keeps a checkpoint's checksums true of the small files that callbacks write over.

    The checkpoint resumes either way, so a failure here is only warned of.
    """

    def __init__(self, path: str, timeout: float) -> None:
        self._path, self._timeout = path, timeout
        self._amendment: Amendment | None = None
        root, name = split_location(path)
        if not is_url(path):  # which `save_pretrained` cannot write to
            with self._warning():
                self._amendment = Amendment(open_store(root), name)

    def record(self) -> None:
        if self._amendment is not None:
            with self._warning():
                self._amendment.commit(self._timeout)

    @contextmanager
    def _warning(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:  # it is on another disk, or a callback has moved it away
            pass
        except (OSError, CheckpointError) as error:
            text = "`anyshard verify` may call files that callbacks wrote in %s damaged: %s"
            log.warning(text, printable(self._path), printable(error))
