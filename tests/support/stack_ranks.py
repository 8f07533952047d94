"""Runs functions on real ranks in the environment of torchtitan, Megatron or verl.

Run as a script there, it is the server that starts the ranks with `support.ranks`. Its fork server
imports the module that has the functions once, and with it the stack.
"""

import atexit
import os
import pickle
import subprocess
import sys
import traceback
from contextlib import suppress
from functools import cache
from importlib import import_module

from support import needs


@cache
def _server(environment, module):
    paths = [needs.REPOSITORY / "src", needs.REPOSITORY / "tests", needs.REPOSITORY]
    variables = {"PYTHONPATH": os.pathsep.join(map(str, paths)), needs.PRELOAD: module}
    server = subprocess.Popen(
        [needs.python(environment), "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | variables,
    )
    atexit.register(lambda: (server.kill(), server.wait()))
    return server


def run(environment, world, function, /, *args, **kwargs):
    """As `ranks.run`, in `.venv-<environment>`. `function` is given as "package.module.name"."""
    module, _, name = function.rpartition(".")
    server = _server(environment, module)
    try:
        pickle.dump((world, module, name, args, kwargs), server.stdin)
        server.stdin.flush()
        ok, outcome = pickle.load(server.stdout)
    except BaseException:
        _server.cache_clear()  # its next answer would be to this question
        raise
    assert ok, outcome
    return outcome


def _call(module, name, /, *args, **kwargs):
    return getattr(import_module(module), name)(*args, **kwargs)


def _serve():
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the stacks print

    from support import ranks, stack_ranks  # `_call` under a name that the ranks can import

    with suppress(EOFError):
        while True:
            world, module, name, args, kwargs = pickle.load(sys.stdin.buffer)
            try:
                answer = True, ranks.run(world, stack_ranks._call, module, name, *args, **kwargs)
            except Exception:
                answer = False, traceback.format_exc()
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
