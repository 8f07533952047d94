import pytest


@pytest.fixture
def small_buckets(monkeypatch):
    """So that tiny tensors are cut, and fill several buckets."""
    for name in ("HOST_BUCKET", "DEVICE_BUCKET"):
        monkeypatch.setattr(f"anyshard.frameworks.torch.offload.buckets.{name}", 2048)


@pytest.fixture(params=["cpu", "folder"])
def to(request, tmp_path, small_buckets):
    return "cpu" if request.param == "cpu" else tmp_path / "scratch"
