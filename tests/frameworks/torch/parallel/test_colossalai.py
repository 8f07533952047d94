"""Boosted models and optimizers as state values. The matrix of layouts has a file of its own."""

import gc
import inspect
import pkgutil
import re
from functools import partial

import pytest
import torch
import torch.distributed as dist

import anyshard
from support.boosted import SETUPS, Job, Net, Setup, differences
from support.boosted_ranks import no_gathering, on_ranks, run  # noqa: F401
from support.needs import REPOSITORY

pytestmark = pytest.mark.colossalai
ZERO, PLAIN = Setup(2, "zero", "bf16", {"stage": 2}), Setup(1, "plain")
RELEASED = REPOSITORY / "tests/compat/colossalai"
RESUMED = {
    **{name: SETUPS[name] for name in ("ddp", "zero1-fp32", "tp", "pp-fp16", "gemini")},
    "fsdp": Setup(2, "fsdp"),
    "zero2-bf16": ZERO,
    "zero1-fp16": Setup(2, "zero", "fp16", {"stage": 1, "growth_interval": 3}),
    "zero-no-masters": Setup(2, "zero", "bf16", {"master_weights": False}),
    "tp-bf16": Setup(2, "hybrid", "bf16", {"tp_size": 2}),
    "moe": Setup(2, "hybrid", "bf16", {"ep_size": 2, "zero_stage": 1}),
    "gemini-bf16": Setup(2, "gemini", "bf16"),
    "gemini-no-masters": Setup(2, "gemini", "bf16", {"master_weights": False}),
}


def _resume(folder, make, compare=Job.memory):
    """Training goes on while the save is written, and the resumed run has a history of its own."""
    unbroken, resumed = make().train(0, 1), make(seed=1).train(7)
    with anyshard.Checkpointer(folder) as checkpointer:
        checkpointer.save(2, unbroken.state)
        unbroken.train(2, 3)
    anyshard.load(folder, resumed.state)
    assert not (wrong := differences(compare(resumed.train(2, 3)), compare(unbroken))), wrong
    return unbroken, resumed


@on_ranks(*RESUMED)
def test_a_resume_is_an_unbroken_run(folder, name):
    _resume(folder, partial(Job, RESUMED[name], exact=False))


@on_ranks("ddp", "zero2-bf16")
def test_lora_resumes(folder, name):
    make = partial(Job, RESUMED[name], exact=False, lora=True)
    _resume(folder / "all", make)
    first, second = make().train(0, 1), make().train(7)
    anyshard.save(folder / "adapter", first.state, only="trainable")
    anyshard.load(folder / "adapter", second.state, only="trainable")
    assert differences(second.train(2).memory(), first.train(2).memory()) == []


@on_ranks("Lamb", "CAME", "HybridAdam")
def test_colossalais_own_optimizers_resume(folder, name):
    from colossalai.nn import optimizer

    make = partial(getattr(optimizer, name), lr=0.01)
    # Not the moments: CAME's differ in their padding, which is not saved.
    _resume(folder, partial(Job, ZERO, exact=False, optimizer=make), Job.weights)


@on_ranks()
def test_the_loss_scale_resumes_with_its_counters(folder):
    for job in _resume(folder, partial(Job, RESUMED["zero1-fp16"], exact=False)):
        scaler = job.optimizer.mixed_precision_mixin.grad_scaler
        assert (scaler.scale.item(), scaler._growth_step) == (8, 1)  # it doubles every third step


@on_ranks()
def test_groups_and_colossalais_schedulers_resume(folder):
    from colossalai.nn.lr_scheduler import CosineAnnealingWarmupLR

    def two_groups(parameters):
        parameters = list(parameters)
        groups = [{"params": parameters[::2]}, {"params": parameters[1::2], "lr": 0.1}]
        return torch.optim.AdamW(groups, lr=0.01)

    def make(seed=0):
        job = Job(ZERO, seed, exact=False, optimizer=two_groups)
        job.scheduler = CosineAnnealingWarmupLR(job.inner, total_steps=9, warmup_steps=1)
        return job

    _resume(folder, make)


@on_ranks()
def test_the_loss_scale_of_the_boosters_own_mixed_precision_resumes(folder):
    from colossalai.booster.mixed_precision import FP16TorchMixedPrecision

    def make(seed=0):
        job = Job(RESUMED["ddp"], seed, exact=False)
        job.model, job.optimizer, _ = FP16TorchMixedPrecision().configure(job.model, job.optimizer)
        job.optimizer.scaler = torch.amp.GradScaler("cpu", 4, growth_interval=3)  # not CUDA's
        return job

    assert [job.optimizer.scaler.get_scale() for job in _resume(folder, make)] == [8, 8]
    assert "model/embed.weight" in anyshard.open(folder)


@on_ranks("gpt2", "mistral")
def test_a_model_that_colossalais_own_policy_has_cut_is_a_transformers_folder(folder, name):
    from colossalai.booster import Booster
    from colossalai.booster.plugin import HybridParallelPlugin
    from transformers import AutoConfig, AutoModelForCausalLM

    def build(seed):
        torch.manual_seed(seed)
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        if name == "mistral":
            sizes |= {"intermediate_size": 8, "num_key_value_heads": 2}
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(name, vocab_size=70, **sizes))

    booster = Booster(plugin=HybridParallelPlugin(tp_size=2, pp_size=1, precision="fp32"))
    first, second = (booster.boost(build(seed))[0] for seed in (0, 1))
    with no_gathering():
        anyshard.save(folder, {"model": first})
        anyshard.load(folder, {"model": second})
    opened = AutoModelForCausalLM.from_pretrained(folder)
    assert differences(opened.state_dict(), build(0).state_dict()) == []
    assert differences(dict(second.named_parameters()), dict(first.named_parameters())) == []


@on_ranks()
def test_moments_without_masters_go_on_under_masters(folder):
    first, second = Job(RESUMED["zero-no-masters"]).train(0), Job(ZERO, seed=1)
    anyshard.save(folder, first.state)
    anyshard.load(folder, second.state)
    want = {key: value.float() for key, value in first.memory().items()}
    assert differences({key: value.float() for key, value in second.memory().items()}, want) == []
    second.train(1)


def _bare(job):
    return {"model": job.net, "optimizer": job.inner, "scheduler": job.scheduler}


@on_ranks("zero2-bf16", "zero1-fp32", "tp-bf16", "gemini")
def test_the_unwrapped_objects_serve_as_well(folder, name):
    first, second = Job(RESUMED[name]).train(0, 1), Job(RESUMED[name], seed=1)
    anyshard.save(folder, _bare(first))
    anyshard.load(folder, _bare(second))
    assert differences(second.train(2).memory(), first.train(2).memory()) == []


@on_ranks("zero2-bf16", "zero1-fp32", "zero-no-masters", "tp-bf16", "gemini", "gemini-no-masters")
def test_weights_alone_refresh_the_masters(folder, name):
    anyshard.save(folder, {"model": Net(seed=0).bfloat16()})
    want = Job(RESUMED[name]).train(0).memory()
    for attribute in ("model", "net"):
        job = Job(RESUMED[name], seed=1)
        anyshard.load(folder, {"model": getattr(job, attribute)}, cast=True)
        assert differences(job.train(0).memory(), want) == []


@on_ranks()
def test_masters_are_found_after_the_collector_is_frozen(folder):
    anyshard.save(folder, {"model": Net(seed=0).bfloat16()})
    job = Job(ZERO, seed=1)
    gc.freeze()
    anyshard.load(folder, {"model": job.net})
    assert differences(job.train(0).memory(), Job(ZERO).train(0).memory()) == []


@on_ranks()
def test_gemini_loads_while_an_evaluation_has_its_chunks_gathered(folder):
    first, second = Job(RESUMED["gemini"]).train(0, 1), Job(RESUMED["gemini"], seed=1).train(7)
    anyshard.save(folder, first.state)
    second.model.scatter_after_inference = False
    with torch.no_grad():
        second.model(**second.batch(0))
        anyshard.load(folder, second.state)
        assert second.model(**second.batch(0))["x"].equal(first.model(**first.batch(0))["x"])


@on_ranks("zero2-bf16", "tp-bf16", "moe", "gemini")
def test_nothing_is_gathered(folder, name):
    job = Job(RESUMED[name]).train(0)
    with no_gathering():
        anyshard.save(folder, job.state)
        anyshard.load(folder, job.state)


@on_ranks("ddp", "zero1-fp32")
def test_checkpoints_of_the_first_release_load(folder, name):
    """It saved the wrapper's `module.` in the names, and the optimizer's own `state_dict`."""
    job, want = Job(RESUMED[name], seed=1), Job(RESUMED[name]).train(0, 1, 2)
    anyshard.load(RELEASED / name, job.state)
    assert differences(job.train(2).memory(), want.memory()) == []


@on_ranks()
def test_what_cannot_be_saved_is_refused_by_name(folder):
    def refused(state, message):
        with pytest.raises(anyshard.StateMismatchError, match=message):
            anyshard.save(folder, state)

    job = Job(ZERO)
    with pytest.raises(anyshard.StateMismatchError, match="LowLevelZeroOptimizer cannot be off"):
        anyshard.offload(job.optimizer)
    job.model.temperature = torch.nn.Parameter(torch.ones(1))
    refused(job.state, "temperature was added to ColossalAI's wrapper")
    job = Job(RESUMED["gemini"])
    job.inner.nvme_offload_fraction = 0.5  # the constructor would need tensornvme
    refused(job.state, "HybridAdam's state is on NVMe")
    job = Job(RESUMED["tp"])
    del job.net.blocks[0].qkv.split_sizes
    refused(job.state, "FusedLinear1D_Col cuts it with a function of its own")
    job = Job(ZERO)
    plain = {"model": job.net, "optimizer": torch.optim.AdamW(job.net.parameters())}
    refused(plain, "LowLevelZeroOptimizer of ColossalAI has masters")
    job.booster.boost(job.model, torch.optim.AdamW(job.net.parameters()))
    refused(job.state, "two of ColossalAI's optimizers train it")


@on_ranks()
def test_a_users_wrapper_is_saved_through_its_own_state_dict(folder):
    from colossalai.interface import OptimizerWrapper

    class Counting(OptimizerWrapper):
        count = 0

        def state_dict(self):
            return {"count": self.count, "inner": super().state_dict()}

        def load_state_dict(self, state):
            self.count = state["count"]
            super().load_state_dict(state["inner"])

    first, second = Job(PLAIN).train(0), Job(PLAIN, seed=1)
    first.optimizer, second.optimizer = Counting(first.inner), Counting(second.inner)
    first.optimizer.count = 5 + dist.get_rank()
    anyshard.save(folder, first.state)
    anyshard.load(folder, second.state)
    assert second.optimizer.count == 5 + dist.get_rank()
    assert differences(second.memory(), first.memory()) == []


# For each class, the attributes that the front end uses.
_PRIVATE = {
    "zero.low_level.low_level_optim:LowLevelZeroOptimizer": (
        "_working_param_groups working_to_master_param param_to_pg _master_weights "
        "_fp8_communication _force_wait_all_gather _current_grad_norm mixed_precision_mixin "
        "get_master_to_working_map"
    ),
    "amp.naive_amp.mixed_precision_optimizer:MixedPrecisionOptimizer": (
        "master_to_working_map mixed_precision _current_grad_norm"
    ),
    "zero.gemini.gemini_optimizer:GeminiOptimizer": (
        "param_groups_backup id_to_real_params id_to_fake_params mix_precision_mixin "
        "_current_grad_norm"
    ),
    "zero.gemini.gemini_ddp:GeminiDDP": "fp16_params fp32_params master_weights _post_forward",
    "zero.gemini.chunk:Chunk": "cpu_vis_flag paired_chunk keep_gathered shard_begin shard_end",
    "amp.naive_amp.mixed_precision_mixin:FP16MixedPrecisionMixin": "grad_scaler",
    "amp.naive_amp.grad_scaler:DynamicGradScaler": "_scale _growth_step _hysteresis_step",
    "booster.mixed_precision.fp16_torch:TorchAMPOptimizer": "scaler",
    "booster.plugin.hybrid_parallel_plugin:HybridParallelNaiveOptimizer": "param_info",
    "nn.optimizer.nvme_optimizer:NVMeOptimizer": "nvme_offload_fraction",
}


@on_ranks()
def test_colossalais_private_parts_are_where_we_look(folder):
    for place, attributes in _PRIVATE.items():
        source = inspect.getsource(pkgutil.resolve_name(f"colossalai.{place}"))
        for name in attributes.split():
            assert re.search(rf"(self\.|def ){name}\b", source), f"{place} no longer has {name}"
    handle = pkgutil.resolve_name("colossalai.zero.low_level.zero_hook:_ALL_GATHER_HANDLE")
    assert handle == "_all_gather_handle"
