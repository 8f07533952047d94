"""A script that writes one new file for a `SinkWriter`: `python sink.py PATH SIZE`.

Its standard input is a socket. It reads the file's bytes from that, and answers with one byte when
the file is open and another when it is closed: 0, or the number of the error. It imports little,
so that it starts fast.
"""

import errno
import os
import sys

_PORTION_BYTES = 1 << 20


def _write(path: str, size: int) -> None:
    with open(path, "xb") as file, open(0, "rb", closefd=False) as source:
        os.write(0, b"\0")
        while size:
            portion = source.read(min(size, _PORTION_BYTES))
            if not portion:
                raise OSError(errno.ECANCELED, "the file was abandoned")
            size -= file.write(portion)
        file.flush()
        os.fsync(file.fileno())


def _close_inherited() -> None:
    """Such as the job's connections to other ranks.

    Not every possible number: a container may allow a billion, which some Pythons close one by one.
    """
    os.closerange(3, 1 + max(map(int, os.listdir("/proc/self/fd"))))


def _main() -> None:
    _close_inherited()
    code = 0
    try:
        _write(sys.argv[1], int(sys.argv[2]))
    except OSError as error:
        code = error.errno or errno.EIO
    os.write(0, bytes([code]))


if __name__ == "__main__":
    _main()
