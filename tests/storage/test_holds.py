"""When a hold counts as live, from this host and from another."""

import os
import time
from types import SimpleNamespace

import pytest

from anyshard.storage import holds, open_store
from anyshard.storage.holds import Hold, clear_dead_holds, is_held
from anyshard.storage.local.mounts import Mount


@pytest.fixture
def folder(tmp_path):
    return open_store(tmp_path).child("checkpoint-1")


def leave_hold_of_another_host(folder, monkeypatch, term=holds.TERM):
    """As a follower that was killed there does."""
    with monkeypatch.context() as patch:
        patch.setattr(holds, "this_host", lambda: "0123")
        patch.setattr(holds, "TERM", term)
        patch.setattr(Hold, "_keep", lambda _: None)
        Hold(folder, "token")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def age(root, seconds):
    for path in root.iterdir():
        os.utime(path, (time.time() - seconds,) * 2)


def test_a_hold_is_of_one_folder_and_one_save(tmp_path, folder):
    hold = Hold(folder, "token")
    assert is_held(folder) and is_held(folder, other_than="later")
    assert not is_held(folder, other_than="token")
    assert not is_held(folder.parent().child("checkpoint-10"))
    hold.release()
    assert not is_held(folder) and not os.listdir(tmp_path)


def test_a_process_on_this_host_holds_for_as_long_as_it_runs(tmp_path, folder):
    hold = Hold(folder, "token")
    age(tmp_path, 3600)
    assert is_held(folder)
    hold.release()


def test_another_hosts_hold_ends_by_the_storages_clock(tmp_path, folder, monkeypatch):
    leave_hold_of_another_host(folder, monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda now=time.time: now() + 86400)  # ours is a day ahead
        clear_dead_holds(folder.parent())
        assert is_held(folder)
    age(tmp_path, holds.TERM + 5)
    assert not is_held(folder)
    clear_dead_holds(folder.parent())
    assert not os.listdir(tmp_path)


def test_where_hosts_stamp_their_own_files_only_watching_counts(tmp_path, folder, monkeypatch):
    monkeypatch.setattr("anyshard.storage.local.store.find_mount", lambda _: Mount(kind="lustre"))
    monkeypatch.setattr(holds, "time", clock := SimpleNamespace(monotonic=lambda: 0))
    leave_hold_of_another_host(folder, monkeypatch)
    age(tmp_path, 86400)  # that host is a day behind
    assert is_held(folder)
    (beat,) = tmp_path.iterdir()
    beat.with_suffix(".1").touch()
    clock.monotonic = lambda: holds.TERM + 1
    assert is_held(folder)
    clock.monotonic = lambda: 2 * holds.TERM + 2
    assert not is_held(folder)


def test_a_hold_is_renewed_and_a_failed_release_is_repeated(tmp_path, folder, monkeypatch):
    def fail(*_):
        raise OSError("the server is down")

    monkeypatch.setattr(holds, "TERM", 0.06)
    hold = Hold(folder, "token")
    wait_until(lambda: min(int(name.rpartition(".")[2]) for name in os.listdir(tmp_path)) > 2)
    with monkeypatch.context() as patch:
        patch.setattr(type(folder), "delete", fail)
        hold.release()
        assert os.listdir(tmp_path)
    wait_until(lambda: not os.listdir(tmp_path))


@pytest.mark.slow
def test_another_hosts_hold_in_a_bucket_ends_by_the_servers_clock(server, monkeypatch):
    root = open_store(server.url())
    leave_hold_of_another_host(root.child("live"), monkeypatch, term=600)
    leave_hold_of_another_host(root.child("dead"), monkeypatch, term=0.5)

    def is_held_at_first_sight(name):
        holds._watched.clear()
        return is_held(root.child(name))

    wait_until(lambda: not is_held_at_first_sight("dead"))
    clear_dead_holds(root)
    assert is_held_at_first_sight("live") and len(server.keys(root.location)) == 1
