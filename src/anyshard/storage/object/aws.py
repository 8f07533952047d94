"""The settings of S3: those of the environment, and those of a profile, which boto3 reads."""

import os
import re
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from anyshard.errors import CheckpointError, printable
from anyshard.storage.object.settings import Settings, first_of

_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
_KEYS = ("access_key_id", "secret_access_key", "session_token")
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_REGIONS = ("AWS_REGION", "AWS_DEFAULT_REGION")
_WEB_IDENTITY = "AWS_WEB_IDENTITY_TOKEN_FILE"
_MACHINE_ROLES = (  # obstore renews these itself
    _WEB_IDENTITY,
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_LOGINS = ("sso_", "role_arn", "credential_process", "login_session")  # in a profile
# obstore asks again 5 minutes before this ends. boto3 vouches for only 10 minutes.
_PROVIDER_TTL = timedelta(minutes=6)
_NEEDS_BOTO3 = "reading AWS profiles needs boto3; install it with: pip install 'anyshard[cloud]'"


def settings(bucket: str, found: dict[str, str]) -> Settings:
    profile = _read_profile(found)
    config: dict[str, Any] = {"disable_bulk_delete": True}  # not every server has it
    region = first_of(found, *_REGIONS) or profile.get("region")
    config["region"] = region or "us-east-1"
    if endpoint := first_of(found, *_ENDPOINTS) or profile.get("endpoint_url") or None:
        virtual = _s3_section(profile).get("addressing_style") == "virtual"
        virtual = _is_true(found.get("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", str(virtual)))
        host_of_bucket = _virtual_host(endpoint, bucket) if virtual else None
        config["virtual_hosted_style_request"] = host_of_bucket is not None
        config["endpoint"] = config["aws_endpoint_url_s3"] = host_of_bucket or endpoint
    result = Settings(endpoint, "environment", config, files=profile)
    bundle = found.get("AWS_CA_BUNDLE") or profile.get("ca_bundle")
    if bundle and not (endpoint or "").startswith("http://"):
        result.options["root_certificate"] = _read_bundle(bundle)
    if not _names_identity(found):
        _choose_identity(result, found, profile)
    return result


def _names_identity(found: dict[str, str]) -> bool:
    return "AWS_ACCESS_KEY_ID" in found or _is_true(found.get("AWS_SKIP_SIGNATURE", ""))


def _choose_identity(result: Settings, found: dict[str, str], profile: dict[str, Any]) -> None:
    """Without keys in the environment: use the profile, or else the machine's role."""
    name = found.get("AWS_PROFILE", "default")
    cure = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
    if _WEB_IDENTITY in found and "AWS_PROFILE" not in found and "role_arn" not in profile:
        result.identity = "machine"  # as in boto3, a pod's role precedes a login in a shared home
    elif any(key.startswith(_LOGINS) for key in profile):
        result.identity = f"profile {name}"
        result.make_provider = partial(_provider, name, result.config["region"])
    elif found.keys() & _MACHINE_ROLES:
        result.identity = "machine"
    elif "aws_access_key_id" in profile:
        result.identity = f"profile {name}"
        result.config |= {key: value for key in _KEYS if (value := profile.get(f"aws_{key}"))}
    elif "AWS_PROFILE" in found:
        raise CheckpointError(f"the AWS profile {printable(name)} has no credentials. {cure}")
    elif _is_true(found.get("AWS_EC2_METADATA_DISABLED", "")):
        raise CheckpointError(
            f"there are no credentials for S3. {cure}, or AWS_SKIP_SIGNATURE=true for a public "
            "bucket"
        )
    else:
        result.identity = "machine"


def _is_true(text: str) -> bool:
    return text.lower() in ("1", "true", "on", "yes", "y")


def _read_profile(found: dict[str, str]) -> dict[str, Any]:
    """The profile's settings. Files that cannot be parsed are an error only if they may matter."""
    paths = [os.path.expanduser(found.get(name, path)) for name, path in _FILES.items()]
    if not (paths := [path for path in paths if os.path.isfile(path)]):
        return {}  # importing boto3 takes a while
    try:
        from botocore.exceptions import ConfigParseError
        from botocore.session import Session
    except ImportError as error:
        if _may_matter(paths, found):
            raise CheckpointError(_NEEDS_BOTO3) from error
        return {}
    try:
        config = Session().full_config
    except ConfigParseError as error:  # its cause would quote a line, maybe a secret
        if _names_identity(found) and not _may_matter(paths, found):
            return {}
        raise CheckpointError(
            f"{printable(error.kwargs['path'])} is not a valid AWS settings file. Look for a stray "
            "line, or a section or key that is there twice"
        ) from None
    name = found.get("AWS_PROFILE", "default")
    # Older releases also read `[name]` for `[profile name]`, and it may have the endpoint.
    profile = config.get(name, {}) | config["profiles"].get(name, {})
    services = config.get("services", {}).get(profile.get("services"), {})
    return {**profile, **_s3_section(services)}


def _s3_section(section: dict[str, Any]) -> dict[str, Any]:
    nested = section.get("s3")
    return nested if isinstance(nested, dict) else {}


def _may_matter(paths: list[str], found: dict[str, str]) -> bool:
    """Whether the files mention a server or an identity, where the environment names none."""
    names: list[str] = []
    if not found.keys() & _ENDPOINTS:
        names.append("endpoint_url")
        if not found.keys() & _REGIONS:
            names.append("region")
    if not _names_identity(found):
        names += ["aws_access_key_id", *_LOGINS]
    return any(_mentions(path, names) for path in paths)


def _mentions(path: str, names: list[str]) -> bool:
    with suppress(OSError):  # boto3 too passes over a file that it may not read
        text = Path(path).read_text(errors="replace").lower()
        return any(name in text for name in names)
    return False


def _provider(profile: str, region: str) -> Any:
    """The provider for a profile that logs in or assumes a role. It has no other identity."""
    try:
        from botocore.session import Session
        from obstore.auth.boto3 import Boto3CredentialProvider
    except ImportError as error:  # s3fs installs botocore alone
        raise CheckpointError(_NEEDS_BOTO3) from error
    try:
        session = Session(profile=profile)
        if not session.get_config_variable("region"):  # boto3 does not read AWS_REGION
            session.set_config_variable("region", region)
        for fallback in ("ec2-credentials-file", "boto-config", "container-role", "iam-role"):
            session.get_component("credential_provider").remove(fallback)
        provider = Boto3CredentialProvider(session, ttl=_PROVIDER_TTL)
        provider()
    except Exception as error:  # it runs the user's own program, and parses what that prints
        raise CheckpointError(
            f"the AWS profile {printable(profile)} gives no credentials: {printable(error)}. "
            "Log in again, or correct the profile"
        ) from None
    return provider


def _read_bundle(path: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise CheckpointError(
            f"the certificates in {printable(path)} cannot be read: {error.strerror}. Correct "
            "AWS_CA_BUNDLE or the profile's ca_bundle"
        ) from error


def _virtual_host(endpoint: str, bucket: str) -> str | None:
    """The endpoint with the bucket in it, as obstore wants it. None for an IP address."""
    url = urlsplit(endpoint)
    host = url.hostname or ""
    if host.startswith(f"{bucket}.") or url.path.rstrip("/").endswith(f"/{bucket}"):
        return endpoint
    if re.fullmatch(r"[\d.]+|.*:.*", host):
        return None
    return url._replace(netloc=f"{bucket}.{url.netloc}").geturl()


def find_region(bucket: str, current: Settings, answer: str, timeout: float) -> str | None:
    """The region of a bucket whose server has given this `answer` to a request, if it tells."""
    if named := re.search(r"<Region>([\w-]+)</Region>", answer):
        return named[1]
    with suppress(Exception):  # the caller reports the answer, which says more than this would
        region = _ask_region(bucket, current, timeout)
        return region if re.fullmatch(r"[\w-]+", region) else None
    return None


def _ask_region(bucket: str, current: Settings, timeout: float) -> str:
    """The region is in a header of any answer about the bucket, which obstore does not show."""
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials
    from botocore.httpsession import URLLib3Session
    from botocore.utils import get_environ_proxies

    config = current.config
    url = config.get("endpoint", f"https://s3.{config['region']}.amazonaws.com").rstrip("/")
    url += "/" if config.get("virtual_hosted_style_request") else f"/{bucket}"
    request = AWSRequest("HEAD", url)
    keys = [config.get(key) or os.getenv(f"AWS_{key.upper()}") for key in _KEYS]
    if keys[0]:  # Amazon also answers without them
        S3SigV4Auth(Credentials(*keys), "s3", config["region"]).add_auth(request)
    bundle = os.getenv("AWS_CA_BUNDLE") or True
    http = URLLib3Session(verify=bundle, proxies=get_environ_proxies(url), timeout=timeout)
    return str(http.send(request.prepare()).headers["x-amz-bucket-region"])
