"""What the settings of the three clouds share. `aws`, `google` and `azure` fill in the rest."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from anyshard.errors import CheckpointError

_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
SCHEMES = tuple(_PREFIXES)

# obstore forgets these variables once it is given any client option, and we give it our timeout.
_CLIENT_OPTIONS = (
    "allow_http",
    "allow_invalid_certificates",
    "connect_timeout",
    "default_content_type",
    "disable_system_certificates",
    "http1_only",
    "http2_keep_alive_interval",
    "http2_keep_alive_timeout",
    "http2_keep_alive_while_idle",
    "http2_max_frame_size",
    "http2_only",
    "pool_idle_timeout",
    "pool_max_idle_per_host",
    "proxy_ca_certificate",
    "proxy_excludes",
    "proxy_url",
    "randomize_addresses",
    "read_timeout",
    "user_agent",
)


@dataclass
class Settings:
    """What obstore must be told about a bucket, beyond what it finds in the environment.

    Attributes:
        endpoint: The server that the user has named, if any.
        identity: Where the credentials come from. Renewed ones must come from the same place.
        config: obstore's configuration of the store.
        options: obstore's options for its HTTP client.
        make_provider: Makes a credential provider, which renews credentials before they expire.
        files: What was read from files, so that a change in them makes these settings differ.
        delete_url: For Azure, the container's URL with a shared access signature, if there is one.
    """

    endpoint: str | None
    identity: str
    config: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    make_provider: Callable[[], Any] | None = field(default=None, repr=False)
    files: object = None
    delete_url: str | None = None


def variables(scheme: str) -> dict[str, str]:
    """A cloud's environment variables. As in the clouds' own tools, an empty one is not set."""
    names = sorted(name for name in os.environ if name.startswith(_PREFIXES[scheme]))
    return {name: value for name in names if (value := os.environ.get(name))}


def first_of(found: dict[str, str], *names: str) -> str | None:
    return next((found[name] for name in names if name in found), None)


@contextmanager
def without_empty_variables(scheme: str) -> Iterator[None]:
    """obstore and boto3 read the environment themselves, and take an empty variable for a value."""
    prefix = _PREFIXES[scheme]
    empty = [name for name in os.environ if name.startswith(prefix) and os.getenv(name) == ""]
    for name in empty:
        del os.environ[name]
    try:
        yield
    finally:
        for name in empty:
            os.environ.setdefault(name, "")


def client_options(scheme: str, found: dict[str, str], settings: Settings) -> dict[str, Any]:
    """The options for obstore's HTTP client, except for its timeout."""
    names = {option: _PREFIXES[scheme] + option.upper() for option in _CLIENT_OPTIONS}
    options = {option: found[name] for option, name in names.items() if name in found}
    for option, value in options.items():
        if option.endswith(("_timeout", "_interval")) and value.replace(".", "", 1).isdigit():
            options[option] = f"{value}s"  # other tools read the same variables, without a unit
    endpoints = [value for name, value in found.items() if "ENDPOINT" in name]
    if any(url.startswith("http://") for url in (*endpoints, settings.endpoint or "")):
        options["allow_http"] = "true"
    return options | settings.options


def check_endpoint(endpoint: str | None) -> None:
    if endpoint is not None and not endpoint.lower().startswith(("http://", "https://")):
        raise CheckpointError("the object store's endpoint must start with https:// or http://")
