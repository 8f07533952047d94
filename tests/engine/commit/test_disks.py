"""Ranks that give one location but see different things there must not count as one disk."""

import errno
import os
import threading

import numpy as np
import pytest

import anyshard
from anyshard.engine.commit.catalog import Catalog
from anyshard.run.loading import LoadOptions
from anyshard.run.resume import restore_run
from anyshard.storage import open_store
from anyshard.storage.local import LocalStore
from support import faults, threads

OPTIONS = LoadOptions(True, False, None, None, None, None)


def restore_on(stores):
    """For each rank, the step that it restored, or its error."""

    def rank(team):
        catalogs = [Catalog(stores[team.rank])]
        return restore_run(team, catalogs, {"x": np.zeros(3)}, None, OPTIONS).report.step

    return threads.Job(len(stores)).outcomes(rank)


@pytest.mark.parametrize("code", [errno.ENOTCONN, errno.EIO, errno.EACCES])
def test_a_root_that_one_rank_cannot_reach_is_not_a_fresh_run(tmp_path, code):
    """As in two containers on one host: the first has no such folder, the second a dead mount."""
    failing = threading.local()

    class Unreachable(LocalStore):
        def identity(self):
            failing.now = True
            try:
                return super().identity()
            finally:
                failing.now = False

        def list(self, path="", brief=False):
            raise OSError(code, os.strerror(code))

    def stat(name, path, proceed):
        if getattr(failing, "now", False):
            raise OSError(code, os.strerror(code))
        return proceed()

    root = str(tmp_path / "run")
    with faults.intercept(root, stat, also=("stat",)):
        outcomes = restore_on([LocalStore(root), Unreachable(root)])
    for error in outcomes:
        assert isinstance(error, anyshard.CheckpointError) and os.strerror(code) in str(error)


def test_a_root_that_the_first_rank_lacks_is_found(tmp_path):
    with anyshard.Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save(1, {"x": np.ones(3)})
    assert restore_on([open_store(tmp_path / name) for name in ("absent", "run")]) == [1, 1]


def test_a_state_folder_that_may_not_be_listed_does_not_lead_to_an_older_step(tmp_path):
    with anyshard.Checkpointer(tmp_path) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, {"x": np.ones(3)})

    def deny(name, path, proceed):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)

    with faults.intercept(tmp_path / "checkpoint-2/state", deny):
        outcomes = restore_on([open_store(tmp_path) for _ in range(2)])
    for error in outcomes:
        assert type(error) is anyshard.CheckpointError and "checkpoint-2/state" in str(error)


@pytest.mark.parametrize(
    ("url", "variable", "values"),
    [
        ("s3://bucket/run", "AWS_ENDPOINT_URL", ["http://127.0.0.1:1", "http://127.0.0.1:2"]),
        ("gs://bucket/run", "GOOGLE_BASE_URL", ["http://127.0.0.1:1", "http://127.0.0.1:2"]),
        ("az://bucket/run", "AZURE_STORAGE_ACCOUNT_NAME", ["first", "second"]),
    ],
)
def test_one_url_on_two_servers_is_two_disks(monkeypatch, url, variable, values):
    """No request is made."""
    pytest.importorskip("obstore")
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
        monkeypatch.delenv(name)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AZURE_STORAGE_ACCOUNT_KEY"):
        monkeypatch.setenv(name, "test")
    monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", "http://127.0.0.1:1")
    identities = []
    for value in (*values, values[0]):
        monkeypatch.setenv(variable, value)
        identities.append(open_store(url).identity())
    assert identities[0] == identities[2] != identities[1]
