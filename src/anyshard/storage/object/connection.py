"""obstore's clients for a bucket, built from the settings as they are at one moment."""

import threading
from dataclasses import dataclass
from datetime import timedelta
from enum import Enum
from typing import Any, NamedTuple

from obstore.store import AzureStore, GCSStore, S3Store

from anyshard.storage.object import aws, azure, google
from anyshard.storage.object.settings import (
    Settings,
    check_endpoint,
    client_options,
    variables,
    without_empty_variables,
)

_SETTINGS = {"s3": aws.settings, "gs": google.settings, "az": azure.settings}
_CLIENTS: dict[str, Any] = {"s3": S3Store, "gs": GCSStore, "az": AzureStore}


class Patience(Enum):
    """How long a client waits. See `limits`."""

    BRIEF = 1  # for a store that may not be there
    FULL = 2
    ONCE = 3  # no retries, for requests that a server may never accept: obstore would retry a 501


class Limits(NamedTuple):
    """The seconds that one request may take, and those after which no retry starts."""

    request: float
    window: float


def limits(patience: Patience, timeout: float) -> Limits:
    """A request and its retries end within half of `timeout`, well before the watchdog acts."""
    timeout = min(timeout, 1200)
    if patience is Patience.BRIEF:
        return Limits(min(timeout / 6, 30), min(timeout / 12, 10))
    return Limits(timeout / 5, timeout / 4)


@dataclass
class Connection:
    """A client for each `Patience`, all with the same settings and credentials."""

    settings: Settings
    clients: dict[Patience, Any]


_lock = threading.Lock()
_by_settings: dict[str, Connection] = {}  # building one is slow, and may log in
_replaced: list[Connection] = []  # a forked child must not even drop a client


def current_settings(scheme: str, bucket: str) -> Settings:
    """What `connect` would use now. This builds no client, and so does not log in."""
    with _lock, without_empty_variables(scheme):
        return _SETTINGS[scheme](bucket, variables(scheme))


def connect(
    scheme: str,
    bucket: str,
    timeout: float,
    region: str | None = None,
    refused: Connection | None = None,
) -> Connection:
    """The connection for the current environment and files. It makes no request to the store.

    With `refused`, this renews that connection's credentials. It returns `refused` itself if there
    are no others, or if the settings now lead to another server or identity.
    """
    with _lock, without_empty_variables(scheme):
        found = variables(scheme)
        settings = _SETTINGS[scheme](bucket, found)
        check_endpoint(settings.endpoint)
        if refused is not None:
            old = refused.settings
            if (settings.endpoint, settings.identity) != (old.endpoint, old.identity):
                return refused
        if region is not None:
            settings.config["region"] = region
        key = repr((scheme, bucket, timeout, found, settings))
        known = _by_settings.get(key)
        if known is None or (known is refused and settings.make_provider is not None):
            _by_settings[key] = _build(scheme, bucket, settings, timeout)
            if known is not None:
                _replaced.append(known)
        return _by_settings[key]


def _build(scheme: str, bucket: str, settings: Settings, timeout: float) -> Connection:
    """Builds all clients now, since each reads the environment, which may change."""
    provider = settings.make_provider() if settings.make_provider else None
    options = client_options(scheme, variables(scheme), settings)
    clients = {}
    for patience in Patience:
        request, window = limits(patience, timeout)
        longest = min(window / 10, 10)
        arguments: dict[str, Any] = {
            "credential_provider": provider,
            "client_options": options | {"timeout": timedelta(seconds=request)},
            "retry_config": {
                "max_retries": 0 if patience is Patience.ONCE else 1000,
                "retry_timeout": timedelta(seconds=window),
                "backoff": {
                    "init_backoff": timedelta(seconds=min(longest / 4, 0.1)),
                    "max_backoff": timedelta(seconds=longest),
                    "base": 3,
                },
            },
        }
        clients[patience] = _CLIENTS[scheme](bucket, config=settings.config, **arguments)
        if settings.delete_url is not None:
            clients[patience] = azure.SingleDeletes(clients[patience], settings.delete_url)
    return Connection(settings, clients)
