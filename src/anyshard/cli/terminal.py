"""Everything that reaches the terminal. Text from files is never markup or a control code."""

import json
import logging
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from rich import progress as bars
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from anyshard.engine.read.scan import QUIET, Progress
from anyshard.errors import CheckpointError, printable
from anyshard.run.logs import log

FOUND, FAILED = 1, 2  # exit statuses: damage or a difference, and an error


class Terminal:
    """Results go to stdout, as text or as JSON; notes, progress and errors go to stderr."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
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
        """Aligned columns, one line a row however narrow the terminal: a name stays searchable."""
        cells = [[printable(cell) for cell in row] for row in rows]
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        for number, row in enumerate(cells):
            padded = [
                pad + cell if i in right else cell + pad
                for i, (cell, width) in enumerate(zip(row, widths, strict=True))
                if width
                for pad in [" " * (width - cell_len(cell))]
            ]
            self.line("  ".join(padded).rstrip(), (styles or {}).get(number, ""))

    def branch(self, last: bool) -> str:
        """What goes before a child in a tree."""
        if self._out.options.ascii_only:
            return "`- " if last else "|- "
        return "└─ " if last else "├─ "

    def result(self, **fields: Any) -> None:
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
    def __init__(self, display: bars.Progress) -> None:
        self._display, self._task, self._total = display, display.add_task("", total=None), 0

    def expect(self, nbytes: int) -> None:
        self._total += nbytes
        self._display.update(self._task, total=self._total)

    def advance(self, nbytes: int) -> None:
        self._display.advance(self._task, nbytes)


class _Notes(logging.Handler):
    def __init__(self, out: Terminal) -> None:
        super().__init__(logging.WARNING)
        self._out = out

    def emit(self, record: logging.LogRecord) -> None:
        self._out.warnings.append(record.getMessage())
        self._out.note(f"warning: {record.getMessage()}")


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def run(as_json: bool, command: Callable[[Terminal], int]) -> NoReturn:
    """Run a command, and exit with its status."""
    out = Terminal(as_json)
    notes = _Notes(out)
    log.addHandler(notes)
    main = threading.current_thread() is threading.main_thread()
    # As an exception, so that a job scheduler's signal also removes a half-written result.
    before = signal.signal(signal.SIGTERM, lambda n, _: sys.exit(128 + n)) if main else None
    try:
        status = command(out)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except Exception as error:  # not Python's status 1, which would read as a finding
        known = isinstance(error, CheckpointError | OSError)
        message = str(error) if known else f"{type(error).__name__}: {error}"
        out.note(f"error: {message}", "red")
        out.result(error=message)
        status = FAILED
    finally:
        log.removeHandler(notes)
        if before is not None:
            signal.signal(signal.SIGTERM, before)
    sys.exit(status)
