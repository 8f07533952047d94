"""The real trainers, on the released checkpoints of theirs once those are shrunk."""

import os
import shutil
from pathlib import Path

import pytest

import anyshard
from support.oracle import assert_same
from support.ranks import run
from support.shell import cli, error

from . import single_specimens as single


def _try_to_resume(name, home):
    for variable in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[variable]
    train, root = getattr(single, f"with_{name}"), home / "run"
    path = shutil.copytree(Path(__file__).parent / "v1" / name, home / "released")
    cli("shrink", path)
    with pytest.raises(anyshard.CheckpointError, match="is weights only"):
        train(str(root), str(path))
    to = "trainer" if name == "transformers" else name
    assert "--to hf" in error("convert", path, home / "stock", "--to", to)
    if name == "transformers":
        unbroken, _ = train(str(root))
        cli("shrink", root / "checkpoint-4", "--force")
        assert_same(train(str(root), True), (unbroken, 2))
        for step in (2, 4):
            cli("shrink", root / f"checkpoint-{step}", "--force")
        with pytest.raises(anyshard.CheckpointError, match="is not a fresh run"):
            train(str(root), True)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("transformers", marks=pytest.mark.slow),
        pytest.param("lightning", marks=pytest.mark.lightning),
    ],
)
def test_they_never_resume_from_weights_alone(name, tmp_path):
    run(1, _try_to_resume, name, tmp_path, backend=None)
