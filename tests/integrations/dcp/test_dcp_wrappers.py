"""torchao's tensor subclasses under FSDP2, which DCP saves by pickling them."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from anyshard.integrations import dcp
from support import ranks

pytestmark = [pytest.mark.slow, pytest.mark.torchao]


def _linear(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(128, 128, bias=False))


def _float8(seed):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return convert_to_float8_training(_linear(seed), config=config)


def _float8_weights(path, mesh):
    expected = _linear(1)[0].weight
    for _ in range(2):
        dcp.async_save({"model": fully_shard(_float8(1), mesh=mesh)}, checkpoint_id=path)
    dcp.load({"model": (ordinary := _linear(2))}, checkpoint_id=path)
    dcp.load({"model": (whole := _float8(2))}, checkpoint_id=path)
    dcp.load({"model": (sharded := fully_shard(_float8(2), mesh=mesh))}, checkpoint_id=path)
    assert ordinary[0].weight.equal(expected) and whole[0].weight._tensor.equal(expected)
    assert sharded[0].weight.to_local()._tensor.equal(expected.chunk(2)[dist.get_rank()])


def _eight_bit_moments(path, mesh):
    from torchao.optim import AdamW8bit

    def step(model, optimizer):
        model(torch.linspace(-1, 1, 128)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def build(seed):
        model = fully_shard(_linear(seed), mesh=mesh)
        step(model, optimizer := AdamW8bit(model.parameters()))
        return model, optimizer

    saved, loaded = build(1), build(2)
    dcp.async_save({"both": list(get_state_dict(*saved))}, checkpoint_id=path)
    weights, moments = get_state_dict(*loaded)
    dcp.load({"both": [weights, moments]}, checkpoint_id=path)
    set_state_dict(*loaded, model_state_dict=weights, optim_state_dict=moments)
    step(*saved)
    step(*loaded)
    assert saved[0][0].weight.to_local().equal(loaded[0][0].weight.to_local())
    with pytest.raises(dcp.CheckpointException, match="exp_avg"):
        whole = {"both.1.state.0.weight.exp_avg": torch.zeros(128, 128)}
        dcp.load(whole, checkpoint_id=path)


def _both(path):
    mesh = init_device_mesh("cpu", (2,))
    _float8_weights(path / "float8", mesh)
    with torch.compiler.set_stance("force_eager"):
        _eight_bit_moments(path / "moments", mesh)


def test_float8_weights_and_quantized_moments(tmp_path):
    ranks.run(2, _both, tmp_path)
