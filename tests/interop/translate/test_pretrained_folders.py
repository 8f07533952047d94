"""Hugging Face folders into live transformers models, with `from_pretrained` as the oracle."""

import copy
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file, save_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from transformers import conversion_mapping
from transformers.core_model_loading import (
    Chunk,
    ConversionOps,
    Interleave,
    PermuteForRope,
    Transpose,
    WeightConverter,
)

import anyshard
from anyshard.engine.read.blocks import BlockReader
from anyshard.tools.convert import convert
from anyshard.tools.verify import verify
from support.architectures import build
from support.needs import REPOSITORY
from support.oracle import assert_same, gathered
from support.pretrained_loads import assert_like_from_pretrained
from support.ranks import run


def saved(model, folder, edit=dict):
    model.save_pretrained(folder)
    file = folder / "model.safetensors"
    save_file(edit(load_file(file)), file, {"format": "pt"})
    return folder


def older(tensors):
    """As in bert-base-uncased."""
    return {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for key, tensor in tensors.items()
    }


def with_mask(tensors):
    """As in distilgpt2."""
    return tensors | {"transformer.h.0.attn.bias": torch.ones(1, 1, 8, 8).tril()}


@pytest.mark.parametrize(("name", "edit"), [("bert", older), ("gpt2", with_mask), ("vit", dict)])
def test_older_names_and_keys_to_ignore(name, edit, tmp_path, caplog):
    saved(build(name), tmp_path, edit)
    report = assert_like_from_pretrained(tmp_path, build(name, seed=1))
    assert not (report.missing or report.unexpected or "left out" in caplog.text)


@pytest.mark.parametrize(
    ("name", "edit", "rename"),
    [
        ("bert", older, {"gamma": "weight", "beta": "bias"}),
        ("gpt2", with_mask, {r"\.attn\.bias": None}),
    ],
)
def test_a_rename_that_does_the_same_still_works(name, edit, rename, tmp_path):
    saved(build(name), tmp_path, edit)
    assert_like_from_pretrained(tmp_path, build(name, seed=1), rename=rename)


@pytest.mark.parametrize("rename", [None, {"^model/": "model/backbone."}])
def test_a_model_within_a_module(rename, tmp_path):
    saved(build("bert"), tmp_path, older)
    outer = torch.nn.ModuleDict({"backbone": build("bert", seed=1)})
    anyshard.load(tmp_path, {"model": outer}, rename=rename)
    assert_same(gathered(outer.backbone), gathered(build("bert")))


def test_another_head_is_left_out_with_a_warning(tmp_path, caplog):
    config = build("bert").config
    saved(transformers.BertForPreTraining(config), tmp_path)
    report = assert_like_from_pretrained(tmp_path, transformers.BertForMaskedLM(config))
    assert len(report.unexpected) == 4 and "model/bert.pooler.dense.bias" in report.unexpected
    assert "4 tensors of another head" in caplog.text
    assert_like_from_pretrained(tmp_path, transformers.BertModel(config))


def test_what_no_head_explains_is_refused(tmp_path):
    saved(build("llama"), tmp_path, lambda tensors: tensors | {"extra.weight": torch.ones(2)})
    with pytest.raises(anyshard.StateMismatchError, match=r"extra\.weight"):
        anyshard.load(tmp_path, {"model": build("llama")})
    saved(build("llama"), tmp_path)
    with pytest.raises(anyshard.StateMismatchError, match=r"layers\.1"):
        anyshard.load(tmp_path, {"model": build("llama", num_hidden_layers=1)})


def test_another_head_hides_no_missing_weight_and_no_other_model(tmp_path):
    config = build("bert").config
    saved(transformers.BertForPreTraining(config), tmp_path)
    with pytest.raises(anyshard.StateMismatchError, match=r"classifier\.weight"):
        anyshard.load(tmp_path, {"model": transformers.BertForSequenceClassification(config)})
    cut = transformers.BertForMaskedLM(config)
    del cut.bert.encoder.layer[1]
    with pytest.raises(anyshard.StateMismatchError, match=r"layer\.1"):
        anyshard.load(tmp_path, {"model": cut})
    for other in ("roberta", "electra", "distilbert"):
        with pytest.raises(anyshard.StateMismatchError):
            anyshard.load(tmp_path, {"model": build(other)})


def test_layers_are_no_head_if_the_class_cannot_be_built_again(tmp_path, monkeypatch):
    saved(build("llama"), tmp_path)
    cut = build("llama")
    del cut.model.layers[1]
    monkeypatch.setattr(type(cut), "__init__", None)
    with pytest.raises(anyshard.StateMismatchError, match=r"layers\.1"):
        anyshard.load(tmp_path, {"model": cut})


@pytest.mark.parametrize("name", ["bert", "t5"])
def test_a_rename_loses_no_tie(name, tmp_path):
    saved(build(name), tmp_path)
    assert_like_from_pretrained(tmp_path, build(name, seed=1), rename=lambda name: name)


def test_a_tensor_that_is_never_saved_must_have_been_initialised(tmp_path):
    model = transformers.MarianMTModel(build("marian", is_encoder_decoder=True).config)
    saved(model, tmp_path)
    assert_like_from_pretrained(tmp_path, type(model)(model.config))
    with torch.device("meta"):
        empty = type(model)(model.config)
    with pytest.raises(anyshard.StateMismatchError, match="embed_positions"):
        anyshard.load(tmp_path, {"model": empty.to_empty(device="cpu")})


def test_a_missing_expert_is_refused_by_name(tmp_path):
    gone = "model.layers.0.block_sparse_moe.experts.2.w3.weight"
    saved(build("mixtral"), tmp_path, lambda ts: {k: t for k, t in ts.items() if k != gone})
    with pytest.raises(anyshard.StateMismatchError, match=r"layers\.0\.mlp\.experts\.gate_up_proj"):
        anyshard.load(tmp_path, {"model": build("mixtral")}, strict=False)


@pytest.mark.parametrize("name", ["gpt_neox", "llava_next"])  # in the table of `open`, and not
def test_a_subclass_that_transformers_does_not_convert_for(name, tmp_path):
    model = build(name)

    class Mine(type(model)):
        pass

    anyshard.load(saved(model, tmp_path), {"model": (mine := Mine(model.config))})
    assert_same(gathered(mine), gathered(model))


def register(monkeypatch, *converters):
    conversion_mapping.get_checkpoint_conversion_mapping("llama")  # which fills the cache
    table = conversion_mapping._checkpoint_conversion_mapping_cache
    monkeypatch.setitem(table, "llama", list(converters))


def rearranging():
    return (
        WeightConverter("o_proj.weight", "o_proj.weight", [Transpose()]),
        WeightConverter("q_proj.weight", "q_proj.weight", [PermuteForRope()]),
        WeightConverter(
            "mlp.both.weight",
            ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
            [Interleave(), Chunk()],
        ),
    )


def test_conversions_apply_to_folders_and_not_to_state_dicts(tmp_path, monkeypatch):
    register(monkeypatch, *rearranging())
    model = build("llama")
    folder = saved(model, tmp_path / "folder")
    assert_like_from_pretrained(folder, build("llama", seed=1))
    assert_like_from_pretrained(folder, build("llama", seed=1), rename=lambda name: name)
    (tmp_path / "plain").mkdir()  # as Accelerate saves it
    save_file(model.state_dict(), tmp_path / "plain/model.safetensors")
    anyshard.load(tmp_path / "plain", {"model": (other := build("llama", seed=1))})
    assert_same(gathered(other), gathered(model))


def test_a_state_dict_that_lacks_a_tie_is_not_converted_either(tmp_path, monkeypatch):
    register(monkeypatch, *rearranging())
    model = build("llama", tie_word_embeddings=True)
    save_model(model, tmp_path / "model.safetensors")
    anyshard.load(tmp_path, {"model": (other := build("llama", 1, tie_word_embeddings=True))})
    assert_same(gathered(other), gathered(model))


@pytest.mark.parametrize("rename", [None, lambda name: name])
@pytest.mark.parametrize("has_config", [True, False])
def test_the_table_never_overrules_transformers(rename, has_config, tmp_path, monkeypatch):
    rules = conversion_mapping.get_checkpoint_conversion_mapping("qwen3_moe")
    up_first = ["mlp.experts.*.up_proj.weight", "mlp.experts.*.gate_proj.weight"]
    rules[0] = WeightConverter(up_first, "mlp.experts.gate_up_proj", rules[0].operations)
    monkeypatch.setitem(conversion_mapping._checkpoint_conversion_mapping_cache, "qwen3_moe", rules)
    saved(model := build("qwen3_moe"), tmp_path)
    if not has_config:
        (tmp_path / "config.json").unlink()
    anyshard.load(tmp_path, {"model": (other := build("qwen3_moe", seed=1))}, rename=rename)
    assert_same(gathered(other), gathered(model))


@pytest.mark.parametrize("name", ["llama", "llava_next", "mixtral", "t5", "vit"])
def test_a_converted_folder_loads_as_the_folder_does(name, tmp_path, monkeypatch):
    register(monkeypatch, *rearranging()[:2])  # which change values, and keep names and shapes
    saved(model := build(name), tmp_path / "theirs")
    convert(str(tmp_path / "theirs"), str(tmp_path / "once"))
    convert(str(tmp_path / "once"), str(tmp_path / "twice"))
    anyshard.load(tmp_path / "twice", {"model": (other := build(name, seed=1))})
    assert_same(gathered(other), gathered(model))
    (file,) = (tmp_path / "twice").glob("model-*")
    file.write_bytes(file.read_bytes()[:-1] + b"\0")
    with pytest.raises(anyshard.CorruptCheckpointError, match="checksum"):
        anyshard.load(tmp_path / "twice", {"model": other})


@pytest.mark.parametrize("name", ["mixtral", "llava_next"])
def test_our_folder_without_its_manifest_is_a_model(name, tmp_path, caplog):
    anyshard.save(tmp_path, {"model": (model := build(name)), "epoch": 3})
    (tmp_path / "anyshard.json").unlink()
    with pytest.raises(anyshard.CorruptCheckpointError, match=r"anyshard\.json is missing"):
        anyshard.load(tmp_path, {"model": model, "epoch": 0}, strict=False)
    assert not verify(tmp_path).ok
    assert_like_from_pretrained(tmp_path, build(name, seed=1))
    assert "without checksums" in caplog.text
    shutil.rmtree(tmp_path / "state")  # as it would be uploaded
    anyshard.load(tmp_path, {"model": (other := build(name, seed=1))})
    assert_same(gathered(other), gathered(model))
    (tmp_path / ".anyshard-unfinished-0123456789ab").write_text("[]")
    with pytest.raises(anyshard.CorruptCheckpointError, match="never finished"):
        anyshard.load(tmp_path, {"model": other})


def test_a_conversion_that_computes_is_refused(tmp_path, monkeypatch):
    class Double(ConversionOps):
        def convert(self, tensors, target_patterns, **_):
            return {target_patterns[0]: next(iter(tensors.values()))[0] * 2}

    saved(build("llama"), tmp_path)
    register(monkeypatch, WeightConverter("o_proj.weight", "o_proj.weight", [Double()]))
    with pytest.raises(anyshard.StateMismatchError, match=r"o_proj\.weight.*from_pretrained"):
        anyshard.load(tmp_path, {"model": build("llama")}, strict=False)


def _sharded(folders):
    """Each model's tensors, and the bytes that this rank read for it."""
    results, read, sizes = {}, BlockReader.read, []

    def counting(self, first, buffers, copy=0):
        sizes.extend(map(len, buffers))
        return read(self, first, buffers, copy)

    BlockReader.read = counting
    for name, folder in folders.items():
        with pytest.MonkeyPatch.context() as patch:
            register(patch, *rearranging())
            model = build(name, seed=1)
            for _, child in model.named_children():
                for key, grandchild in child.named_children():
                    if isinstance(grandchild, transformers.PreTrainedModel):
                        child.register_module(key, checkpoint_wrapper(fully_shard(grandchild)))
            sizes.clear()
            anyshard.load(folder, {"model": fully_shard(model)})
            results[name] = gathered(model), sum(sizes)
    return results


@pytest.mark.slow
def test_sharded_and_wrapped_models(tmp_path, monkeypatch):
    register(monkeypatch, *rearranging())
    folders = {
        name: saved(build(name), tmp_path / name) for name in ("llama", "llava", "qwen2_moe")
    }
    convert(str(saved(build("llava_next"), tmp_path / "next")), str(tmp_path / "copied"))
    for results in run(2, _sharded, folders | {"llava_next": tmp_path / "copied"}):
        for name, (tensors, _) in results.items():
            assert_same(tensors, gathered(build(name)))
        whole = load_file(folders["qwen2_moe"] / "model.safetensors")
        experts = sum(tensor.nbytes for key, tensor in whole.items() if ".experts." in key)
        assert results["qwen2_moe"][1] <= sum(t.nbytes for t in whole.values()) - experts // 2


def stage(rank, seed):
    model = build("mixtral", seed, tie_word_embeddings=True)
    model.model.layers[1 - rank] = None
    if rank == 0:
        model.model.norm = model.lm_head = None
    else:
        model.model.embed_tokens = None
    return model


def _stages(folder):
    rank = torch.distributed.get_rank()
    state = {"model": stage(rank, seed=1)} if rank < 2 else {}
    anyshard.load(folder, state)
    return gathered(state["model"]) if state else None


@pytest.mark.slow
def test_pipeline_stages_with_a_tie_between_them(tmp_path):
    saved(build("mixtral", tie_word_embeddings=True).model, tmp_path)
    for rank, tensors in enumerate(run(3, _stages, tmp_path)[:2]):
        assert_same(tensors, gathered(stage(rank, seed=0)))


def test_the_base_model_within_peft(tmp_path):
    import peft

    def adapted(model):
        torch.manual_seed(5)
        config = peft.LoraConfig(r=2, target_modules=["query"], modules_to_save=["transform"])
        return peft.get_peft_model(model, config)

    saved(build("bert"), tmp_path, older)
    model = adapted(build("bert", seed=1))
    report = anyshard.load(tmp_path, {"model": model}, strict=False)
    assert not report.unexpected and all(".lora_" in name for name in report.missing)
    assert_same(gathered(model), gathered(adapted(build("bert"))))


@pytest.mark.parametrize("size", ["20KB", "1GB"])
def test_variants(size, tmp_path):
    model = build("bert").half()
    model.save_pretrained(tmp_path, variant="fp16", max_shard_size=size)
    anyshard.load(tmp_path, {"model": (ours := build("bert", seed=1).half())})
    assert_same(gathered(ours), gathered(model))

    build("bert", seed=2).save_pretrained(tmp_path, variant="ema")
    with pytest.raises(
        anyshard.CheckpointError, match=r"several variants.*model\.ema\.safetensors"
    ):
        anyshard.load(tmp_path, {"model": ours})
    anyshard.load(tmp_path / "model.ema.safetensors", {"model": (ours := build("bert"))})
    assert_same(gathered(ours), gathered(build("bert", seed=2)))


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "facebook/dinov2-small",
        "sentence-transformers/all-MiniLM-L6-v2",
        pytest.param("openai/whisper-tiny", marks=pytest.mark.exhaustive),
        pytest.param("google-t5/t5-small", marks=pytest.mark.exhaustive),
        pytest.param("distilbert/distilgpt2", marks=pytest.mark.exhaustive),
        pytest.param("google-bert/bert-base-uncased", marks=pytest.mark.exhaustive),
    ],
)
def test_published_models(name):
    folder = REPOSITORY / ".tools/hub" / name
    config = transformers.AutoConfig.from_pretrained(folder)
    named = getattr(transformers, config.architectures[0])
    for kind in dict.fromkeys([named, transformers.MODEL_MAPPING[type(config)]]):
        assert_like_from_pretrained(folder, kind(copy.deepcopy(config)))
