import os
from pathlib import Path

import pytest

os.environ.update(
    OMP_NUM_THREADS="1",
    MASTER_ADDR="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    AWS_EC2_METADATA_DISABLED="true",
    DS_ACCELERATOR="cpu",
    # The fork server imports `support.preload` before it takes over our `sys.path`.
    PYTHONPATH=os.pathsep.join(
        [str(Path(__file__).parent), *filter(None, [os.getenv("PYTHONPATH")])]
    ),
)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
