"""The marks that say what a test needs: how to tell that it is missing, and what to preload."""

import os
import shutil
import subprocess
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
# For each mark, what its ranks would each spend seconds importing or computing.
PACKAGES = {
    "bitsandbytes": [],
    "colossalai": [],
    "datasets": ["datasets", "transformers.trainer"],
    "deepspeed": ["deepspeed.ops:__compatible_ops__", "deepspeed.runtime.zero.muon.muon_optimizer"],
    "lightning": ["lightning"],
    "pytorch_optimizer": [],
    "torchao": [],
    "trl": ["transformers.trainer", "trl.trainer.sft_trainer"],
}
ENVIRONMENTS = ("megatron", "paddle", "paddleformers", "paddlenlp", "torchtitan", "verl")
# The marks that name a program of scripts/install-storage.sh.
PROGRAMS = ("azurite", "bindfs", "minio", "rclone", "s3fs")
# Runs a command as the first process of new namespaces. Its end ends all that it has started.
UNSHARE = ["unshare", "--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
PRELOAD = "ANYSHARD_TEST_PRELOAD"


def python(environment):
    return REPOSITORY / f".venv-{environment}/bin/python"


def program(name):
    """The path of a program, from .tools/ or else from PATH. None if it is in neither."""
    folders = [*map(str, REPOSITORY.glob(".tools/*/bin")), *os.get_exec_path()]
    return shutil.which(name, path=os.pathsep.join(folders))


def file_system(path):
    """The type of the mount that holds `path`, such as "ext4"."""
    command = ["findmnt", "--noheadings", "--output=FSTYPE", "--target", path]
    return subprocess.check_output(command, text=True).split()[-1]


def online():
    """The environment for a process that installs packages, and so needs DNS."""
    return {name: value for name, value in os.environ.items() if name != "RES_OPTIONS"}


def _failure_in_namespaces(script):
    """The error that a shell script ends with in new namespaces, or None."""
    if not shutil.which("unshare"):
        return "unshare is not on PATH"
    done = subprocess.run([*UNSHARE, "sh", "-ec", script], capture_output=True, text=True)
    return (done.stderr.strip() or f"`{script}` failed") if done.returncode else None


def _missing_for_mounts(mark):
    if mark == "namespaces":
        if failure := _failure_in_namespaces("ip link set lo up; mount -t tmpfs none /tmp"):
            return f"needs root, and mount, network and pid namespaces: {failure}"
        return None
    if reason := missing("namespaces"):
        return reason
    if mark == "fuse":
        if failure := _failure_in_namespaces("fusermount3 --version; : <>/dev/fuse"):
            return f"needs FUSE: {failure}"
    if mark == "ext4" and file_system(tempfile.gettempdir()) != "ext4":
        script = "mkfs.ext4 -q /tmp/image 8M; mount -o loop /tmp/image /tmp"
        if failure := _failure_in_namespaces(f"mount -t tmpfs none /tmp; {script}"):
            return f"needs a temporary folder on ext4, or a loop device: {failure}"
    return None


@cache
def missing(mark):
    """Why a test with this mark cannot run here, or None if it can."""
    if mark in PACKAGES and not find_spec(mark):
        return f"needs the package {mark}; `make test-slow` installs it"
    if mark in ENVIRONMENTS and not python(mark).exists():
        return f"needs .venv-{mark}; `make test-slow` sets it up"
    if mark in PROGRAMS and not program(mark):
        return f"needs {mark}; `make test-slow` installs it, or says why it cannot"
    if mark in ("namespaces", "fuse", "ext4"):
        return _missing_for_mounts(mark)
    if mark == "s3":
        programs = (
            "weed",
            REPOSITORY / ".tools/seaweedfs/bin/weed",
            "micromamba",
            "mamba",
            "conda",
        )
        if not any(map(shutil.which, programs)):
            return "needs SeaweedFS: put weed on PATH, or install micromamba, mamba or conda"
    if mark == "hub" and not (REPOSITORY / ".tools/hub").exists():
        return "needs published models; `make test-slow` downloads them"
    if mark == "gpu":
        import torch

        if not torch.accelerator.is_available():
            return "needs an accelerator"
    return None


def preload(marks):
    """Have the fork server import, once, what the ranks of tests with these marks need."""
    present = [mark for mark in PACKAGES if mark in marks and not missing(mark)]
    os.environ[PRELOAD] = " ".join(name for mark in present for name in PACKAGES[mark])
