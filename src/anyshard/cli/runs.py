"""`ls` and `prune`."""

from typing import Any

from anyshard.cli.terminal import FAILED, Terminal, plural
from anyshard.errors import CheckpointError
from anyshard.run.logs import size_text
from anyshard.run.retention import Keep
from anyshard.storage import locate, open_store
from anyshard.tools import listing
from anyshard.tools.listing import Row

_STYLES = {"damaged": "red", "incomplete": "red", "unfinished": "dim", "foreign": "dim"}


def _fields(row: Row) -> dict[str, Any]:
    fields = {"name": row.name, "step": row.step, "status": row.status}
    fields["problem"] = row.problem or None
    names = ("sequence", "created", "world_size", "layout", "metrics", "lossy")
    fields |= {name: getattr(row.summary, name, None) for name in names}
    return fields | {"bytes": row.nbytes if row.summary else None}


def _cells(row: Row) -> list[str]:
    status = f"{row.status}: {row.problem}" if row.problem else row.status
    if (summary := row.summary) is None:
        return [row.name, "", "", "", "", "", status]
    metrics = (f"{k}={v if v is None else format(v, '.6g')}" for k, v in summary.metrics.items())
    return [
        row.name,
        summary.created.replace("T", " ").replace("+00:00", " UTC"),
        size_text(row.nbytes),
        str(summary.world_size),
        summary.layout,
        " ".join(metrics),
        status + ", lossy" * bool(summary.lossy),
    ]


def ls(out: Terminal, root: str) -> int:
    store, rows = listing.list_run(root)
    checkpoints = [_fields(row) | {"path": locate(store, row.name)} for row in rows]
    newest = next((row.name for row in reversed(rows) if row.status == "committed"), None)
    out.result(root=store.location, newest=newest, checkpoints=checkpoints)
    if not rows:
        out.line(f"{store.location} holds no checkpoint-<step> folders")
        return 0
    body = [_cells(row) for row in rows]
    titles = ("CHECKPOINT", "SAVED", "SIZE", "RANKS", "LAYOUT", "METRICS", "STATUS")
    head = [title * any(cells[i] for cells in body) for i, title in enumerate(titles)]
    styles = {i: _STYLES.get(row.status, "") for i, row in enumerate(rows, 1)}
    out.table([head, *body], right=(2, 3), styles={0: "bold", **styles})
    return 0


def prune(
    out: Terminal,
    root: str,
    last: int | None,
    every: int | None,
    best: str | None,
    mode: Any,
    top: int,
    dry_run: bool,
) -> int:
    if last is None and (every is not None or best is not None):
        raise CheckpointError("--every and --best add to --keep N; give that too")
    if best is None and (mode, top) != ("min", 1):
        raise CheckpointError("--mode and --top describe --best METRIC; give that too")
    keep = None if last is None else Keep(last=last, every=every, best=best, mode=mode, top=top)
    removed, kept, failed = listing.prune(root, keep, dry_run)
    freed, verb = sum(row.nbytes for row in removed), "would remove" if dry_run else "removed"
    out.result(
        root=open_store(root).location,
        dry_run=dry_run,
        removed=[row.name for row in removed],
        kept=[row.name for row in kept],
        failed=[row.name for row in failed],
        bytes=freed,
    )
    out.table(
        [
            [action, row.name, size_text(row.nbytes) if row.summary else "", row.problem]
            for action, rows in ((verb, removed), ("could not remove", failed), ("kept", kept))
            for row in rows
        ],
        right=(2,),
    )
    out.line(f"{verb} {plural(len(removed), 'folder')}, {size_text(freed)}", "bold")
    return FAILED if failed else 0
