"""Prints what a command reports. Text from files is never taken as markup or a control code."""

import json
import logging
import math
import os
import signal
import sys
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

from rich import progress as bars
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from anyshard.cli.common import FAILED
from anyshard.engine.read.scan import QUIET, Progress
from anyshard.errors import CheckpointError, log, printable


class Terminal:
    """The output of one command, and its exit status.

    Results go to stdout. A command gives them both as text (`line`, `table`) and as JSON
    (`result`), and `--json` chooses which is printed. Warnings, progress and errors go to stderr.
    """

    def __init__(self, as_json: bool) -> None:
        self.as_json, self.status = as_json, 0
        self.warnings: list[str] = []
        self._out = Console(soft_wrap=True)
        self._err = Console(soft_wrap=True, stderr=True)

    def line(self, text: str = "", style: str = "") -> None:
        if not self.as_json:
            self._out.print(self._text(text, style))

    def table(
        self,
        rows: Sequence[Sequence[str]],
        right: Collection[int] = (),
        styles: Mapping[int, str] | None = None,
    ) -> None:
        """Print aligned columns, leaving out empty ones. Rows never wrap, so `grep` finds a name.

        `right` numbers the columns that are aligned to the right, and `styles` is by row number.
        """
        cells = [[printable(cell) for cell in row] for row in rows]
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        for number, row in enumerate(cells):
            padded = []
            for i, cell in enumerate(row):
                if widths[i]:
                    pad = " " * (widths[i] - cell_len(cell))
                    padded.append(pad + cell if i in right else cell + pad)
            self.line("  ".join(padded).rstrip(), (styles or {}).get(number, ""))

    def branch(self, last: bool) -> str:
        """What goes before a child in a tree."""
        if self._out.options.ascii_only:
            return "`- " if last else "|- "
        return "└─ " if last else "├─ "

    def result(self, **fields: object) -> None:
        if self.as_json:
            print(json.dumps(_finite(fields), indent=2, allow_nan=False))

    def note(self, text: str, style: str = "yellow") -> None:
        self._err.print(self._text(text, style))

    def _text(self, text: str, style: str) -> Text:
        encoding = self._out.encoding
        return Text(printable(text).encode(encoding, "backslashreplace").decode(encoding), style)

    @contextmanager
    def progress(self, doing: str) -> Iterator[Progress]:
        if not self._err.is_terminal:
            yield QUIET
            return
        columns = (bars.DownloadColumn(), bars.TransferSpeedColumn(), bars.TimeRemainingColumn())
        with bars.Progress(
            doing, bars.BarColumn(), *columns, console=self._err, transient=True
        ) as display:
            yield _Bar(display)


class _Bar(Progress):
    """Shows progress as a bar."""

    def __init__(self, display: bars.Progress) -> None:
        self._display, self._task, self._total = display, display.add_task("", total=None), 0

    def expect(self, nbytes: int) -> None:
        self._total += nbytes
        self._display.update(self._task, total=self._total)

    def advance(self, nbytes: int) -> None:
        self._display.advance(self._task, nbytes)


class _WarningHandler(logging.Handler):
    """Prints the library's warnings, and keeps them for the JSON result."""

    def __init__(self, out: Terminal) -> None:
        super().__init__(logging.WARNING)
        self._out = out

    def emit(self, record: logging.LogRecord) -> None:
        self._out.warnings.append(record.getMessage())
        self._out.note(f"warning: {record.getMessage()}")


def _finite(value: object) -> object:
    """JSON has no NaN or infinity, so they become the strings "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def reporting(as_json: bool) -> Iterator[Terminal]:
    """Surrounds the whole of a command: prints any error as one line, and exits with the status."""
    out = Terminal(as_json)
    handler = _WarningHandler(out)
    log.addHandler(handler)
    main = threading.current_thread() is threading.main_thread()
    # As an exception, so that a job scheduler's signal also removes a half-written result.
    before = signal.signal(signal.SIGTERM, lambda n, _: sys.exit(128 + n)) if main else None
    try:
        yield out
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        out.status = 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        out.status = 128 + signal.SIGINT
    except Exception as error:  # not Python's status 1, which would read as a finding
        known = isinstance(error, CheckpointError | OSError)
        message = str(error) if known else f"{type(error).__name__}: {error}"
        out.note(f"error: {message}", "red")
        out.result(error=message)
        out.status = FAILED
    finally:
        log.removeHandler(handler)
        if before is not None:
            signal.signal(signal.SIGTERM, before)
    sys.exit(out.status)
