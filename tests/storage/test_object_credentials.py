"""Credentials, regions and endpoints of S3. Our stand-in plays S3, STS and the SSO portal."""

import hashlib
import json
import os
import re
import ssl
import subprocess
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

import anyshard
from anyshard import CheckpointError
from anyshard.storage import open_store
from anyshard.storage.object import aws
from support.standin import StandIn, once

URL = "s3://runs/llama"
SSO = "sso_start_url = https://login.test\nsso_region = us-east-1\nsso_account_id = 1\n"


@pytest.fixture
def s3(monkeypatch):
    with StandIn() as server:
        yield server.confine(monkeypatch)


@pytest.fixture
def files(s3, monkeypatch, tmp_path):
    """The folder with the files `config` and `keys`. The environment has no keys."""
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(tmp_path))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    return tmp_path


def _keys(key, profile="default"):
    return f"[{profile}]\naws_access_key_id = {key}\naws_secret_access_key = secret\n"


def _signer(request):
    """The key and the region that a request was signed with."""
    found = re.search(r"Credential=([^/]+)/\d+/([^/]+)", request.headers["Authorization"] or "")
    return found.groups() if found else (None, None)


def _accept_only(key):
    return lambda request: _signer(request)[0] == key or request.fail(400, "ExpiredToken")


def _in(**span):
    return datetime.now(UTC) + timedelta(**span)


def _round_trip(url=URL):
    anyshard.save(url, {"n": np.array(7)})
    assert anyshard.open(url)["n"] == 7


@pytest.mark.parametrize("place", ["environment", "file"])
@pytest.mark.parametrize("first_refused", ["GET", "HEAD", "PART"])
def test_keys_that_are_replaced_during_a_job_are_used(s3, files, monkeypatch, place, first_refused):
    def issue(key):
        if place == "file":
            (files / "keys").write_text(_keys(key))
        else:
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
        s3.hook = _accept_only(key)

    issue("old")
    weights = np.arange(2_500_000, dtype=np.float32)
    with anyshard.Checkpointer(URL) as checkpoints:
        checkpoints.save(1, {"n": 1}).result()
        s3.hook = once(lambda r: r.kind == first_refused, lambda r: (issue("new"), s3.hook(r)))
        checkpoints.save(2, {"weights": weights}).result()
        state = {"weights": np.zeros_like(weights)}
        assert checkpoints.restore(state).step == 2
    assert np.array_equal(state["weights"], weights)
    assert next(line.kind for line in s3.log if line.status == 400) == first_refused


def test_keys_that_nobody_replaces_are_an_error(s3):
    s3.hook = _accept_only("another")
    with pytest.raises(PermissionError, match=r"check the credentials.*ExpiredToken"):
        open_store(URL).list()
    assert len(s3.log) == 1


def test_variables_set_for_another_server_do_not_move_an_open_store(s3, monkeypatch):
    store = open_store(URL)
    store.list()
    with StandIn() as other:
        other.confine(monkeypatch)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "other")
        with store.lock(30):
            store.put("a", b"1")
        s3.hook = _accept_only("another")
        with pytest.raises(PermissionError):
            store.list()
    assert (list(s3.objects), other.log) == (["llama/a"], [])


def test_keys_that_vanish_are_not_replaced_by_the_machines_role(s3, files, monkeypatch):
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")  # the stand-in is the metadata endpoint
    (files / "keys").write_text(_keys("old"))
    store = open_store(URL)
    store.list()
    (files / "keys").write_text("")
    s3.hook = _accept_only("new")
    with pytest.raises(PermissionError, match="ExpiredToken"):
        store.list()
    assert {line.kind for line in s3.log} == {"LIST"}


def test_keys_region_and_endpoint_come_from_a_profile(s3, files, monkeypatch):
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    for name in ("AWS_ENDPOINT_URL", "AWS_REGION"):
        monkeypatch.delenv(name)
    (files / "config").write_text(
        f"[profile lab]\nendpoint_url = {endpoint}\nregion = moon-1\n[profile bare]\n"
        f"[profile new]\nservices = own\n[services own]\ns3 =\n  endpoint_url = {endpoint}\n"
    )
    (files / "keys").write_text(_keys("lab-key", "lab") + _keys("new-key", "new"))
    with pytest.raises(CheckpointError, match="no credentials for S3"):
        _round_trip()
    for name in ("bare", "mistyped"):
        monkeypatch.setenv("AWS_PROFILE", name)
        with pytest.raises(CheckpointError, match=f"profile {name} has no credentials"):
            _round_trip()
    signers = set()
    s3.hook = lambda request: signers.add(_signer(request))
    for name in ("lab", "new"):
        monkeypatch.setenv("AWS_PROFILE", name)
        _round_trip()
    assert signers == {("lab-key", "moon-1"), ("new-key", "us-east-1")}


def test_a_broken_file_is_named_but_not_quoted(files):
    (files / "keys").write_text("hunter2\n")
    with pytest.raises(CheckpointError, match="keys is not a valid AWS settings file") as raised:
        open_store(URL).list()
    assert "hunter2" not in str(raised.value)
    assert raised.value.__suppress_context__


def test_an_assumed_role_is_used_and_renewed_before_it_expires(s3, files, monkeypatch):
    monkeypatch.setattr(aws, "_PROVIDER_TTL", timedelta(0))  # obstore asks boto3 every time
    (files / "keys").write_text(_keys("person", "person"))
    role = "role_arn = arn:aws:iam::123456789012:role/trainer\nsource_profile = person\n"
    (files / "config").write_text(f"[default]\n{role}")
    issued, used = [], []

    def serve(request):
        if b"AssumeRole" not in request.body:
            return used.append(_signer(request)[0])
        issued.append(f"role-{len(issued)}")
        request.reply(
            200,
            f"<R><AssumeRoleResult><Credentials><AccessKeyId>{issued[-1]}</AccessKeyId>"
            "<SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>"
            f"<Expiration>{_in(minutes=2).isoformat()}</Expiration></Credentials>"
            "</AssumeRoleResult></R>",
        )

    s3.hook = serve
    store = open_store(URL)
    store.list(), store.list()
    assert len(set(used)) == 2
    assert set(used) <= set(issued)


def test_a_credential_process_is_run_again_once_its_keys_are_refused(s3, files):
    def issue(key):
        keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "secret"}
        (files / "printed").write_text(json.dumps(keys))
        s3.hook = _accept_only(key)

    (files / "config").write_text(f"[default]\ncredential_process = cat {files}/printed\n")
    store = open_store(URL)
    for key in ("old", "new"):
        issue(key)
        store.put(key, b"")
    assert store.list().keys() == {"old", "new"}


def test_single_sign_on_uses_the_login(s3, files):
    (files / "config").write_text(f"[default]\n{SSO}sso_role_name = trainer\n")
    login = {"accessToken": "token", "expiresAt": _in(hours=1).isoformat()}
    name = hashlib.sha1(b"https://login.test").hexdigest()
    (files / f"{name}.json").write_text(json.dumps(login))
    keys = {"accessKeyId": "sso-key", "secretAccessKey": "s", "sessionToken": "t"}
    keys["expiration"] = int(_in(hours=1).timestamp() * 1000)

    def serve(request):
        if request.headers["x-amz-sso_bearer_token"] == "token":
            request.reply(200, json.dumps({"roleCredentials": keys}))
        else:
            _accept_only("sso-key")(request)

    s3.hook = serve
    _round_trip()


@pytest.mark.parametrize(
    "profile",
    [
        f"{SSO}sso_role_name = trainer\n",  # not logged in
        "sso_start_url = https://login.test\n",  # names no role, so boto3 would pass over it
        "role_arn = arn:aws:iam::123456789012:role/trainer\nsource_profile = missing\n",
        "credential_process = false\n",
    ],
)
def test_a_profile_that_cannot_log_in_never_falls_to_the_machine(s3, files, monkeypatch, profile):
    container = os.environ["AWS_ENDPOINT_URL"] + "/container/role"
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", container)
    (files / "config").write_text(f"[default]\n{profile}")
    with pytest.raises(CheckpointError, match="profile default gives no credentials"):
        _round_trip()
    assert s3.log == []


@pytest.mark.parametrize("told_in", ["header", "body"])
def test_the_region_of_a_bucket_is_found(s3, told_in):
    def serve(request):
        if _signer(request)[1] == "eu-west-3":
            return
        if told_in == "header":
            request.fail(301, "PermanentRedirect", {"x-amz-bucket-region": "eu-west-3"})
        else:
            code = "<Code>AuthorizationHeaderMalformed</Code>"
            message = f"<Message>{'The region is wrong. ' * 5}</Message>"
            request.reply(400, f"<Error>{code}{message}<Region>eu-west-3</Region></Error>")

    s3.hook = serve
    _round_trip()


@pytest.mark.parametrize(
    ("endpoint", "host"),
    [
        ("http://s3.test", "runs.s3.test"),
        ("http://runs.s3.test", "runs.s3.test"),
        (None, "127.0.0.1"),  # an address has no subdomains
    ],
)
def test_a_virtual_hosted_request_names_the_bucket(s3, monkeypatch, endpoint, host):
    monkeypatch.setenv("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", endpoint or os.environ["AWS_ENDPOINT_URL"])
    seen = set()
    s3.hook = lambda r: seen.add((r.headers["Host"].partition(":")[0], r.bucket))
    _round_trip()
    assert seen == {(host, "runs")}
    assert "llama/anyshard.json" in s3.objects


def test_a_private_certificate_is_trusted_only_when_the_user_says_so(monkeypatch, tmp_path):
    new = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    for command in (
        f"{new} -subj /CN=authority -keyout ca.key -out ca.pem",
        f"{new} -subj /CN=server -keyout key.pem -out server.pem -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server.pem", tmp_path / "key.pem")
    with StandIn(tls=tls) as server:
        server.confine(monkeypatch)
        with pytest.raises(OSError, match="InvalidCertificate"):
            open_store(URL, timeout=18).list()
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "mistyped.pem"))
        with pytest.raises(CheckpointError, match=r"mistyped\.pem cannot be read"):
            _round_trip()
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        _round_trip()
        monkeypatch.delenv("AWS_CA_BUNDLE")
        monkeypatch.setenv("AWS_ALLOW_INVALID_CERTIFICATES", "true")
        _round_trip()


def test_obstores_client_variables_apply(s3, monkeypatch):
    monkeypatch.setenv("AWS_CONNECT_TIMEOUT", "60")
    monkeypatch.setenv("AWS_READ_TIMEOUT", "2min")
    monkeypatch.setenv("AWS_USER_AGENT", "trainer/1")
    agents = set()
    s3.hook = lambda request: agents.add(request.headers["User-Agent"])
    _round_trip()
    assert agents == {"trainer/1"}


def test_an_empty_variable_is_not_set(s3, files, monkeypatch):
    (files / "keys").write_text(_keys("key"))
    names = "ENDPOINT_URL_S3 ACCESS_KEY_ID SESSION_TOKEN PROFILE REGION SKIP_SIGNATURE CA_BUNDLE"
    for name in names.split():
        monkeypatch.setenv(f"AWS_{name}", "")
    seen = set()
    s3.hook = lambda r: seen.add((*_signer(r), r.headers["x-amz-security-token"]))
    _round_trip()
    assert seen == {("key", "us-east-1", None)}
    assert os.environ["AWS_PROFILE"] == ""


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("AWS_ENDPOINT_URL", "127.0.0.1:9000", "must start with https://"),
        ("AWS_ACCESS_KEY_ID", "key\n", "check the store's variables"),
    ],
)
def test_a_malformed_variable_is_an_ordinary_error(s3, monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(CheckpointError, match=message):
        _round_trip()
