"""Which server and identity S3 gets when `~/.aws` is odd, or boto3 is not there to read it."""

import os
import sys

import pytest

from anyshard import CheckpointError
from anyshard.storage import open_store
from anyshard.storage.object import aws
from anyshard.storage.object.settings import variables
from support.standin import StandIn

KEYS = "aws_access_key_id = from-file\naws_secret_access_key = secret\n"
LOGIN = "credential_process = false\n"


@pytest.fixture
def s3(monkeypatch):
    with StandIn() as server:
        yield server.confine(monkeypatch)


@pytest.fixture
def configure(s3, monkeypatch, tmp_path):
    """Write the config file and drop some variables. Returns a function that gives the settings."""

    def write(text, without=""):
        (tmp_path / "config").write_text(text)
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        for name in without.split():
            monkeypatch.delenv(f"AWS_{name}")
        return lambda: aws.settings("runs", variables("s3"))

    return write


@pytest.mark.parametrize("obstacle", ["no boto3", "a section twice", "odd values"])
def test_files_that_do_not_matter_stop_nothing(s3, configure, monkeypatch, obstacle):
    text = f"[default]\n{KEYS}region = moon-1\nendpoint_url = http://other.test\n"
    if obstacle == "no boto3":
        monkeypatch.setitem(sys.modules, "botocore.session", None)
    elif obstacle == "a section twice":
        text *= 2
    else:
        text += "s3 = virtual\nca_bundle = /absent.pem\n"
    configure(text)
    seen = []
    s3.hook = lambda request: seen.append((request.bucket, request.headers["Authorization"]))
    assert open_store("s3://runs/llama").list() == {}
    ((bucket, signature),) = seen
    assert (bucket, "Credential=test-key/" in signature) == ("runs", True)


@pytest.mark.parametrize(
    ("text", "without", "missing"),
    [
        (KEYS, "ACCESS_KEY_ID", "botocore.session"),
        (LOGIN, "ACCESS_KEY_ID", "botocore.session"),
        (LOGIN, "ACCESS_KEY_ID", "obstore.auth.boto3"),
        ("endpoint_url = http://other.test\n", "ENDPOINT_URL", "botocore.session"),
        ("region = moon-1\n", "ENDPOINT_URL REGION", "botocore.session"),
    ],
)
def test_without_boto3_a_profile_is_not_ignored(configure, monkeypatch, text, without, missing):
    settings = configure(f"[default]\n{text}", without)
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(CheckpointError, match=r"pip install 'anyshard\[cloud\]'"):
        settings().make_provider()


def test_a_section_without_the_word_profile_still_names_the_server(configure, monkeypatch):
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    settings = configure(f"[lab]\nendpoint_url = {endpoint}\n", without="ENDPOINT_URL")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert settings().endpoint == endpoint


def test_a_pods_role_yields_only_to_a_profile_that_was_asked_for(configure, monkeypatch, tmp_path):
    settings = configure(f"[default]\n{LOGIN}", without="ACCESS_KEY_ID SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    assert (settings().identity, settings().make_provider) == ("machine", None)
    monkeypatch.setenv("AWS_PROFILE", "default")
    assert settings().identity == "profile default"
