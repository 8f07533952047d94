"""Loopback ports for servers that must be told their port before they start."""

import socket
from contextlib import ExitStack, contextmanager


@contextmanager
def reserved(count):
    """Ports that stay ours for the block: a port that is only found free may be taken meanwhile.

    Linux hands a bound port to nobody who asks for any port, yet while we do not listen it lets in
    a server that names it with SO_REUSEADDR, as those of Go, PyTorch and Paddle do.
    """
    with ExitStack() as stack:
        holders = [stack.enter_context(socket.socket()) for _ in range(count)]
        for holder in holders:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
        yield [holder.getsockname()[1] for holder in holders]
