"""A wheel and a git URL, installed into a new environment outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest

import anyshard
from support.needs import online

from .test_docs import REPOSITORY, blocks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def call(*command, cwd, ok=True):
    env = {key: value for key, value in online().items() if key != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert (done.returncode == 0) == ok, done.stderr
    return done.stdout if ok else done.stderr


def wheel(folder):
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", REPOSITORY, cwd=folder)
    return next(folder.glob("anyshard-*.whl"))


def git_url(folder):
    source = folder / "source"
    shutil.copytree(REPOSITORY / "src", source / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(REPOSITORY / name, source)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        call("git", *arguments, cwd=source)
    return f"git+{source.as_uri()}"


def installed(folder):
    """What pip has put in place for anyshard: its files, its requirements and its command."""
    site = next(folder.glob("env/lib/*/site-packages"))
    files = [
        *(site / "anyshard").rglob("*.*"),
        *site.glob("anyshard-*/METADATA"),
        folder / "env/bin/anyshard",
    ]
    return {path: path.read_bytes() for path in files if "__pycache__" not in path.parts}


def test_a_wheel_works_elsewhere_and_a_git_url_installs_the_same(tmp_path):
    venv.create(tmp_path / "env")
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/anyshard"
    pip = sys.executable, "-m", "pip", "--python", python
    call(*pip, "install", "--no-compile", wheel(tmp_path), cwd=tmp_path)

    anyshard.save(tmp_path / "plain", {"x": np.arange(4)})
    call(command, "verify", "plain", cwd=tmp_path)
    code = "import anyshard; print(anyshard.open('plain')['x'].sum(), anyshard.__file__)"
    total, home = call(python, "-c", code, cwd=tmp_path).split()
    assert total == "6"
    assert Path(home).is_relative_to(tmp_path)
    assert (Path(home).parent / "py.typed").exists()
    for code, extra in (
        ("import anyshard; anyshard.save('c', {}, compress='lossless')", "compress"),
        ("import anyshard.integrations.transformers", "transformers"),
    ):
        assert f"anyshard[{extra}]" in call(python, "-c", code, cwd=tmp_path, ok=False)

    # torch is borrowed from this environment, behind the new one's own packages.
    (Path(home).parents[1] / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    example = next(code for kind, code in blocks(REPOSITORY / "docs/guide.md") if kind == "python")
    starts = [call(python, "-c", f"{example}\nprint(start)", cwd=tmp_path) for _ in range(2)]
    assert int(starts[0]) == 0 < int(starts[1])

    from_wheel = installed(tmp_path)
    (Path(home).parents[1] / "borrowed.pth").unlink()
    call(*pip, "uninstall", "--yes", "anyshard", cwd=tmp_path)
    assert not command.exists()
    call(*pip, "install", "--no-compile", git_url(tmp_path), cwd=tmp_path)
    assert installed(tmp_path) == from_wheel
