"""A job that gets SIGKILL at a chosen point of its save. The points are calls of the `Store`."""

import os
import signal
from functools import partial
from unittest import mock

import torch.distributed as dist

from anyshard.storage import open_store

from . import jobs

MANIFEST = "anyshard.json"
LEASE_SECONDS = 1.0


def intercept(kind, name, matches, action, after=False):
    """Call `action` before, or after, each call of a store's method whose path `matches`."""
    original = getattr(kind, name)

    def method(self, path, *args, **kwargs):
        if matches(path) and not after:
            action()
        result = original(self, path, *args, **kwargs)
        if matches(path) and after:
            action()
        return result

    setattr(kind, name, method)


def _in_a_data_file(kind, kill):
    create = kind.create

    def create_and_die_halfway(self, path, size):
        writer = create(self, path, size)
        write, written = writer.write, 0

        def write_half(data, release=None):
            nonlocal written
            write(data[: size // 2 - written], release)
            written += len(data)
            if written >= size // 2:
                kill()

        if path.startswith("state/rank-"):
            writer.write = write_half
        return writer

    kind.create = create_and_die_halfway


def _before_the_manifest(kind, kill):
    intercept(kind, "put", lambda path: path == MANIFEST, kill)


def _after_the_manifest(kind, kill):
    intercept(kind, "put", lambda path: path == MANIFEST, kill, after=True)


def _while_deleting(kind, kill):
    intercept(kind, "delete", lambda path: path.endswith(".safetensors"), kill, after=True)


POINTS = {
    "in-a-data-file": _in_a_data_file,
    "before-the-manifest": _before_the_manifest,
    "after-the-manifest": _after_the_manifest,
    "while-deleting": _while_deleting,
}


def _join_one_process_group():
    """Collective. One signal then ends all ranks, and none lives to report another's death."""
    os.setpgid(0, 0)
    group = [os.getpid()]
    dist.broadcast_object_list(group)
    os.setpgid(0, group[0])
    dist.barrier()
    return group[0]


def train_until(point, root, seeds, keep):
    """`jobs.train`, until a rank reaches the point and kills all ranks."""
    kill = partial(os.killpg, _join_one_process_group(), signal.SIGKILL)
    POINTS[point](type(open_store(root)), kill)
    # The next job waits until this one's lease on a bucket has run out, normally for 20 s.
    with mock.patch("anyshard.storage.object.lease._LONGEST_TERM", LEASE_SECONDS):
        jobs.train(root, seeds, keep)
