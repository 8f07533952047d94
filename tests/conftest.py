"""The environment of every test, what the marks do, and the fixtures that many folders use."""

import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from support import needs, s3

for name in list(os.environ):  # no test may find the user's own servers or credentials
    if name.startswith(("AWS_", "AZURE_", "GOOGLE_")):
        del os.environ[name]
os.environ.update(
    OMP_NUM_THREADS="1",
    MASTER_ADDR="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    DS_ACCELERATOR="cpu",
    # PyTorch asks DNS for the name of each peer of a TCPStore, even on loopback, and a lost answer
    # stalls a rank for 5 s. So the resolver sends nothing, and PyTorch does not warn of that.
    RES_OPTIONS="attempts:0",
    TORCH_CPP_LOG_LEVEL="ERROR",
    # The fork server imports `support.preload` before it takes over our `sys.path`.
    PYTHONPATH=os.pathsep.join(
        [str(Path(__file__).parent), *filter(None, [os.getenv("PYTHONPATH")])]
    ),
)


def _marks(item):
    return {mark.name for mark in item.iter_markers()}


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "server" in item.fixturenames:
            item.add_marker("s3")
        if _marks(item) & {*needs.PACKAGES, *needs.ENVIRONMENTS, *needs.PROGRAMS, "fuse"}:
            item.add_marker("slow")


def pytest_collection_finish(session):
    if session.config.option.collectonly:
        return
    marks = {name for item in session.items for name in _marks(item)}
    needs.preload(marks)
    if "s3" in marks and not needs.missing("s3"):
        with suppress(AssertionError):  # the fixture says why
            s3.start()


def pytest_runtest_setup(item):
    for name in sorted(_marks(item)):
        if reason := needs.missing(name):
            pytest.skip(reason)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if "gpu" in _marks(item) else _fail_if_skipped(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


def _fail_if_skipped(report):
    """In CI nobody reads the skips, so a missing server or package would go unnoticed."""
    if os.getenv("ANYSHARD_TEST_NO_SKIPS") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"ANYSHARD_TEST_NO_SKIPS is set. {report.longrepr[-1]}"
    return report


@pytest.fixture(autouse=True)
def _log_level():
    """The torture runs silence our logger, and later tests on the same worker look for warnings."""
    yield
    logging.getLogger("anyshard").setLevel(logging.NOTSET)


@pytest.fixture
def server(monkeypatch):
    """The S3 server, with the environment pointing at it."""
    server = s3.shared()
    for name, value in server.environment().items():
        monkeypatch.setenv(name, value)
    return server


@pytest.fixture
def proxy(server, monkeypatch):
    """A proxy that injects faults in front of `server`, with the environment pointing at it."""
    with s3.Proxy(server.port) as proxy:
        for name, value in proxy.environment().items():
            monkeypatch.setenv(name, value)
        yield proxy


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A run of three checkpoints from two ranks, and the last one's tensors."""
    from support import ranks, shell

    root = tmp_path_factory.mktemp("trained") / "run"
    return root, ranks.run(2, shell.train_and_save, root)[0]


@pytest.fixture
def root(trained, tmp_path):
    """A copy of that run to spoil."""
    return shutil.copytree(trained[0], tmp_path / "run")
