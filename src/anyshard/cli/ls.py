"""`anyshard ls`."""

from typing import TYPE_CHECKING

from anyshard.cli.common import Json, RunRoot, plural
from anyshard.errors import size_text

if TYPE_CHECKING:
    from anyshard.tools.ls import RunFolder

_TITLES = ("CHECKPOINT", "SAVED", "SIZE", "RANKS", "LAYOUT", "METRICS", "STATUS")
_STYLES = {"damaged": "red", "incomplete": "red", "unfinished": "dim", "foreign": "dim"}
_SUMMARY_KEYS = ("sequence", "created", "world_size", "layout", "metrics", "lossy", "weights_only")
EXAMPLES = ("ls runs/llama", "ls s3://bucket/llama --json")


def ls(root: RunRoot, json: Json = False) -> None:
    """List a run's checkpoints, the newest last, with the best marked and their total size."""
    from anyshard.cli.terminal import reporting
    from anyshard.tools.ls import list_run, total_bytes

    with reporting(json) as out:
        location, folders = list_run(root)
        newest = next((f.name for f in reversed(folders) if f.status == "committed"), None)
        best = next((folder.name for folder in folders if folder.is_best), None)
        total, listed = total_bytes(folders), list(map(_as_json, folders))
        out.result(root=location, newest=newest, best=best, bytes=total, checkpoints=listed)
        if not folders:
            out.line(f"{location} holds no checkpoint-<step> or *.ckpt folders")
            return
        rows = [_row(folder) for folder in folders]
        head = [title if any(row[i] for row in rows) else "" for i, title in enumerate(_TITLES)]
        styles = {i: _STYLES.get(folder.status, "") for i, folder in enumerate(folders, 1)}
        out.table([head, *rows], right=(2, 3), styles={0: "bold", **styles})
        count = sum(folder.summary is not None for folder in folders)
        out.line(f"{size_text(total)} in {plural(count, 'checkpoint')}")


def _as_json(folder: "RunFolder") -> dict[str, object]:
    return {
        "name": folder.name,
        "step": folder.step,
        "status": folder.status,
        "problem": folder.problem or None,
        **{key: getattr(folder.summary, key, None) for key in _SUMMARY_KEYS},
        "bytes": folder.nbytes if folder.summary else None,
        "path": folder.path,
    }


def _row(folder: "RunFolder") -> list[str]:
    status = f"{folder.status}: {folder.problem}" if folder.problem else folder.status
    if (summary := folder.summary) is None:
        return [folder.name, "", "", "", "", "", status]
    if summary.weights_only:
        status += ", weights only"
    if folder.is_best:
        status += ", best"
    metrics = (f"{k}={v if v is None else format(v, '.6g')}" for k, v in summary.metrics.items())
    return [
        folder.name,
        summary.created.replace("T", " ").replace("+00:00", " UTC"),
        size_text(folder.nbytes),
        str(summary.world_size),
        summary.layout,
        " ".join(metrics),
        f"{status}, lossy" if summary.lossy else status,
    ]
