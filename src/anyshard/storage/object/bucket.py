"""Requests to one bucket, and the second tries that obstore does not make by itself."""

import errno
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from anyshard.errors import CheckpointError, printable
from anyshard.storage.base import TRIES, TransientError
from anyshard.storage.object import aws, failures
from anyshard.storage.object.connection import (
    Connection,
    Patience,
    connect,
    current_settings,
    limits,
)

T = TypeVar("T")
Request = Callable[[Any], T]  # takes obstore's client

_first_user: int | None = None


class Bucket:
    """One bucket, shared by the stores, readers and writers in it.

    It keeps the settings that it first found. Only when the server refuses a request does it look
    for renewed credentials, or for the bucket's region.

    Attributes:
        window: The seconds after which no retry of a request starts.
        refused_conditions: The forms of conditional write that the server has not accepted.
        failed_copy_bytes: The size of the smallest object that the server has failed to copy.
    """

    def __init__(self, scheme: str, name: str, timeout: float) -> None:
        self.scheme, self.name, self._timeout = scheme, name, timeout
        self.window = limits(Patience.FULL, timeout).window
        self.refused_conditions: set[str] = set()
        self.failed_copy_bytes = float("inf")
        self._connection: Connection | None = None
        self._region: str | None = None  # if the server has corrected it
        self._answering = False

    @property
    def server(self) -> tuple[str | None, str | None]:
        """The endpoint and Azure's account, which a URL leaves out. It makes no request."""
        used = self._connection
        settings = used.settings if used else current_settings(self.scheme, self.name)
        return settings.endpoint, settings.config.get("account_name")

    def url(self, key: str) -> str:
        return f"{self.scheme}://{self.name}/{key}".rstrip("/")

    def call(self, key: str, request: Request[T], bulky: bool = False, absent: bool = False) -> T:
        """Make a repeatable request about `key`, with retries. Failures are `OSError`s.

        "Not found" becomes `FileNotFoundError` only with `absent`, which says that the key may be
        missing. The long timeouts apply to `bulky` transfers, and to other requests only while the
        store answers. So a mistyped endpoint fails soon, and cleaning up after an outage does not
        wait it out again.
        """
        patience = Patience.FULL if bulky or self._answering else Patience.BRIEF
        window, began, tries = limits(patience, self._timeout).window, time.monotonic(), 0
        while True:
            tries += 1
            try:
                result = self.attempt(key, request, patience, absent)
            except TransientError as error:
                # Logging in may use up the window, so only a silent store gets no second try.
                late = time.monotonic() - began > window
                if tries == TRIES or (late and (tries > 1 or error.errno == errno.ETIMEDOUT)):
                    self._answering = False
                    raise final(error) from error.__cause__
                time.sleep(min(window / 10, 0.05 * 3**tries))
            except OSError as error:
                self._answering = error.errno != errno.EIO
                raise
            else:
                self._answering = True
                return result

    def attempt(self, key: str, request: Request[T], patience: Patience, absent: bool = False) -> T:
        """Make a request with obstore's retries alone. After a `TransientError`, try again."""
        self._refuse_forked_child(key)
        used = self._connection
        try:
            if used is None:
                used = self._connection = connect(self.scheme, self.name, self._timeout)
            return request(used.clients[patience])
        except BaseException as error:
            if not failures.is_from_obstore(error):
                raise
            failure = failures.translate(error, self.url(key), absent)
            if used is not None and self._reconnect(used, failure):
                failure = TransientError(failure.errno, failure.strerror, failure.filename)
            raise failure from error

    def _reconnect(self, used: Connection, failure: OSError) -> bool:
        """Whether there is now a connection that may not fail as `used` has."""
        moved = False
        if self.scheme == "s3" and failures.may_be_another_region(failure):
            wait = limits(Patience.BRIEF, self._timeout).request
            region = aws.find_region(self.name, used.settings, str(failure), wait)
            if moved := region not in (None, used.settings.config["region"]):
                self._region = region
        if not moved and not failures.may_have_expired(failure):
            return False
        if self._connection is used:  # or another thread has been quicker
            with suppress(CheckpointError):  # a file may be half rewritten; `failure` is reported
                self._connection = connect(
                    self.scheme, self.name, self._timeout, self._region, used
                )
        return self._connection is not used

    def _refuse_forked_child(self, key: str) -> None:
        global _first_user
        _first_user = _first_user or os.getpid()
        if _first_user != os.getpid():
            raise CheckpointError(
                f"{printable(self.url(key))} cannot be reached from a process that was forked "
                "after its parent used an object store. Start it with the method 'spawn'"
            )


def final(error: TransientError) -> OSError:
    """The same error, once it has been retried enough."""
    return OSError(error.errno, error.strerror, error.filename)
