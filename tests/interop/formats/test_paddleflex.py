"""Folders of `paddle.distributed.save_state_dict`, read where Paddle is not installed."""

import random
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyshard
from support import paddle_ranks, ranks
from support.oracle import assert_same
from support.seeded import SEED
from support.shell import cli, report

pytestmark = pytest.mark.paddle

SPECS = {
    "rows": ((6, 3), "float32"),
    "columns": ((3, 4), "float16"),
    "flat": ((3, 4, 3), "float32"),
    "half": ((4, 5), "bfloat16"),
    "short": ((4, 5), "float32"),
    "whole": ((3,), "int64"),
    "scalar": ((), "float32"),
}
_CHANCE = np.random.default_rng(0)
ARRAYS = {key: np.array(_CHANCE.integers(99, size=s), np.float32) for key, (s, _) in SPECS.items()}


def job(world, name, *args, **options):
    return paddle_ranks.run(world, f"flex_jobs.{name}", *args, **options)[0]


def read(path):
    return {name: np.asarray(array, np.float32) for name, array in anyshard.open(path).items()}


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    job(2, "save_pieces", str(folder := tmp_path_factory.mktemp("flex")), ARRAYS)
    return folder


@pytest.mark.parametrize("options", [{}, {"safetensors": True, "save_replicas": True}], ids=str)
def test_every_kind_of_shard(options, tmp_path):
    job(2, "save_pieces", str(folder := tmp_path / "flex"), ARRAYS, **options)
    expected = {f"model/{key}": array for key, array in ARRAYS.items()}
    assert_same(read(folder), expected)
    assert [str(anyshard.open(folder)[f"model/{key}"].dtype) for key in SPECS] == [
        dtype for _, dtype in SPECS.values()
    ]
    assert "Paddle flex" in cli("inspect", folder).stdout
    cli("verify", folder)
    cli("convert", folder, tmp_path / "ours")
    assert_same(read(tmp_path / "ours"), expected)


def test_paddles_own_loader_agrees(pieces):
    """It leaves out a range that is shorter than a row, so the saved arrays have the last word."""
    specs = {key: spec for key, spec in SPECS.items() if key != "short"}
    ours = read(pieces)
    assert_same(
        job(1, "load_by_paddle", str(pieces), specs), {k: ours[f"model/{k}"] for k in specs}
    )


def _column(path):
    piece = anyshard.Piece(torch.zeros(3, 4, 1), shape=(3, 4, 3), offset=(0, 0, dist.get_rank()))
    anyshard.load(path, {"flat": piece})
    return piece.tensor


def test_flat_ranges_into_other_shards(pieces):
    assert_same(torch.cat(ranks.run(3, _column, pieces), 2).numpy(), ARRAYS["flat"])


@pytest.mark.parametrize(
    ("form", "half"),
    [("plain", False), ("plain", True), ("nested", True), ("joined", False), ("split", True)],
)
def test_training_resumes_in_paddle(form, half, tmp_path):
    expected = job(2 if form == "split" else 1, "save_training", str(tmp_path), form, half)
    assert_same(job(1, "resume", str(tmp_path), half), expected)


def _twin():
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Linear(7, 7))
    model[3].weight = model[2].weight
    return {"net": model, "adam": torch.optim.AdamW(model.parameters(), 0.01)}


def test_training_resumes_in_pytorch(tmp_path):
    expected, state = job(2, "save_training", str(tmp_path), "split"), _twin()
    anyshard.load(tmp_path, state)
    for _ in range(2):
        state["net"](torch.linspace(-1, 1, 10).view(2, 5)).square().mean().backward()
        state["adam"].step()
        state["adam"].zero_grad()
    for key, value in state["net"].state_dict().items():
        np.testing.assert_allclose(value.numpy().T, expected[key], atol=1e-6)


def test_state_that_cannot_be_named_is_refused(tmp_path):
    job(1, "save_training", str(tmp_path), "plain", safetensors=True)
    model, optimizer = _twin().values()
    with pytest.raises(anyshard.StateMismatchError, match="under Paddle's own names"):
        anyshard.load(tmp_path, {"model": model, "optimizer": optimizer}, strict=False)
    anyshard.load(tmp_path, {"model": model})
    assert_same(model[0].weight.detach().numpy().T, anyshard.open(tmp_path)["model/0.weight"])


def test_a_dict_of_tensors_gets_the_keys_as_they_were_saved(tmp_path):
    job(1, "save_training", str(tmp_path), "joined")
    state, opened = {"model": {"0.bias.moment1_0": torch.zeros(7)}}, anyshard.open(tmp_path)
    anyshard.load(tmp_path, state, strict=False)
    assert_same(state["model"]["0.bias.moment1_0"], opened["optimizer/model/0.bias/exp_avg"])


def test_the_highest_number_is_read_unless_an_index_is_named(pieces, tmp_path):
    folder = shutil.copytree(pieces, tmp_path / "copy")
    job(2, "save_pieces", str(folder), {key: a + 1 for key, a in ARRAYS.items()}, unique_id=10)
    assert_same(read(folder)["model/flat"], ARRAYS["flat"] + 1)
    assert_same(read(folder / "0.metadata")["model/flat"], ARRAYS["flat"])
    (folder / "10.metadata").unlink()
    with pytest.raises(anyshard.CorruptCheckpointError, match=r"lacks 10\.metadata"):
        anyshard.open(folder)


def test_a_pickle_is_not_read_into_memory(tmp_path):
    job(1, "save_large", str(tmp_path), 16384)
    state = {"w1": torch.empty(16384, 1024), "turned": torch.empty(3, 2)}
    tracemalloc.start()
    anyshard.load(tmp_path, state)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.75 * state["w1"].nbytes
    assert state["w1"].eq(1).all()
    assert torch.equal(state["turned"], torch.arange(6.0).view(2, 3).T)


def test_missing_short_and_mangled_files(pieces, tmp_path):
    folder, chance = shutil.copytree(pieces, tmp_path / "copy"), random.Random(SEED)
    for file in (folder / "0.metadata", folder / "1_0.distcp"):
        whole = file.read_bytes()
        for length in range(0, len(whole), 41):
            file.write_bytes(whole[:length])
            with pytest.raises(anyshard.CorruptCheckpointError):
                read(folder)
        assert report("verify", folder, status=1)["damaged"]
        for _ in range(150):
            data = bytearray(whole)
            data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
            file.write_bytes(data)
            try:
                dict(anyshard.open(folder))
            except anyshard.CheckpointError as error:
                assert " failed: " not in str(error)
        file.unlink()
        with pytest.raises(anyshard.CorruptCheckpointError, match=f"lacks {file.name}"):
            anyshard.open(folder)
        file.write_bytes(whole)


CONFIG = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
WORDS = np.array([[1, 5, 9, 3, 7, 2]])


@pytest.mark.paddleformers
@pytest.mark.parametrize(
    ("family", "tied", "sharding"),
    [
        ("Llama", False, "stage1"),
        ("Qwen2", True, ""),
        pytest.param("Qwen3", False, "", marks=pytest.mark.exhaustive),
    ],
)
def test_a_checkpoint_of_paddleformers_trainer(family, tied, sharding, tmp_path):
    """The third step, taken from the second checkpoint, gives what the Trainer's own gave."""
    import transformers

    config, folder = CONFIG | {"tie_word_embeddings": tied}, tmp_path / "checkpoint-2"
    given, options = (family, config, WORDS), {"environment": "paddleformers"}
    expected = job(
        2 if sharding else 1, "train_formers", *given, str(tmp_path), sharding=sharding, **options
    )
    folder = folder.rename(tmp_path / "moved")  # so that its name does not give the step
    assert_same(job(1, "resume_formers", *given, str(folder), **options), expected)

    settings = getattr(transformers, f"{family}Config")(**config)
    model, words = transformers.AutoModelForCausalLM.from_config(settings), torch.tensor(WORDS)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.0)
    assert anyshard.load(folder, {"model": model, "optimizer": optimizer}).step == 2
    nn.functional.cross_entropy(model(words[:, :-1]).logits[0], words[0, 1:]).backward()
    optimizer.step()
    np.testing.assert_allclose(model(words).logits.detach(), expected, atol=1e-4)

    settings.save_pretrained(tmp_path / "checkpoint-3")
    cli("convert", tmp_path / "checkpoint-3", tmp_path / "hf", "--to", "hf")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    np.testing.assert_allclose(model(words).logits.detach(), expected, atol=1e-5)

    (folder / "scheduler.pdparams").unlink()
    with pytest.raises(anyshard.CorruptCheckpointError, match="lacks scheduler"):
        anyshard.open(folder)
    shutil.rmtree(folder / "master_weight")
    with pytest.raises(anyshard.CorruptCheckpointError, match="lacks master_weight"):
        anyshard.open(folder)
