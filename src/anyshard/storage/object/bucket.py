"""Requests to one bucket: how long they are retried, and what their failures become."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from obstore import exceptions
from obstore.store import from_url

from anyshard.errors import CheckpointError, printable
from anyshard.storage.object import credentials

_DENIED = (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError)
_CHANGED = (exceptions.PreconditionError, exceptions.AlreadyExistsError)
_CAUSE = re.compile(r'(?<=message: ")[^"]+|(?<=error: ")[^"]+|InvalidCertificate')

# Never emptied: building a client is slow, and a forked child must not even drop one.
_clients: dict[str, Any] = {}
_first_user: int | None = None


def _client(scheme: str, name: str, request: float, window: float) -> Any:
    """A client that gives one request `request` seconds, and starts no retry after `window`."""
    config, plain = credentials.settings(scheme)
    key = repr((scheme, name, request, window, config, credentials.environment(scheme)))
    if key not in _clients:
        options: Any = {"timeout": timedelta(seconds=request)}
        if plain:
            options["allow_http"] = True
        longest = min(window / 10, 10)
        retries: Any = {
            "max_retries": 1000,
            "retry_timeout": timedelta(seconds=window),
            "backoff": {
                "init_backoff": timedelta(seconds=min(longest / 4, 0.1)),
                "max_backoff": timedelta(seconds=longest),
                "base": 3,
            },
        }
        _clients[key] = from_url(
            f"{scheme}://{name}", **config, client_options=options, retry_config=retries
        )
    return _clients[key]


class Bucket:
    """The connection to one bucket, shared by the stores, readers and writers in it.

    A request ends within half of `timeout`, retries included, so that the job reports the store's
    own error and not a timeout.
    """

    def __init__(self, scheme: str, name: str, timeout: float) -> None:
        self.scheme, self.name, self._timeout = scheme, name, min(timeout, 1200)
        self._clients: dict[bool, Any] = {}
        self._answering = False

    def url(self, key: str) -> str:
        return f"{self.scheme}://{self.name}/{key}".rstrip("/")

    @contextmanager
    def request(self, key: str, *, bulky: bool = False, absent: bool = False) -> Iterator[Any]:
        """Yield obstore's client for one request about `key`, and raise its errors as `OSError`s.

        "Not found" becomes `FileNotFoundError` only with `absent`, which says that the key may be
        missing. The long timeouts apply to `bulky` transfers, and to other requests only while the
        store answers. So a mistyped endpoint fails soon, and cleaning up after an outage does not
        wait it out again.
        """
        global _first_user
        _first_user = _first_user or os.getpid()
        if _first_user != os.getpid():
            raise CheckpointError(
                f"{printable(self.url(key))} cannot be reached from a process that was forked "
                "after its parent used an object store. Start it with the method 'spawn'"
            )
        patient = self._answering or bulky
        try:
            if patient not in self._clients:
                window = self._timeout / 4 if patient else min(self._timeout / 12, 10)
                request = self._timeout / 5 if patient else min(self._timeout / 6, 30)
                self._clients[patient] = _client(self.scheme, self.name, request, window)
            yield self._clients[patient]
        except (exceptions.BaseError, FileNotFoundError, ValueError) as error:
            failure = _translate(error, self.url(key), absent)
            self._answering = failure.errno != errno.EIO
            raise failure from error
        self._answering = True


def _translate(error: Exception, url: str, absent: bool) -> OSError:
    summary, _, detail = str(error).partition("Debug source:")
    text = " ".join(summary.split())[:600]
    if "HTTP error" in text:  # why the connection failed is only in the detail
        causes = ["timed out"] if "TimedOut" in detail else _CAUSE.findall(detail)
        if causes:
            text += f": {causes[-1]}"
    if isinstance(error, FileNotFoundError | exceptions.NotFoundError):
        if absent and "NoSuchBucket" not in text and "ContainerNotFound" not in text:
            return FileNotFoundError(errno.ENOENT, "no such object", url)
    if isinstance(error, _DENIED):
        return PermissionError(errno.EACCES, f"check the credentials: {text}", url)
    if isinstance(error, _CHANGED):
        return OSError(errno.ESTALE, f"it was changed meanwhile: {text}", url)
    return OSError(errno.EIO, text, url)
