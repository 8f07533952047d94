"""The object store against a real S3 server, with faults in front of it."""

import re
import sys
import tracemalloc
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import anyshard
from anyshard import CheckpointError
from anyshard.storage import open_store, read_metadata, read_range
from anyshard.storage.object import store as object_store
from anyshard.storage.object import transfers
from anyshard.storage.object.connection import Patience, connect, limits
from support import clocks, s3

MIB = 1 << 20


def _stream(store, mebibytes, finish=True):
    block = np.arange(MIB, dtype=np.uint8)
    with closing(store.create("file", mebibytes * MIB)) as writer:
        for _ in range(mebibytes):
            writer.write(block)
        if finish:
            writer.finish()


def test_an_upload_streams_in_parts_within_bounded_memory(server, monkeypatch):
    monkeypatch.setattr(transfers, "_PART_BYTES", 5 * MIB)
    monkeypatch.setattr(transfers, "_IN_FLIGHT_BYTES", 10 * MIB)
    store = open_store(server.url())
    tracemalloc.start()
    try:
        _stream(store, 64)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 30 * MIB
    assert store.list()["file"].size == 64 * MIB
    assert '-13"' in store.list()["file"].stamp  # S3's ETag ends in the number of parts


@pytest.mark.parametrize("size", [1, 80_000 * MIB, 80_000 * MIB + 1, 5 << 40])
def test_parts_stay_within_the_limits_of_s3(size):
    part = transfers.part_size(size)
    assert 5 * MIB <= part <= 5 << 30
    assert part * 10_000 >= size


def test_an_unfinished_upload_is_aborted(server, proxy):
    url = server.url()
    _stream(open_store(url), 17, finish=False)
    assert proxy.count("POST .*uploads") == 1
    assert server.keys(url) == server.uploads(url) == []


@pytest.mark.parametrize("request_", ["partNumber=1&", "partNumber=3&", "POST .*uploadId"])
def test_a_failed_upload_is_aborted(server, proxy, request_):
    url = server.url()
    proxy.inject(403, request_)
    with pytest.raises(PermissionError, match="Injected403"):
        _stream(open_store(url), 17)
    assert server.keys(url) == server.uploads(url) == []


@pytest.mark.parametrize("action", [500, 503, 429, "drop", "forget"])
def test_every_request_is_retried(server, proxy, action):
    store = open_store(server.url(), timeout=30)
    patterns = ["PUT .*/a$", "PUT .*/b$", "HEAD", "GET .*/b$", "list-type", "DELETE .*/a$"]
    faults = [proxy.inject(action, pattern, times=1) for pattern in patterns]
    store.put("a", b"contents")
    store.copy("a", "b")
    store.delete("a")
    assert list(store.list()) == ["b"]
    assert read_metadata(store, "b") == b"contents"
    assert [fault.hits for fault in faults] == [1] * len(faults)


def test_parts_are_retried_and_a_cut_answer_is_resumed(server, proxy):
    store = open_store(server.url(), timeout=30)
    faults = [proxy.inject(503, p, times=1) for p in ("uploads", "partNumber=2", "POST .*uploadId")]
    faults.append(proxy.inject("cut", "GET", times=1))
    _stream(store, 9)
    assert read_range(store.open("file"), 256, MIB) == bytes(range(256)) * 4096
    assert [fault.hits for fault in faults] == [1] * 4


@pytest.mark.parametrize(
    ("action", "cause", "seconds", "window"),
    [(503, "Injected503", 60, 0.5), ("stall", "timed out", 0.5, 4)],
)
def test_retries_end_with_the_cause(server, proxy, monkeypatch, action, cause, seconds, window):
    clocks.limit_requests(monkeypatch, seconds, window)
    store = open_store(server.url())
    proxy.inject(action)
    with pytest.raises(OSError, match=cause):
        store.put("a", b"contents")
    assert len(proxy.requests) > 1


@pytest.mark.parametrize("timeout", [1.5, 60, 600, 10**6])
def test_the_last_retry_ends_within_half_of_the_timeout(server, timeout):
    for client in connect("s3", s3.BUCKET, timeout).clients.values():
        retries, request = client.retry_config, client.client_options["timeout"]
        waits = retries["retry_timeout"] + retries["backoff"]["max_backoff"]
        count, unit = re.fullmatch(r"(\d+)(ms|s|m)", request).groups()
        seconds = int(count) * {"ms": 0.001, "s": 1, "m": 60}[unit]
        assert waits.total_seconds() + seconds <= timeout / 2
    request, window = limits(Patience.FULL, timeout)
    assert request < window  # so that one that has timed out is tried again


def test_a_reader_never_mixes_two_versions(server):
    store = open_store(server.url())
    store.put("a", b"1111")
    reader = store.open("a")
    store.put("a", b"2222")
    with pytest.raises(OSError, match="changed meanwhile"):
        read_range(reader, 2, 2)


def test_a_copy_stays_on_the_server_unless_it_is_too_large(server, proxy, monkeypatch):
    store = open_store(server.url())
    store.put("a", b"0123456789")
    store.copy("a", "b")
    assert proxy.count("GET") == 0
    monkeypatch.setattr(object_store, "_COPY_BYTES", 9)
    monkeypatch.setattr(object_store, "_STEP_BYTES", 4)
    store.copy("a", "c")
    assert proxy.count("GET") == 3
    assert read_metadata(store, "b") == read_metadata(store, "c") == b"0123456789"


def _restore(url):
    return anyshard.Checkpointer(url).restore({"n": 0})


def test_a_paged_or_throttled_listing_never_reads_as_a_fresh_run(server, proxy, monkeypatch):
    url = server.url()
    with anyshard.Checkpointer(url) as checkpoints:
        for step in (1, 10, 2, 9):  # the newest is on the last page
            checkpoints.save(step, {"n": step})
    proxy.page_size = 1
    throttled = proxy.inject(503, "continuation-token", times=2)
    assert _restore(url).step == 9
    assert throttled.hits == 2
    clocks.limit_requests(monkeypatch, request=60, window=0.25)
    for action, pattern in [(503, "list-type"), (403, "continuation"), (404, "list-type")]:
        proxy.inject(action, pattern)
        with pytest.raises(CheckpointError, match=f"Injected{action}"):
            _restore(url)
        proxy.heal()
    proxy.inject(503, "anyshard.json")
    with pytest.raises(CheckpointError, match="Injected503"):
        _restore(url)


def test_wrong_settings_are_errors_and_not_a_fresh_run(server, monkeypatch):
    with pytest.raises(CheckpointError, match="NoSuchBucket"):
        _restore("s3://mistyped/run")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(CheckpointError, match="SignatureDoesNotMatch"):
        _restore(server.url())


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("ftp://bucket/run", "s3://, gs:// or az://"),
        ("s3://", "not of the form"),
        ("s3://bucket/../run", "not of the form"),
        ("s3://key:secret@bucket/run", "not of the form"),
        (Path("s3://bucket/run"), "Pass a string"),
    ],
)
def test_a_bad_url_is_refused(location, message):
    with pytest.raises(CheckpointError, match=message):
        open_store(location)


def test_without_obstore_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    for name in ("bucket", "connection"):
        monkeypatch.delitem(sys.modules, f"anyshard.storage.object.{name}", raising=False)
    with pytest.raises(CheckpointError, match=r"pip install 'anyshard\[cloud\]'"):
        open_store("s3://bucket/run")
