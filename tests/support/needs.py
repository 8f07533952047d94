"""The marks that say what a test needs: how to tell that it is missing, and what to preload."""

import os
import shutil
from functools import cache
from importlib.util import find_spec
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
# For each mark, what its ranks would each spend seconds importing or computing.
PACKAGES = {
    "bitsandbytes": [],
    "colossalai": [],
    "deepspeed": ["deepspeed.ops:__compatible_ops__", "deepspeed.runtime.zero.muon.muon_optimizer"],
    "lightning": ["lightning"],
    "pytorch_optimizer": [],
    "torchao": [],
    "trl": ["transformers.trainer", "trl.trainer.sft_trainer"],
}
ENVIRONMENTS = ("paddle", "paddleformers", "paddlenlp")
PRELOAD = "ANYSHARD_TEST_PRELOAD"


def python(environment):
    return REPOSITORY / f".venv-{environment}/bin/python"


def online():
    """The environment for a process that installs packages, and so needs DNS."""
    return {name: value for name, value in os.environ.items() if name != "RES_OPTIONS"}


@cache
def missing(mark):
    """Why a test with this mark cannot run here, or None if it can."""
    if mark in PACKAGES and not find_spec(mark):
        return f"needs the package {mark}; `make test-slow` installs it"
    if mark in ENVIRONMENTS and not python(mark).exists():
        return f"needs .venv-{mark}; `make test-slow` sets it up"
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

        if not torch.cuda.is_available():
            return "needs a CUDA device"
    return None


def preload(marks):
    """Have the fork server import, once, what the ranks of tests with these marks need."""
    present = [mark for mark in PACKAGES if mark in marks and not missing(mark)]
    os.environ[PRELOAD] = " ".join(name for mark in present for name in PACKAGES[mark])
