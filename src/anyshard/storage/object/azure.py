"""The settings of Azure: a connection string, or the identity that azure-identity finds."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from obstore.exceptions import BaseError
from obstore.store import HTTPStore

from anyshard.storage.object.settings import Settings, first_of

# Variables that choose one of obstore's own ways to authenticate.
_CREDENTIALS = re.compile(
    r"AZURE_STORAGE_(\w+_KEY|SAS_TOKEN|TOKEN|CLIENT_ID|USE_EMULATOR)"
    r"|AZURE_(STORAGE_)?(CLIENT_SECRET|SKIP_SIGNATURE|CREDENTIAL_TYPE)"
    r"|AZURE_(FEDERATED_TOKEN_FILE|USE_AZURE_CLI|IDENTITY_ENDPOINT|OBJECT_ID|MSI_\w+|FABRIC_\w+)"
)
_CREDENTIALS_IN_STRING = ("account_key", "sas_key", "use_emulator")
_SIGNATURES = ("sas_key", "AZURE_STORAGE_SAS_KEY", "AZURE_STORAGE_SAS_TOKEN")


def settings(container: str, found: dict[str, str]) -> Settings:
    endpoint = first_of(found, "AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT")
    config = _parse(found.get("AZURE_STORAGE_CONNECTION_STRING", ""), found, endpoint)
    endpoint, account = config.get("endpoint"), config.get("account_name")
    result = Settings(endpoint, f"keys of {account}", config)
    given = {name: found[name] for name in found if _CREDENTIALS.fullmatch(name)}
    given |= {key: config[key] for key in config.keys() & _CREDENTIALS_IN_STRING}
    if not given:
        result.identity = f"login to {account}"
        with suppress(ImportError):  # obstore then uses the machine's managed identity
            from obstore.auth.azure import AzureCredentialProvider

            result.make_provider = AzureCredentialProvider
    elif given.keys() <= set(_SIGNATURES) and endpoint is not None:
        signature = (first_of(given, *_SIGNATURES) or "").lstrip("?")
        result.delete_url = f"{endpoint.rstrip('/')}/{container}?{signature}"
    return result


class SingleDeletes:
    """obstore's client, except that it deletes with a plain DELETE at `Settings.delete_url`.

    obstore sends even one deletion as a batch, which Azurite does not take with a signature.
    """

    def __init__(self, client: Any, url: str) -> None:
        self._client = client
        self._http = HTTPStore(
            url, client_options=client.client_options, retry_config=client.retry_config
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def delete(self, key: str) -> None:
        try:
            self._http.delete(key)
        except (BaseError, FileNotFoundError) as error:  # it quotes the URL
            raise type(error)(re.sub(r"sig=[^&\s]+", "sig=REDACTED", str(error))) from None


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
