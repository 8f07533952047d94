"""Makes the Trainer's `log_level` apply to anyshard's messages too."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from anyshard.errors import log

_theirs = logging.getLogger("transformers")


class _ToTransformers(logging.Handler):
    """Passes records to the handlers of transformers' logger."""

    def emit(self, record: logging.LogRecord) -> None:
        _theirs.handle(record)


@contextmanager
def following_log_level() -> Iterator[None]:
    """Show saves and loads if transformers shows its own, unless the user has set our level."""
    if log.level or log.isEnabledFor(logging.INFO) or not _theirs.isEnabledFor(logging.INFO):
        yield
        return
    handler = _ToTransformers()
    log.setLevel(logging.INFO)
    if not log.hasHandlers():
        log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)
