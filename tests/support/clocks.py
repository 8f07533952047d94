"""Takes the machine's speed out of tests of an object store's leases and retries."""

import threading
import time
from types import SimpleNamespace
from unittest import mock

from anyshard.storage.object import bucket, connection, lease


def _lease_clock(monkeypatch):
    clock = SimpleNamespace(now=time.monotonic(), sleep=time.sleep)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(lease, "time", clock)
    return clock


def leases_age_by_sleeps(monkeypatch):
    """For leases, time passes only when a waiter sleeps, which takes no real time."""
    clock = _lease_clock(monkeypatch)

    def sleep(seconds):
        clock.now += seconds

    clock.sleep = sleep


def leases_age_between_renewals(monkeypatch):
    """For leases, time passes only while a holder waits for its next renewal to be due."""
    clock = _lease_clock(monkeypatch)

    class Released(threading.Event):
        def wait(self, timeout):
            for _ in range(10):  # in parts, so that a waiter would see a term run out meanwhile
                if super().wait(timeout / 10):
                    return True
                clock.now += timeout / 10
            return False

    monkeypatch.setattr(lease, "threading", mock.Mock(wraps=threading, Event=Released))


def limit_requests(monkeypatch, request, window):
    """Set the seconds for one request, and for its retries, whatever a store's timeout is."""
    for module in (bucket, connection):
        monkeypatch.setattr(module, "limits", lambda *_: connection.Limits(request, window))
    monkeypatch.setattr(connection, "_by_settings", {})
