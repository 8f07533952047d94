"""The settings of Azure: a connection string, or the identity that azure-identity finds."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from anyshard.storage.object.settings import Settings, first_of

# Variables that choose one of obstore's own ways to authenticate.
_CREDENTIALS = re.compile(
    r"AZURE_STORAGE_(\w+_KEY|SAS_TOKEN|TOKEN|CLIENT_ID|USE_EMULATOR)"
    r"|AZURE_(STORAGE_)?(CLIENT_SECRET|SKIP_SIGNATURE|CREDENTIAL_TYPE)"
    r"|AZURE_(FEDERATED_TOKEN_FILE|USE_AZURE_CLI|IDENTITY_ENDPOINT|OBJECT_ID|MSI_\w+|FABRIC_\w+)"
)


def settings(_container: str, found: dict[str, str]) -> Settings:
    endpoint = first_of(found, "AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT")
    config = _parse(found.get("AZURE_STORAGE_CONNECTION_STRING", ""), found, endpoint)
    account = config.get("account_name") or found.get("AZURE_STORAGE_ACCOUNT_NAME")
    result = Settings(config.get("endpoint", endpoint), f"keys of {account}", config)
    chosen = any(map(_CREDENTIALS.fullmatch, found))
    if not chosen and not config.keys() & {"account_key", "sas_key", "use_emulator"}:
        result.identity = f"login to {account}"
        with suppress(ImportError):  # obstore then uses the machine's managed identity
            from obstore.auth.azure import AzureCredentialProvider

            result.make_provider = AzureCredentialProvider
    return result


def _parse(connection_string: str, found: dict[str, str], endpoint: str | None) -> dict[str, Any]:
    """obstore's configuration for a connection string. `endpoint` is that of the environment."""
    pairs = (field.partition("=") for field in connection_string.split(";"))
    fields = {name.strip().lower(): value.strip() for name, _, value in pairs if value}
    account = fields.get("accountname") or found.get("AZURE_STORAGE_ACCOUNT_NAME")
    if endpoint is None and account and "endpointsuffix" in fields:
        protocol = fields.get("defaultendpointsprotocol", "https")
        endpoint = f"{protocol}://{account}.blob.{fields['endpointsuffix']}"
    if "blobendpoint" in fields:
        endpoint = fields["blobendpoint"].rstrip("/")
        url = urlsplit(endpoint)  # a string with a signature names its account only here
        account = account or url.path.strip("/") or (url.hostname or "").partition(".")[0]
    config = {
        "account_name": account,
        "account_key": fields.get("accountkey"),
        "sas_key": fields.get("sharedaccesssignature"),
        "endpoint": endpoint,
        "use_emulator": fields.get("usedevelopmentstorage", "").lower() == "true",
    }
    return {key: value for key, value in config.items() if value}
