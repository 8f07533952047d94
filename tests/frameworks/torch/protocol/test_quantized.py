"""LoRA on bases that the real bitsandbytes and torchao have quantized."""

import pytest
import torch

import anyshard
from anyshard.tools.convert import convert
from support.oracle import assert_same

IDS = torch.randint(32, (8, 6), generator=torch.Generator().manual_seed(0))
BNB, AO = pytest.mark.bitsandbytes, pytest.mark.torchao
KINDS = [
    *(pytest.param(kind, marks=BNB) for kind in ("nf4", "nf4-double", "int8")),
    *(pytest.param(kind, marks=AO) for kind in ("torchao-int8", "torchao-nf4")),
]


def quantized(folder, kind, base, seed):
    """A LoRA model. `base` seeds the frozen weights, and `seed` the adapter."""
    import peft
    import transformers

    torch.manual_seed(base)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    if kind == "torchao-nf4":
        from torchao.quantization import to_nf4

        layer = model.model.layers[0].mlp.up_proj
        layer.weight = torch.nn.Parameter(to_nf4(layer.weight.data), requires_grad=False)
        layer.forward = lambda x: x @ layer.weight.get_original_weight().T
    else:
        if kind == "torchao-int8":
            from torchao.quantization import Int8WeightOnlyConfig

            settings = transformers.TorchAoConfig(Int8WeightOnlyConfig())
        else:
            settings = transformers.BitsAndBytesConfig(
                load_in_8bit=kind == "int8",
                load_in_4bit=kind != "int8",
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=kind == "nf4-double",
            )
        model.save_pretrained(folder / f"base-{base}")
        model = type(model).from_pretrained(
            folder / f"base-{base}", quantization_config=settings, device_map="cpu"
        )
    torch.manual_seed(seed)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(model, lora).train()


def job(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return {"model": model, "optimizer": torch.optim.AdamW(trained, lr=0.01)}


def train(state):
    losses = []
    for _ in range(2):
        state["optimizer"].zero_grad()
        losses.append(state["model"](IDS, labels=IDS).loss)
        losses[-1].backward()
        state["optimizer"].step()
    return losses


def adapter(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


@pytest.mark.parametrize("only", [None, "trainable"])
@pytest.mark.parametrize("kind", KINDS)
def test_it_resumes_bit_for_bit(tmp_path, kind, only):
    old = job(quantized(tmp_path, kind, base=0, seed=0))
    new = job(quantized(tmp_path, kind, base=0 if only else 1, seed=1))
    train(old)
    train(new)  # a forward pass moves an 8-bit layer's scales
    path = anyshard.save(tmp_path / "run", old, only=only)
    if only:
        assert all("lora_" in name for name in anyshard.open(path))
    anyshard.load(path, new, only=only)
    assert_same([train(new), adapter(new["model"])], [train(old), adapter(old["model"])])


@BNB
def test_a_torch_save_file_brings_its_scales(tmp_path):
    old, new = (quantized(tmp_path, "nf4-double", seed, seed) for seed in (0, 1))
    torch.save(old.state_dict(), tmp_path / "old.pt")
    anyshard.load(tmp_path / "old.pt", {"model": new})
    assert_same(new(IDS).logits, old(IDS).logits)


@BNB
@pytest.mark.parametrize("kind", ["nf4-double", "int8"])
def test_a_quantized_model_opens_in_transformers_and_survives_a_cast(tmp_path, kind):
    model = quantized(tmp_path, kind, 0, 0).unload()
    vars(model).pop("peft_config", None)
    path = anyshard.save(tmp_path / "run", {"model": model})
    opened = type(model).from_pretrained(path, device_map="cpu").train()
    assert_same(opened(IDS).logits, model(IDS).logits)
    convert(path, str(tmp_path / "cast.pt"), "torch", dtype="bfloat16")
    cast = torch.load(tmp_path / "cast.pt")["model"]
    layers = {key: value for key, value in model.state_dict().items() if "_proj." in key}
    assert_same({key: cast[key] for key in layers}, layers)
    assert cast["lm_head.weight"].dtype is torch.bfloat16


@BNB
def test_codes_without_their_scales_are_refused(tmp_path):
    model = quantized(tmp_path, "nf4", 0, 0)
    path = anyshard.save(tmp_path / "run", {"model": model})
    with pytest.raises(anyshard.StateMismatchError, match="is not in the checkpoint"):
        anyshard.load(path, {"model": model}, rename={r"\.weight\.": None}, strict=False)


@BNB
def test_after_inference_has_rearranged_the_weights(tmp_path):
    old, new = (quantized(tmp_path, "nf4", seed, seed).eval() for seed in (0, 1))
    with torch.no_grad():
        old(IDS), new(IDS)
    anyshard.load(anyshard.save(tmp_path / "run", {"model": old}), {"model": new})
    assert_same(new.train()(IDS).logits, old.train()(IDS).logits)


@pytest.mark.parametrize("kind", [KINDS[1], KINDS[3]])
def test_under_the_trainer(tmp_path, kind):
    from transformers import TrainingArguments

    from anyshard.integrations.transformers import Trainer

    def run(seed, resume=None):
        model = quantized(tmp_path, kind, base=0, seed=seed)
        arguments = TrainingArguments(
            tmp_path / f"run-{seed}",
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=2,
            learning_rate=0.01,
            use_cpu=True,
            disable_tqdm=True,
        )
        data = [{"input_ids": row, "labels": row} for row in IDS]
        Trainer(model=model, args=arguments, train_dataset=data).train(resume)
        return adapter(model)

    assert_same(run(0), run(1, str(tmp_path / "run-0" / "checkpoint-2")))
