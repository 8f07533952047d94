"""The settings of Azure and Google. Our stand-in answers, and is the proxy for all other hosts."""

import json
import os
import time
import traceback

import pytest

import anyshard
from anyshard import CheckpointError
from anyshard.storage import open_store
from support.standin import HOST, StandIn

SIGNATURE = "sv=2024-11-04&sp=rwdl&sig=c2VjcmV0%3D"
SUFFIX = "DefaultEndpointsProtocol=http;AccountName=lab;AccountKey=a2V5;EndpointSuffix=core.test"


@pytest.fixture
def azure(monkeypatch):
    """The stand-in as an empty container. Its `requests` are those that it has answered."""

    def serve(request):
        server.requests.append(request)
        request.reply(200, "<EnumerationResults><Blobs/></EnumerationResults>")

    with StandIn() as server:
        server.confine(monkeypatch)
        server.requests, server.hook = [], serve
        yield server


@pytest.mark.parametrize(
    ("text", "signature", "authorization"),
    [
        (SUFFIX, None, "SharedKey lab"),
        (SUFFIX.lower().replace("a2v5", "a2V5") + ";", None, "SharedKey lab"),
        (
            f"BlobEndpoint=http://lab.blob.core.test/;SharedAccessSignature={SIGNATURE}",
            "c2VjcmV0=",
            "",
        ),
    ],
)
def test_a_connection_string_names_host_and_key(azure, monkeypatch, text, signature, authorization):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", "")
    assert open_store("az://runs/llama").list() == {}
    (request,) = azure.requests
    assert request.path.startswith("http://lab.blob.core.test/runs?")
    assert request.query.get("sig") == signature
    assert (request.headers["Authorization"] or "").partition(":")[0] == authorization


def test_a_signature_is_renewed_and_stays_out_of_messages(azure, monkeypatch):
    start = "BlobEndpoint=http://lab.blob.core.test;SharedAccessSignature="
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", start + SIGNATURE)
    store, accept = open_store("az://runs/llama"), azure.hook
    azure.hook = lambda r: accept(r) if r.query["sig"] == "new" else r.fail(403, "Expired")
    for request in (store.list, lambda: store.delete("a")):
        with pytest.raises(PermissionError) as raised:
            request()
        assert "c2VjcmV0" not in "".join(traceback.format_exception(raised.value))
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", start + "sv=2024-11-04&sig=new")
    assert store.list() == {}


def test_only_an_empty_folder_of_a_hierarchical_account_is_removed(azure, monkeypatch):
    text = f"BlobEndpoint=http://{HOST}:{azure.port};SharedAccessSignature={SIGNATURE}"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    blob = {"ETag": "0x1", "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
    folder = blob | {"x-ms-meta-hdi_isfolder": "true"}
    blobs = {"llama/empty": folder, "llama/full": folder, "llama/file": blob}

    def serve(request):
        if request.query.get("comp") == "list":
            inner = "<BlobPrefix><Name>llama/full/state/</Name></BlobPrefix>"
            inner = inner if request.query["prefix"] == "llama/full/" else ""
            request.reply(200, f"<EnumerationResults><Blobs>{inner}</Blobs></EnumerationResults>")
        elif request.key in blobs:
            find = blobs.pop if request.kind == "DELETE" else blobs.get
            request.reply(200, headers=find(request.key))

    azure.hook = serve
    for name in ("empty", "full", "file", "absent"):
        open_store("az://runs/llama").remove_folder(name)
    assert blobs.keys() == {"llama/full", "llama/file"}


def test_without_keys_azure_identity_finds_the_login(azure, monkeypatch, tmp_path):
    token = json.dumps({"accessToken": "logged-in", "expires_on": int(time.time()) + 3600})
    (tmp_path / "az").write_text(f"#!/bin/sh\necho '{token}'\n")
    (tmp_path / "az").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "AzureCliCredential")  # and no managed identity
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "lab")
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", f"http://{HOST}:{azure.port}/lab")
    open_store("az://runs/llama").list()
    assert [request.headers["Authorization"] for request in azure.requests] == ["Bearer logged-in"]


@pytest.fixture
def google(monkeypatch):
    with StandIn("gs") as server:
        server.write_interval = 0
        yield server.confine(monkeypatch)


def test_google_auth_exchanges_a_federated_identity(google, monkeypatch, tmp_path):
    (tmp_path / "subject").write_text("cluster-token")
    account = {
        "type": "external_account",
        "audience": "//iam.test/pool",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"http://{HOST}:{google.port}/token",
        "credential_source": {"file": str(tmp_path / "subject")},
    }
    (tmp_path / "account.json").write_text(json.dumps(account))
    monkeypatch.delenv("GOOGLE_SERVICE_ACCOUNT_KEY")
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "lab")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "mistyped.json"))
    with pytest.raises(CheckpointError, match=r"no credentials for Google.*mistyped\.json"):
        anyshard.save(google.url(), {"n": 1})
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
    valid = "first"

    def serve(request):
        if b"cluster-token" in request.body:
            request.reply(200, json.dumps({"access_token": valid, "expires_in": 3600}))
        elif request.headers["Authorization"] != f"Bearer {valid}":
            request.fail(401, "AuthenticationRequired")

    google.hook = serve
    with anyshard.Checkpointer(google.url()) as checkpoints:
        checkpoints.save(1, {"n": 1}).result()
        valid = "second"
        checkpoints.save(2, {"n": 2}).result()
        assert checkpoints.steps() == [1, 2]


def test_a_service_accounts_own_endpoint_may_lack_tls(google, monkeypatch):
    monkeypatch.delenv("GOOGLE_BASE_URL")
    open_store("gs://runs/llama").put("a", b"1")
    assert google.objects["llama/a"].data == b"1"


@pytest.mark.parametrize("name", ["GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT"])
def test_a_key_in_place_of_its_path_stays_out_of_messages(google, monkeypatch, name):
    monkeypatch.delenv("GOOGLE_SERVICE_ACCOUNT_KEY")
    monkeypatch.setenv(name, json.dumps({"private_key": "hunter2"}, indent=2))
    with pytest.raises(CheckpointError, match=f"{name} holds a key") as raised:
        open_store("gs://runs/llama").list()
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))
