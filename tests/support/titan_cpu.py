"""Builds torchtitan's real Trainer, 0.4 or 0.3, for a small Llama on CPU ranks.

Only what needs a GPU or a newer torch is patched, and nothing that saves or loads.
"""

import functools
import json
import os
import random
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch._functorch.partitioners
import torch._inductor.compile_fx
import torch.distributed.pipelining
import torchtitan
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.nn.attention.flex_attention import BlockMask
from torch.nn.functional import scaled_dot_product_attention
from torchtitan.tools import utils

IS_OLD = torchtitan.__version__.startswith("0.3.")
TOKENS = 16


def _use_the_cpu():
    """Other modules copy these names as they are imported."""
    device = MagicMock()
    device.device_count.return_value = 1
    device.current_device.return_value = 0
    device.get_device_name.return_value = "cpu"
    device.get_device_properties.return_value.total_memory = 2**34
    device.memory_stats.return_value = {}
    utils.device_type, utils.device_module = "cpu", device
    utils.get_local_device = lambda: torch.device("cpu")
    torch._dynamo.config.disable = True  # compiling the attention mask would take most of a test


def _import_trainer():
    """With stand-ins for what it imports and does not use here: GPU kernels and chat templates."""
    kernels = ["triton", "triton.language", "triton.language.extra"]
    templates = ["renderers", "renderers.base", "renderers.configs", "renderers.parsing"]
    for name in (*kernels, *templates):
        sys.modules[name] = MagicMock(__spec__=None, __version__="3.0.0")
    torch.library.triton_op = MagicMock()
    for name in ("PipelineStageInfo", "analyze_pipeline_activation_liveness"):
        vars(torch.distributed.pipelining).setdefault(name, object)
    import torchtitan.trainer

    if IS_OLD:
        from torchtitan.models.llama3.config_registry import llama3_debugmodel
    else:
        from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel
    for name in kernels:
        del sys.modules[name]  # or torch would try to use them
    torchtitan.trainer.time = MagicMock(wraps=torchtitan.trainer.time, sleep=MagicMock())
    return llama3_debugmodel


def _attend(query, key, value, *, scale, enable_gqa, **_):
    options = {"is_causal": True, "scale": scale, "enable_gqa": enable_gqa}
    return scaled_dot_product_attention(query, key, value, **options), None


def _train_over_gloo():
    from torchtitan.distributed import fsdp
    from torchtitan.distributed import utils as distributed
    from torchtitan.models import llama3
    from torchtitan.models.common import attention

    distributed.set_pg_timeouts = lambda **_: None  # its barrier names a GPU
    flex = attention.FlexAttention if IS_OLD else attention.FlexInnerAttention
    flex.compiled_flex_attn = staticmethod(_attend)  # FlexAttention has no backward on a CPU
    # `_attend` needs no mask, and making one takes a quarter of each step.
    mask = BlockMask.from_kv_blocks(torch.ones(1, 1, 1).int(), torch.zeros(1, 1, 1, 1).int())
    sys.modules[flex.__module__].create_attention_mask = lambda *args, **options: mask

    set_factor = FSDPModule.set_gradient_divide_factor

    def set_factor_and_sum(module, factor):  # gloo cannot scale while it reduces
        set_factor(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = set_factor_and_sum
    if not IS_OLD:  # these use arguments that torch 2.13 lacks
        schedule = torch.distributed.pipelining.ScheduleInterleaved1F1B
        start = schedule.__init__
        schedule.__init__ = lambda self, stages, n_microbatches, loss_fn, **_: start(
            self, stages, n_microbatches, loss_fn
        )
        resolve = fsdp.resolve_fsdp_mesh
        fsdp.resolve_fsdp_mesh = lambda *a, **k: (resolve(*a, **k)[0]["dp_shard"], None)
        fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn, **k: MixedPrecisionPolicy(**k)

    flavors = llama3 if IS_OLD else llama3.flavors
    layers = flavors._build_llama3_layers
    flavors._build_llama3_layers = lambda **k: layers(**k | {"n_layers": 2, "hidden_dim": 96})


_use_the_cpu()
_debug_model = _import_trainer()
_train_over_gloo()


def write_assets(home):
    """A tokenizer, a config for transformers and a corpus, where the debug model looks for them."""
    words, assets = [f"word{index}" for index in range(100)], home / "tests/assets"
    (assets / "tokenizer").mkdir(parents=True)
    (assets / "c4_test").mkdir()
    vocabulary = {word: index for index, word in enumerate(["<s>", "</s>", "?", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(assets / "tokenizer/tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    (assets / "tokenizer/tokenizer_config.json").write_text(json.dumps(special))
    sizes = {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 96}
    config = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 16, **sizes}
    (assets / "tokenizer/config.json").write_text(json.dumps(config))
    choose = functools.partial(random.Random(0).choices, words, k=21)
    lines = (json.dumps({"text": " ".join(choose())}) + "\n" for _ in range(600))
    (assets / "c4_test/data.json").write_text("".join(lines))


def build(home, folder, manager, options, *, seed, steps, **parallelism):
    """The trainer, and the parts that the two versions keep in different places."""
    import datasets

    os.chdir(home)
    datasets.config.HF_DATASETS_CACHE = home / "cache"
    if IS_OLD:
        config = _debug_model()
        config.parallelism = replace(
            config.parallelism, spmd_backend="partial_dtensor", **parallelism
        )
        config.training.seq_len, config.training.local_batch_size = TOKENS, 2
        config.checkpoint = manager.Config(enable=True, **options)
    else:
        from torchtitan.config.parallelism import ParallelismConfig

        stages = parallelism.get("pipeline_parallel_degree", 1)
        layout = ParallelismConfig(num_pp_microbatches=stages, **parallelism)
        config = _debug_model(TOKENS, parallelism=layout, attn_backend="flex")
        config.activation_remat = None
        config.model.local_compile_regions = []
        config.checkpointer = manager.Config(**options)
    config.dump_folder, config.debug.seed = str(folder), seed
    config.training.steps, config.training.mixed_precision_param = steps, "float32"
    config.training.disable_cuda_graphs = True
    trainer = config.build()
    engine = trainer if IS_OLD else trainer.engine
    optim = trainer if IS_OLD else engine.optim
    return SimpleNamespace(
        trainer=trainer,
        engine=engine,
        manager=engine.checkpointer,
        models=engine.model_parts,
        optimizers=optim.optimizers.optimizers,
        schedulers=optim.lr_schedulers.schedulers,
    )
