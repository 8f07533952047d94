"""Writes this rank's files from its snapshot."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from anyshard.engine.exchange import Round, assemble
from anyshard.engine.output import write_file
from anyshard.engine.plan import File
from anyshard.engine.snapshot import Snapshot
from anyshard.engine.team import Team
from anyshard.format.dtypes import VALUE, Array
from anyshard.format.manifest import DataFile
from anyshard.format.sidecar import Chunk
from anyshard.storage import Store


def write_files(
    team: Team,
    store: Store,
    token: str,
    files: Sequence[File],
    rounds: Sequence[Round],
    snapshot: Snapshot,
) -> list[DataFile]:
    """Write those of `files` that are this rank's, and serve the other ranks' model files."""
    mine = [file for file in files if file.writer == team.rank]

    def state_file(file: File) -> list[DataFile]:
        slots = snapshot.by_file.get(file.stem, [])
        chunks = {
            slot.piece.key: Chunk(
                slot.dtype, (slot.nbytes,) if slot.dtype == VALUE else slot.box.shape, 0
            )
            for slot in slots
        }
        return [write_file(store, file.path(token), chunks, snapshot.stream(slots), team.watch)]

    def model_files() -> list[DataFile]:
        windows, written = assemble(rounds, snapshot, team), []
        try:
            for file in (file for file in mine if file.weights):
                chunks = {
                    w.spec.key or "": Chunk(w.spec.dtype, w.family.shape, 0) for w in file.weights
                }
                data = _first_bytes(windows, sum(w.nbytes for w in file.weights))
                written.append(write_file(store, file.path(token), chunks, data, team.watch))
        finally:
            for _ in windows:  # even if our disk has failed, the other writers need our pieces
                pass
        return written

    tasks: list[Callable[[], list[DataFile]]] = [model_files]
    tasks += [partial(state_file, file) for file in mine if not file.weights]
    return [record for records in team.run(tasks, "writing") for record in records]


def _first_bytes(windows: Iterator[Array], size: int) -> Iterable[Array]:
    while size:
        window = next(windows)
        size -= len(window)
        yield window
