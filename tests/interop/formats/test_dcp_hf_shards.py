"""What DCP's HuggingFaceStorageWriter leaves on real ranks, before any consolidation."""

import json
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint import HuggingFaceStorageReader, HuggingFaceStorageWriter
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from typer.testing import CliRunner

import anyshard
from anyshard.cli.commands import app
from anyshard.integrations import dcp as drop_in
from support.dcp_folders import local, sharded, values
from support.models import Net, shard
from support.oracle import assert_same, gathered, whole
from support.ranks import run
from support.shell import cli, error, llama, report

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is")]

FORMS = ["plain", "mapped", "prefixed", "sub", "sub/sharded", "done", "done/sharded"]
CONFIG = '{"vocab_size": 6, "hidden_size": 4, "num_hidden_layers": 1}'


def _name(rank, part=1, parts=1):
    return f"shard-{rank + 1:05d}-model-{part:05d}-of-{parts:05d}.safetensors"


def _model(seed, layout="single"):
    torch.manual_seed(seed)
    return shard(Net(tied=False), layout)


def _write(state, path, **options):
    writer = HuggingFaceStorageWriter(str(path), save_distributed=True, **options)
    dcp.save(state, storage_writer=writer)


def _columns(seed):
    return {
        "model.embed_tokens.weight": sharded(values(seed, 6, 4)),
        "model.layers.0.weight": sharded(values(seed, 2, 5, dtype=torch.bfloat16), Shard(1)),
        "scalar": values(seed),
    }


def _save(root):
    model = _model(0, "fsdp2")
    weights = get_model_state_dict(model)
    mapping = {key: 1 + ("blocks" in key) for key in weights}
    _write(weights, root / "plain")
    _write(weights, root / "mapped", fqn_to_index_mapping=mapping)
    _write({"model": weights}, root / "prefixed")
    _write(weights, root / "sub" / "sharded", fqn_to_index_mapping=mapping)
    _write(weights, root / "done", fqn_to_index_mapping=mapping, enable_consolidation=True)
    _write(_columns(0), root / "columns")
    dist.barrier()
    return gathered(model)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("shards")
    return root, run(3, _save, root)[0]


def _load_everywhere(root, expected):
    for form in FORMS:
        model = _model(1, "tp")
        anyshard.load(root / form, {"model": model})
        assert_same(gathered(model), expected, form)
    for form in ("plain", "prefixed"):
        weights = get_model_state_dict(_model(1, "fsdp2"))
        anyshard.load(root / form, {"model": weights})
        assert_same({f"model/{key}": whole(t) for key, t in weights.items()}, expected, form)
    ours, control = _columns(1), _columns(2)
    anyshard.load(root / "columns", ours)
    dcp.load(control, storage_reader=HuggingFaceStorageReader(str(root / "columns")))
    assert_same(local(ours), local(control))
    assert_same(local(ours), local(_columns(0)))


def test_loads_under_other_layouts(saved):
    run(2, _load_everywhere, *saved)


@pytest.mark.parametrize("form", ["plain", "mapped", "sub", "done/sharded", f"plain/{_name(1)}"])
def test_the_tools_see_whole_tensors(saved, form, tmp_path):
    root, expected = saved
    assert_same(dict(anyshard.open(root / form)), expected)
    assert "DCP shards" in cli("inspect", root / form).stdout
    cli("verify", root / form)
    report("diff", root / form, root / "done")
    cli("convert", root / form, tmp_path / "hf", "--to", "hf")
    converted = load_file(tmp_path / "hf" / "model.safetensors")
    assert_same({f"model/{key}": tensor for key, tensor in converted.items()}, expected)


def test_the_config_beside_the_subfolder_is_converted_too(saved, tmp_path):
    shutil.copytree(saved[0] / "columns", tmp_path / "in" / "sharded")
    (tmp_path / "in" / "config.json").write_text(CONFIG)
    cli("convert", tmp_path / "in", tmp_path / "hf", "--to", "hf")
    assert {p.name for p in (tmp_path / "hf").iterdir()} == {"config.json", "model.safetensors"}


def _without(source, folder, lost):
    shutil.copytree(source, folder)
    for name in lost:
        (folder / name).unlink()
    return folder


@pytest.mark.parametrize(
    ("form", "lost", "message"),
    [
        ("plain", [_name(0)], r"lacks shard-00001-model-*"),
        ("plain", [_name(1)], r"lacks shard-00002-model-*"),
        ("plain", [_name(0), _name(1)], "lacks shard-00001-model-*"),
        ("plain", [_name(1), _name(2)], "only the first rank's files"),
        ("mapped", [_name(1, 2, 2)], "leave a gap"),
        ("mapped", [_name(2, 2, 2)], f"lacks {_name(2, 2, 2)}"),
        ("mapped", [_name(rank, 2, 2) for rank in range(3)], "lacks shard-*-model-00002"),
    ],
)
def test_a_missing_file_is_an_error(saved, tmp_path, form, lost, message):
    folder = _without(saved[0] / form, tmp_path / "in", lost)
    for path in (folder, next(folder.iterdir())):
        with pytest.raises(anyshard.CheckpointError) as caught:
            anyshard.open(path)
        assert message in str(caught.value)
        with pytest.raises(anyshard.CheckpointError, match=r"missing"):
            anyshard.load(path, {"model": _model(1)}, strict=False)
    assert message in error("convert", folder, tmp_path / "hf", "--to", "hf")
    assert message in error("inspect", folder)
    assert message in error("diff", folder, saved[0] / "done")
    verified = CliRunner().invoke(app, ["verify", str(folder)])
    assert verified.exit_code and message in " ".join(verified.output.split())
    assert not (tmp_path / "hf").exists()


def test_the_last_ranks_file_is_missed_by_the_model_or_the_config(saved, tmp_path):
    folder = _without(saved[0] / "plain", tmp_path / "plain", [_name(2)])
    with pytest.raises(anyshard.StateMismatchError, match="a later rank's file is missing"):
        anyshard.load(folder, {"model": _model(1)}, strict=False)
    folder = _without(saved[0] / "columns", tmp_path / "columns", [_name(2)])
    (folder / "config.json").write_text(CONFIG)
    with pytest.raises(anyshard.CorruptCheckpointError, match="lacks a later rank's file"):
        anyshard.open(folder)


def test_whoever_cannot_check_the_shapes_is_warned(saved, tmp_path, caplog):
    folder = _without(saved[0] / "plain", tmp_path / "in", [_name(2)])
    warning = "Check that shard-00002-model-*-of-00001.safetensors is the last rank's"
    converted = ("convert", folder, tmp_path / "hf", "--to", "hf")
    for command in (("inspect", folder), ("verify", folder), ("diff", folder, folder), converted):
        assert warning in cli(*command).stderr
    for read in (anyshard.open, lambda path: anyshard.load(path, {"model": None})):
        caplog.clear()
        read(folder)
        assert warning in caplog.text
    caplog.clear()
    anyshard.load(saved[0] / "plain", {"model": _model(1)})
    assert "last rank" not in caplog.text


def _save_chunks(folder, name, chunks):
    """A rank's file, from each FQN's row offset and chunk."""
    offsets = {fqn: {"saved_offsets": [row, 0]} for fqn, (row, _) in chunks.items()}
    tensors = {fqn: chunk.clone() for fqn, (_, chunk) in chunks.items()}
    save_file(tensors, folder / name, {"DCP_SHARDING_INFO": json.dumps(offsets)})


def test_any_replica_may_have_written_a_chunk(tmp_path):
    """Under HSDP, DCP gives each chunk to the replica that has the least to write."""
    whole = values(0, 4, 2)
    for fqn, part, writers in (("a", 1, (0, 3)), ("b", 2, (0, 1)), ("c", 3, (2, 3))):
        for rank, row in zip(writers, (0, 2), strict=True):
            _save_chunks(tmp_path, _name(rank, part, 3), {fqn: (row, whole[row : row + 2])})
    assert_same(list(anyshard.open(tmp_path).values()), [whole] * 3)


def test_an_embedding_that_is_not_split_may_have_a_file_to_itself(tmp_path):
    embedding, weight = values(0, 6, 4), values(1, 4, 2)
    _save_chunks(tmp_path, _name(0, 1, 2), {"model.embed_tokens.weight": (0, embedding)})
    for rank in range(2):
        chunk = 2 * rank, weight[2 * rank : 2 * rank + 2]
        _save_chunks(tmp_path, _name(rank, 2, 2), {"model.layers.0.weight": chunk})
    (tmp_path / "config.json").write_text(CONFIG)
    assert_same(list(anyshard.open(tmp_path).values()), [embedding, weight])


def test_a_config_shows_that_one_ranks_tensors_are_whole(tmp_path):
    model = llama()
    model.config.save_pretrained(tmp_path)
    weights = model.state_dict()
    _write(weights, tmp_path)
    assert_same(dict(anyshard.open(tmp_path)), {f"model/{k}": t for k, t in weights.items()})
    # The first rank of a tensor-parallel job that does not split the embedding
    cut = {k: t[:, :12].contiguous() if "down_proj" in k else t for k, t in weights.items()}
    _write(cut, tmp_path)
    assert "only the first rank's files" in error("inspect", tmp_path)


def test_what_one_rank_saved_loads_into_its_model(tmp_path):
    _write(_model(0).state_dict(), tmp_path)
    model = _model(1)
    anyshard.load(tmp_path, {"model": model})
    assert_same(gathered(model), gathered(_model(0)))
    weights = _model(1).state_dict()
    drop_in.load(weights, checkpoint_id=tmp_path)
    assert_same(weights, _model(0).state_dict())


def test_a_renamed_file_is_still_one_ranks(saved, tmp_path):
    shutil.copy(saved[0] / "plain" / _name(1), tmp_path / "model.safetensors")
    for path in (tmp_path, tmp_path / "model.safetensors"):
        assert "is one rank's file" in error("inspect", path)


def _save_llama(path):
    model = llama()
    if dist.get_rank() == 0:
        model.config.save_pretrained(path)
    _write(get_model_state_dict(fully_shard(model)), path / "sharded")


def test_transformers_opens_the_converted_model(tmp_path):
    run(2, _save_llama, tmp_path / "in")
    cli("convert", tmp_path / "in", tmp_path / "hf", "--to", "hf")
    expected, loaded = llama(), llama(seed=1)
    opened = type(expected).from_pretrained(tmp_path / "hf")
    anyshard.load(tmp_path / "in", {"model": loaded})
    for model in (opened, loaded):
        assert_same(dict(model.state_dict()), dict(expected.state_dict()))
