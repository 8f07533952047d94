"""The settings of Google Cloud Storage: a service account, or the identity of google-auth."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from anyshard.errors import CheckpointError, printable
from anyshard.storage.object.settings import Settings, first_of

_KEY_FILES = (
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GOOGLE_APPLICATION_CREDENTIALS",
)
_CREDENTIALS = (  # variables that choose one of obstore's own ways to authenticate
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_BEARER_TOKEN",
    "GOOGLE_SKIP_SIGNATURE",
)
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


def settings(_bucket: str, found: dict[str, str]) -> Settings:
    for name in _KEY_FILES:
        if '{"' in "".join(found.get(name, "").split()):  # "no such file" would quote the secret
            raise CheckpointError(
                f"{name} holds a key, where the path of its file is wanted. Put the key in "
                "GOOGLE_SERVICE_ACCOUNT_KEY instead"
            )
    key = _read_key(found)
    endpoint = found.get("GOOGLE_BASE_URL") or key.get("gcs_base_url")
    result = Settings(endpoint, "keys", files=key)
    # With a service account's key, obstore signs its own tokens and needs no token server.
    if not found.keys() & _CREDENTIALS and key.get("type") != "service_account":
        result.identity = "login"
        with suppress(ImportError):  # obstore then uses gcloud's login or the machine's account
            import google.auth.transport.requests  # noqa: F401

            result.make_provider = _provider
    return result


def _read_key(found: dict[str, str]) -> dict[str, Any]:
    with suppress(OSError, msgspec.DecodeError):  # whoever uses the key says what is wrong with it
        if text := found.get("GOOGLE_SERVICE_ACCOUNT_KEY"):
            return msgspec.json.decode(text, type=dict[str, Any])
        if path := first_of(found, *_KEY_FILES):
            return msgspec.json.decode(Path(path).read_bytes(), type=dict[str, Any])
    return {}


def _provider() -> Any:
    import google.auth
    from obstore.auth.google import GoogleCredentialProvider

    try:
        credentials, _ = google.auth.default(scopes=[_SCOPE])
    except google.auth.exceptions.GoogleAuthError as error:
        raise CheckpointError(
            f"there are no credentials for Google Cloud Storage: {printable(error.args[0])}"
        ) from None
    return GoogleCredentialProvider(credentials)
