import shutil

import pytest
import shell

from support import ranks


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A run of three checkpoints from two ranks, and the last one's tensors."""
    root = tmp_path_factory.mktemp("cli") / "run"
    return root, ranks.run(2, shell.train_and_save, root)[0]


@pytest.fixture
def root(trained, tmp_path):
    """A copy of that run to spoil."""
    return shutil.copytree(trained[0], tmp_path / "run")
