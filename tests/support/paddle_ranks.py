"""Runs functions on real ranks in an environment that has Paddle and no PyTorch.

Run as a script there, it is the server that imports Paddle once and forks the ranks.
"""

import atexit
import gc
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack, suppress
from functools import cache
from importlib import import_module
from pathlib import Path

from support.needs import python
from support.ports import reserved

ROOT = Path(__file__).parents[2]
JOBS = ROOT / "tests/frameworks/paddle"  # has the modules that ranks run
SAMPLES = ROOT / "tests/data/paddlenlp"
_LISTENING = "0A"  # a socket's state in /proc/net/tcp


@cache
def _server(environment):
    home = tempfile.TemporaryDirectory()
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT / "tests"), str(JOBS)]),
        "PPNLP_HOME": home.name,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
    }
    command = [python(environment), "-P", __file__, environment]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables)
    atexit.register(lambda: (server.kill(), server.wait(), home.cleanup()))
    return server


def run(world, function, /, *args, environment="paddle", deadline=180, **kwargs):
    """Each rank's result of `function`, given as "module.name"."""
    server = _server(environment)
    try:
        pickle.dump((world, function, args, kwargs, deadline), server.stdin)
        server.stdin.flush()
        outcomes = pickle.load(server.stdout)
    except BaseException:
        _server.cache_clear()  # its next answer would be to this question
        raise
    failures = [f"rank {rank}:\n{value}" for rank, (ok, value) in enumerate(outcomes) if not ok]
    assert not failures, "\n".join(failures)
    return [value for _, value in outcomes]


def _await_listener(port):
    """A client of Paddle's that comes before its server sleeps for 3 s, so wait less than that."""
    for _ in range(300):
        rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
        if any(row[1].endswith(f":{port:04X}") and row[3] == _LISTENING for row in rows):
            return
        time.sleep(0.01)


def _separate_gloo_groups():
    """Paddle's gloo groups all meet under the same keys, so one may read stale addresses."""
    from paddle.base import core
    from paddle.distributed import collective

    held = ExitStack()  # until the rank ends

    def create(backend, store, rank, size, name, pg_options=None, group_id=0, **_):
        if rank == 0:
            store.set(f"own/{group_id}", str(*held.enter_context(reserved(1))))
        port = int(store.get(f"own/{group_id}"))
        if rank != 0:
            _await_listener(port)
        own = core.TCPStore("127.0.0.1", port, rank == 0, size, 120)
        return core.ProcessGroupGloo.create(own, rank, size, group_id)

    collective._new_process_group_impl = create


def _rank(rank, addresses, folder, function, args, kwargs):
    os.setpgid(0, 0)
    os.chdir(folder)
    log = os.open(f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    master, *endpoints = addresses
    if len(endpoints) > 1:
        os.environ.update(
            PADDLE_TRAINER_ID=str(rank),
            PADDLE_RANK_IN_NODE=str(rank),
            PADDLE_TRAINERS_NUM=str(len(endpoints)),
            PADDLE_CURRENT_ENDPOINT=endpoints[rank],
            PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
            PADDLE_MASTER=master,
            PADDLE_DISTRI_BACKEND="gloo",
        )
    try:
        if rank != 0:
            _await_listener(int(master.rpartition(":")[2]))
        module, name = function.rsplit(".", 1)
        outcome = pickle.dumps((True, getattr(import_module(module), name)(*args, **kwargs)))
    except BaseException:
        outcome = pickle.dumps((False, traceback.format_exc()))
    Path(f"{rank}.part").write_bytes(outcome)
    os.rename(f"{rank}.part", f"{rank}.result")
    time.sleep(600)  # stay alive for the peers, until the server has every result


def _launch(world, function, args, kwargs, deadline):
    with tempfile.TemporaryDirectory() as name, reserved(world + 1) as ports:
        folder, addresses, children = Path(name), [f"127.0.0.1:{port}" for port in ports], []
        for rank in range(world):
            if not (child := os.fork()):
                try:
                    _rank(rank, addresses, folder, function, args, kwargs)
                finally:
                    os._exit(1)
            children.append(child)
        end, outcomes = time.monotonic() + deadline, {}
        while len(outcomes) < world and time.monotonic() < end:
            time.sleep(0.02)
            for rank in set(range(world)) - outcomes.keys():
                if (folder / f"{rank}.result").exists():
                    outcomes[rank] = pickle.loads((folder / f"{rank}.result").read_bytes())
            flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
            died = any(os.waitid(os.P_PID, child, flags) for child in children)
            if died or not all(ok for ok, _ in outcomes.values()):
                end = min(end, time.monotonic() + 2)
        for child in children:
            with suppress(ProcessLookupError):
                os.killpg(child, signal.SIGKILL)
            os.waitpid(child, 0)
        logs = [(folder / f"{rank}.log").read_text(errors="replace") for rank in range(world)]
        return [outcomes.get(r, (False, f"no result\n{logs[r][-1500:]}")) for r in range(world)]


def _serve(environment):
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    import_module("paddle.distributed.fleet")
    if environment != "paddle":
        import_module(f"{environment}.utils.downloader").DOWNLOAD_CHECK = True  # no usage ping
        import_module(f"{environment}.trainer").Trainer  # noqa: B018
        import_module(f"{environment}.transformers").LlamaForCausalLM  # noqa: B018
    for name in ("anyshard.frameworks.paddle", "anyshard.run.checkpointer"):
        import_module(name)  # beside Paddle, loading their extensions takes a second
    _separate_gloo_groups()
    gc.freeze()
    with suppress(EOFError):
        while True:
            pickle.dump(_launch(*pickle.load(sys.stdin.buffer)), answers)
            answers.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])
