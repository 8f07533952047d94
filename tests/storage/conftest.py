from contextlib import suppress
from unittest import SkipTest

import pytest

from support import s3


def pytest_collection_finish(session):
    if not session.config.option.collectonly:
        if any("server" in item.fixturenames for item in session.items):
            with suppress(SkipTest, AssertionError):  # the fixture says why
                s3.start()


@pytest.fixture
def server(monkeypatch):
    server = s3.shared()
    for name, value in server.environment().items():
        monkeypatch.setenv(name, value)
    return server


@pytest.fixture
def proxy(server, monkeypatch):
    with s3.Proxy(server.port) as proxy:
        for name, value in proxy.environment().items():
            monkeypatch.setenv(name, value)
        yield proxy
