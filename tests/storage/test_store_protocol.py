"""What the engine relies on, from every kind of store."""

import threading
import time
from contextlib import closing

import numpy as np
import pytest

from anyshard import CheckpointError
from anyshard.storage import open_store, read_metadata, read_range


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.s3)])
def location(request, tmp_path):
    return (
        str(tmp_path / "root")
        if request.param == "disk"
        else request.getfixturevalue("server").url()
    )


@pytest.mark.parametrize("size", [0, 1, 4097, (8 << 20) + 1])
def test_a_stream_comes_back_in_any_ranges(location, size):
    store, data = open_store(location), np.random.default_rng(size).bytes(size)
    scratch = np.empty(3_000_001, np.uint8)
    with closing(store.create("a/b", size)) as writer:
        for at in range(0, size, len(scratch)):
            portion = np.frombuffer(data[at : at + len(scratch)], np.uint8)
            scratch[: len(portion)] = portion
            writer.write(scratch[: len(portion)])
            scratch[:] = 0
        writer.finish()
    with closing(store.child("a").open("b")) as reader:
        assert reader.size == size
        buffers = np.split(np.empty(size - size // 3, np.uint8), [0, 1, 1, 1000])
        reader.read_into(size // 3, buffers)
        assert b"".join(buffer.tobytes() for buffer in buffers) == data[size // 3 :]
        with pytest.raises(EOFError):
            read_range(reader, size // 2, size - size // 2 + 1)


def test_listing_replacing_copying_and_deleting(location):
    store, odd = open_store(location), "a b%20#?+é&=.json"
    assert store.list() == store.list("nothing") == {}
    store.put(odd, b"old")
    store.put("step-1/state/file", b"1")
    store.put("step-10/file", b"10")
    before = store.list()
    assert {name: item.is_folder for name, item in before.items()} == {
        odd: False, "step-1": True, "step-10": True
    }  # fmt: skip
    assert list(store.list("step-1")) == ["state"]
    store.put(odd, b"newer")
    assert store.list()[odd].size == 5
    assert store.list()[odd].stamp != before[odd].stamp
    store.copy(odd, "step-10/file")
    for path in (odd, odd, "step-1", "step-1/state"):  # absent or not empty is no error
        store.delete(path)
        store.remove_folder(path)
    store.child("step-1").remove_folder()
    assert read_metadata(store, "step-10/file") == b"newer"
    assert read_metadata(store, "step-1/state/file") == b"1"
    for path in (odd, "step-1"):
        with pytest.raises(FileNotFoundError):
            store.open(path)


def test_a_lock_keeps_others_out_until_it_is_released(location):
    with open_store(location).lock(600) as check:
        with pytest.raises(CheckpointError, match="another job is writing"):
            open_store(location).lock(0.1).__enter__()
        check()
    assert open_store(location).list() == {}  # so the next holder has no term to wait out
    with open_store(location).lock(600):
        pass
    assert open_store(location).list() == {}


def test_contenders_hold_a_lock_one_at_a_time(location):
    inside, seen = [], []

    def contend():
        for _ in range(3):
            with open_store(location).lock(60):
                inside.append(1)
                time.sleep(0.005)
                seen.append(len(inside))
                inside.pop()

    threads = [threading.Thread(target=contend) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [1] * 12
