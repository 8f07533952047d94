"""The servers in the sandbox, each started at its first use, and the settings that lead to them.

The sandbox has a network of its own, so the ports are fixed.
"""

import base64
import socket
import subprocess
import tempfile
import time
from functools import cache
from pathlib import Path
from urllib.request import urlopen

from support import needs, standin

HOST = "127.0.0.1"
S3_PORT, AZURE_PORT, GOOGLE_PORT = 9000, 9001, 9002
S3_URL = f"http://{HOST}:{S3_PORT}"

_S3 = standin.environment("s3", S3_PORT)
_KEY, _SECRET = _S3["AWS_ACCESS_KEY_ID"], _S3["AWS_SECRET_ACCESS_KEY"]
_ACCOUNT, _ACCOUNT_KEY = "testaccount", base64.b64encode(b"test-key").decode()
_AZURE_URL = f"http://{HOST}:{AZURE_PORT}/{_ACCOUNT}"

ENVIRONMENT = {
    # anyshard's
    **_S3,
    **standin.environment("gs", GOOGLE_PORT),
    "AZURE_STORAGE_CONNECTION_STRING": (
        f"AccountName={_ACCOUNT};AccountKey={_ACCOUNT_KEY};BlobEndpoint={_AZURE_URL}"
    ),
    # The servers'
    "MINIO_ROOT_USER": _KEY,
    "MINIO_ROOT_PASSWORD": _SECRET,
    "MINIO_UPDATE": "off",
    "MINIO_BROWSER": "off",
    "MINIO_CALLHOME_ENABLE": "off",
    "AZURITE_ACCOUNTS": f"{_ACCOUNT}:{_ACCOUNT_KEY}",
    # s3fs's
    "AWSACCESSKEYID": _KEY,
    "AWSSECRETACCESSKEY": _SECRET,
    # rclone's two remotes, `s3:` and `az:`
    "RCLONE_CONFIG": "/dev/null",
    "RCLONE_CONFIG_S3_TYPE": "s3",
    "RCLONE_CONFIG_S3_PROVIDER": "Minio",
    "RCLONE_CONFIG_S3_ENDPOINT": S3_URL,
    "RCLONE_CONFIG_S3_ACCESS_KEY_ID": _KEY,
    "RCLONE_CONFIG_S3_SECRET_ACCESS_KEY": _SECRET,
    "RCLONE_CONFIG_AZ_TYPE": "azureblob",
    "RCLONE_CONFIG_AZ_ENDPOINT": _AZURE_URL,
    "RCLONE_CONFIG_AZ_ACCOUNT": _ACCOUNT,
    "RCLONE_CONFIG_AZ_KEY": _ACCOUNT_KEY,
}


def new_folder():
    """An empty folder on the sandbox's tmpfs."""
    return Path(tempfile.mkdtemp(dir=Path.home()))


def run(program, *args, stdin=b""):
    command = [needs.program(program), *map(str, args)]
    done = subprocess.run(command, input=stdin, capture_output=True, timeout=120)
    assert done.returncode == 0, f"{command}: {done.stderr.decode()}"


def wait_until(condition, what):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.01)


def start(program, *args, ready):
    """Start a program that keeps running, and return its process once `ready()` is true."""
    folder = new_folder()
    with open(folder / "log", "wb") as log:
        command = [needs.program(program), *map(str, args)]
        process = subprocess.Popen(
            command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    wait_until(lambda: process.poll() is not None or ready(), f"{program} is ready")
    assert process.poll() is None, f"{program} ended:\n{(folder / 'log').read_text()}"
    return process


def listens(port):
    with socket.socket() as client:
        return client.connect_ex((HOST, port)) == 0


def _minio_is_ready():
    """It listens before it serves."""
    try:
        urlopen(f"{S3_URL}/minio/health/cluster", timeout=60).close()
    except OSError:
        return False
    return True


@cache
def minio():
    start("minio", "server", "--address", f"{HOST}:{S3_PORT}", "data", ready=_minio_is_ready)


@cache
def azurite():
    start(
        "azurite-blob",
        f"--blobHost={HOST}",
        f"--blobPort={AZURE_PORT}",
        "--inMemoryPersistence",
        "--disableTelemetry",
        "--skipApiVersionCheck",
        "--silent",
        ready=lambda: listens(AZURE_PORT),
    )


@cache
def google():
    return standin.StandIn("gs", GOOGLE_PORT)
