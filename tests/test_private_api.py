"""Fails, by name, when a private part of PyTorch or DeepSpeed that we use has moved."""

import ast
import inspect
from importlib import import_module

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from anyshard import StateMismatchError
from anyshard.frameworks.torch import FRAMEWORK, parallel, private, tensors
from anyshard.frameworks.torch.offload import private as offloading
from anyshard.frameworks.torch.parallel import deepspeed
from anyshard.layout import Layout
from support import engines
from support.ranks import run

_TORCH_CLASSES = [
    known
    for parallelism in parallel.implementations()
    for known in parallelism.classes
    if known.module.startswith("torch.")
]


@pytest.mark.parametrize("known", _TORCH_CLASSES, ids=lambda known: known.name)
def test_each_known_class_exists_and_a_wrapper_sets_its_attribute(known):
    kind = getattr(import_module(known.module), known.name)
    assert parallel.matches(kind)[0] is known
    assert known.inner is None or f"self.{known.inner} = " in inspect.getsource(kind)


def test_a_modules_registers():
    child = nn.Linear(2, 2, bias=False)
    module = nn.Sequential(child, child)
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("passing", torch.ones(1), persistent=False)
    assert list(private.parameters(child)) == ["weight", "bias"]
    assert list(private.buffers(module)) == ["kept", "passing"]
    assert private.transient_buffers(module) == {"passing"}
    assert dict(private.children(module)) == {"0": child, "1": child}
    assert vars(child)[private.PARAMETERS] is private.parameters(child)


def test_a_modules_registers_in_one_call():
    module = nn.BatchNorm1d(1)
    handles = [
        module.register_state_dict_pre_hook(lambda *_: None),
        module.register_state_dict_post_hook(lambda *_: None),
        module.register_forward_pre_hook(lambda *_: None),
    ]
    parameters, buffers, children, *hooks = private.registers(vars(module))
    assert parameters is private.parameters(module)
    assert buffers is private.buffers(module)
    assert children is private.children(module)
    assert [list(table) for table in hooks] == [[handle.id] for handle in handles]
    assert len({handle.id for handle in handles}) == 3


def test_a_modules_hooks_and_versions():
    module, hooks = nn.BatchNorm1d(1), [lambda *_: None for _ in range(4)]
    module.register_state_dict_pre_hook(hooks[0])
    module.register_state_dict_post_hook(hooks[1])
    module.register_load_state_dict_pre_hook(hooks[2])
    module.register_load_state_dict_post_hook(hooks[3])
    tables = private.state_hooks(module)
    assert [private.hook_function(hook) for table in tables for hook in table.values()] == hooks
    assert private.module_version(module) == 2
    assert private.metadata_of(module.state_dict()) == {"": {"version": 2}}
    assert private.base_of(module.running_var[:1]) is module.running_var


def test_several_copies_in_one_call():
    targets, sources = [torch.zeros(2), torch.zeros(1)], [torch.ones(2), torch.full((1,), 2.0)]
    private.copy_each(targets, sources)
    assert torch.cat(targets).tolist() == [1, 1, 2]


def test_the_operators_of_torchscript_are_seen():
    traced, x, seen = torch.jit.trace(torch.neg, torch.ones(1)), torch.ones(1), []
    with private.before_each_operator(lambda name, arguments: seen.append((name, arguments))):
        traced(x)
    assert seen == [("neg", ((x,), {}))]


def test_a_tensors_version_and_sparse_parts():
    tensor = torch.zeros(2)
    before = private.version(tensor)
    assert private.version(tensor.add_(1)) > before
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=True)
    assert [part.tolist() for part in private.sparse_parts(sparse)] == [[[1, 1]], [2.0, 3.0]]


def test_what_schedulers_keep():
    kinds = torch.optim.lr_scheduler
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=0.5)
    inner = kinds.StepLR(optimizer, 1)
    assert {"_last_lr": [0.5], "_step_count": 1}.items() <= inner.state_dict().items()
    assert kinds.ChainedScheduler([inner]).state_dict()["_schedulers"] == [inner.state_dict()]


def test_offloads_helpers():
    parameters = [torch.ones(1, dtype=torch.float64)]
    assert offloading.defaults_to_foreach(parameters) is False
    assert offloading.first_foreach_dtype(parameters) is torch.float64
    assert getattr(torch.optim.Adam(parameters, fused=True), offloading.UNSCALES)


def test_transformers_marks_what_it_has_initialised():
    from transformers import LlamaConfig, LlamaModel

    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8}
    model = LlamaModel(LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=1))
    assert private.is_initialised(model.norm)
    assert not private.is_initialised(nn.Linear(1, 1))
    assert callable(private.initialiser(model))


def _distributed():
    rank = dist.get_rank()
    assert isinstance(private.default_store(), dist.Store)
    mesh = init_device_mesh("cpu", (1, 2))
    tensor = distribute_tensor(torch.arange(4.0), mesh, [Replicate(), Shard(0)])
    assert tensors.local_tensor(tensor).tolist() == [2 * rank, 2 * rank + 1]
    spec = tensor._spec
    assert (spec.mesh, spec.placements, spec.shape) == (mesh, tensor.placements, (4,))
    assert [(entry.tensor_dim, entry.mesh_dims) for entry in spec.shard_order] == [(0, (1,))]
    assert offloading.dtensor_like(tensor, torch.ones(2).double()).dtype is torch.float64
    assert _StridedShard(0, split_factor=3).split_factor == 3
    zero = engines.wrap(nn.Linear(3, 3), "zero-redundancy")["optimizer"]
    assert parallel.stepper(zero) is zero.optim

    first, second = nn.Linear(3, 3), nn.Linear(3, 3, bias=False)
    second.weight = first.weight
    unit = engines.wrap(nn.Sequential(first, second), "fsdp1-full")["model"]
    (flat,) = unit.parameters()
    assert "_fsdp_flattened" in vars(flat)
    with pytest.raises(StateMismatchError, match="FSDP1 has flattened it"):
        FRAMEWORK.module(first, "model")  # its weight is a view of the flat parameter
    # Where each shard starts in the flat parameter's and in its own parameter, and its length.
    weight, bias = [((0, 0, 6), (0, 0, 0)), ((0, 6, 3), (3, 0, 3))][rank]
    members = FRAMEWORK.module(unit, "model").members
    assert [(m.path, m.identity, m.flat.start, m.local.layout) for m in members] == [
        ("0.weight", (id(flat), 0), weight[0], Layout.flat((3, 3), *weight[1:])),
        ("0.bias", (id(flat), 1), bias[0], Layout.flat((3,), *bias[1:])),
        ("1.weight", (id(flat), 0), weight[0], Layout.flat((3, 3), *weight[1:])),
    ]
    with torch.no_grad():
        assert unit(torch.ones(3)).any()
        view = FRAMEWORK.module(unit, "model")
        shard = view.members[0].flat.buffer.data
        assert shard is not flat
        shard.zero_()
        view.loaded()
        assert not unit(torch.ones(3)).any()


def test_dtensors_fsdp1_and_the_zero_optimizer():
    run(2, _distributed)


# What is looked up with a default, and whose loss no other test would notice.
_SETS = {
    "runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3": (
        "swap_optimizer backup_optimizer offloaded_states torch_autocast_gradscaler loss_scaler "
        "_set_fp32_optimizer_param_groups _clear_fp32_optimizer_param_groups "
        "parameter_offload _z3_optimizer ds_secondary_tensor checkpoint_event_epilogue"
    ),
    "runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer": (
        "zenflow offloaded_states torch_autocast_gradscaler loss_scaler real_dp_process_group "
        "_hp_optimizer_states_linked _lazy_init_hp_params_optimizer_state _hp_mapping"
    ),
    "runtime.bf16_optimizer:BF16_Optimizer": "real_dp_process_group _hp_optimizer_states_linked",
    "runtime.fp16.fused_optimizer:FP16_Optimizer": "loss_scale_config",
    "runtime.fp16.unfused_optimizer:FP16_UnfusedOptimizer": "loss_scale_config fp32_groups",
    "runtime.fp16.loss_scaler:DynamicLossScaler": " ".join(("dynamic", *deepspeed.LOSS_SCALE[1:])),
    "runtime.fp16.loss_scaler:LossScaleConfig": " ".join(
        ("dynamic_loss_scale", *deepspeed.LOSS_SCALE)
    ),
    "runtime.zero.parameter_offload:DeepSpeedZeRoOffload": "partition_all_parameters",
    "runtime.zero.partition_parameters:Init": "ds_tensor ds_shape ds_process_group final_location",
    "runtime.zero.muon.muon_optimizer:MuonWithAuxAdam": "step",
    "runtime.engine:DeepSpeedEngine": " ".join(
        ("micro_steps torch_autocast_z0_gradscaler basic_optimizer", *deepspeed.COUNTERS)
    ),
}


def _deepspeed():
    package = engines.deepspeed()
    for place, wanted in _SETS.items():
        module, name = place.split(":")
        kind = getattr(import_module(f"deepspeed.{module}"), name)
        tree = ast.parse(inspect.getsource(kind))
        found = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        missing = {*wanted.split(), *deepspeed.FLATTENING.get(name, ())} - found - set(dir(kind))
        assert not missing, f"{place} no longer has {missing}"
        assert deepspeed.is_optimizer(kind) == ("Optimizer" in name)
    assert parallel.matches(package.DeepSpeedEngine)[0] is deepspeed.ENGINE
    assert package.runtime.zero.utils.QUANT_SCALE_ATTR == "ds_quant_scale"
    assert package.runtime.zero.offload_config.OffloadDeviceEnum.nvme == "nvme"


@pytest.mark.lightning
def test_loggers_say_whether_they_upload():
    from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
    from transformers import integrations

    from anyshard.integrations._trainers import _UPLOAD_SETTINGS

    found = [(getattr(integrations, name), setting) for name, setting in _UPLOAD_SETTINGS.items()]
    for kind, setting in (*found, (WandbLogger, "_log_model"), (MLFlowLogger, "_log_model")):
        assert f"self.{setting} = " in inspect.getsource(kind)


@pytest.mark.deepspeed
def test_deepspeeds_attributes():
    run(1, _deepspeed, backend=None)
