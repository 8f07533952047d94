from safetensors.torch import load_file

from support import oracle
from support.shell import cli, error, flip, report


def test_the_commands_over_s3(root, trained, server, tmp_path):
    url = server.url()
    for step in (2, 3):
        cli("convert", root / f"checkpoint-{step}", f"{url}/run/checkpoint-{step}")
    assert [row["step"] for row in report("ls", f"{url}/run/")["checkpoints"]] == [2, 3]
    assert report("verify", f"{url}/run")["path"] == f"{url}/run/checkpoint-3"
    assert report("inspect", f"{url}/run", "--stats")["not_finite"] == []
    cli("diff", root, f"{url}/run")
    cli("average", f"{url}/run", f"{url}/mean", "--last", 2)
    cli("average", root, tmp_path / "mean", "--last", 2)
    cli("diff", f"{url}/mean", tmp_path / "mean")
    assert report("prune", f"{url}/run", "--keep", 1)["removed"] == ["checkpoint-2"]
    assert not [key for key in server.keys(url) if "checkpoint-2" in key]

    for to, name in (("hf", "hf"), ("torch", "state.pt"), ("dcp", "dcp")):
        cli("convert", f"{url}/run", f"{url}/{name}", "--to", to)
        assert "--overwrite" in error("convert", root, f"{url}/{name}", "--to", to)
        cli("convert", f"{url}/{name}", tmp_path / to, "--to", "hf")
        found = load_file(tmp_path / to / "model.safetensors")
        expected = {k.removeprefix("model/"): v for k, v in trained[1].items() if k[0] == "m"}
        oracle.assert_same(found, expected)

    before = server.keys(url)
    flip(sorted((root / "checkpoint-3").glob("model-*"))[-1])
    for to in ("hf", "anyshard"):
        error("convert", root, f"{url}/new", "--to", to, "--max-shard-size", "100B")
        assert server.keys(url) == before
