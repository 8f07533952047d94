"""The settings of an object store that obstore does not find in the environment by itself."""

import configparser
import os
from typing import Any

from anyshard.errors import CheckpointError, printable

_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
SCHEMES = tuple(_PREFIXES)

_AWS_CREDENTIALS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_SKIP_SIGNATURE",
)
_AWS_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")


def environment(scheme: str) -> dict[str, str]:
    return {k: v for k, v in sorted(os.environ.items()) if k.startswith(_PREFIXES[scheme]) and v}


def settings(scheme: str) -> tuple[dict[str, Any], bool]:
    """A store's configuration, and whether the user has named an endpoint without TLS."""
    found = environment(scheme)
    config: dict[str, Any] = {}
    if scheme == "s3":
        config = _aws(found)
    elif scheme == "az" and (text := found.get("AZURE_STORAGE_CONNECTION_STRING")):
        config = _azure(text)
    endpoints = [v for k, v in found.items() if "ENDPOINT" in k or k.endswith("BASE_URL")]
    return config, any(e.startswith("http://") for e in (*endpoints, config.get("endpoint", "")))


def _aws(found: dict[str, str]) -> dict[str, Any]:
    name = found.get("AWS_PROFILE", "default")
    profile = {
        **_section(found.get("AWS_CONFIG_FILE", "~/.aws/config"), name, f"profile {name}"),
        **_section(found.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"), name),
    }
    config: dict[str, Any] = {"disable_bulk_delete": True}  # not every server has it
    if "region" in profile and not found.keys() & {"AWS_REGION", "AWS_DEFAULT_REGION"}:
        config["region"] = profile["region"]
    if "endpoint_url" in profile and not found.keys() & _AWS_ENDPOINTS:
        config["endpoint"] = profile["endpoint_url"]
    if found.keys() & _AWS_CREDENTIALS:
        return config
    keys = ("access_key_id", "secret_access_key", "session_token")
    if "aws_access_key_id" in profile:
        return config | {key: profile[f"aws_{key}"] for key in keys if f"aws_{key}" in profile}
    cure = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
    if "AWS_PROFILE" in found:
        raise CheckpointError(
            f"the AWS profile {printable(name)} has no keys. {cure}, as "
            "`aws configure export-credentials --format env` prints them"
        )
    if found.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        raise CheckpointError(
            f"there are no credentials for S3. {cure}, or AWS_SKIP_SIGNATURE=true for a public "
            "bucket"
        )
    return config


def _section(path: str, *names: str) -> dict[str, str]:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(os.path.expanduser(path))
    except (configparser.Error, UnicodeError):  # its message would quote a line, maybe a secret
        raise CheckpointError(f"{printable(path)} is not a valid AWS settings file") from None
    return {k: v for name in names if parser.has_section(name) for k, v in parser.items(name)}


def _azure(connection_string: str) -> dict[str, Any]:
    keys = {
        "AccountName": "account_name",
        "AccountKey": "account_key",
        "SharedAccessSignature": "sas_key",
        "BlobEndpoint": "endpoint",
    }
    fields = (field.partition("=") for field in connection_string.split(";"))
    return {keys[name]: value for name, _, value in fields if name in keys}
