"""A transformers model whose files differ from its memory in every way that transformers has."""

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import core_model_loading as ops
from transformers.conversion_mapping import register_checkpoint_conversion_mapping


class RearrangedConfig(PreTrainedConfig):
    model_type = "rearranged"
    width: int = 8
    vocab_size: int = 12
    unpadded_vocab_size: int = 9
    num_attention_heads: int = 2


class Rearranged(PreTrainedModel):
    config_class = RearrangedConfig

    def __init__(self, config):
        super().__init__(config)
        n = config.width
        shapes = {
            "plain": (n,),
            "experts": (11, 6, n),
            "transposed": (n, n + 1),
            "query": (n, n),
            "key": (n, n),
            "gate": (3, n // 2, n),
            "up": (3, n // 2, n),
            "rotary": (n, n + 2),
            "patches": (n, 12),
            "padded": (config.unpadded_vocab_size, n),
        }
        for name, shape in shapes.items():
            setattr(self, name, nn.ParameterDict({"weight": torch.empty(shape)}))
        self.post_init()


def _converter(saved, live, *operations):
    names = [[f"{name}.weight" for name in side.split()] for side in (saved, live)]
    return ops.WeightConverter(*names, list(operations))


CONVERSIONS = [
    ops.WeightRenaming("renamed.weight", "plain.weight"),
    _converter("e.*.w1 e.*.w3", "experts", ops.MergeModulelist(0), ops.Concatenate(1)),
    _converter("kernel", "transposed", ops.Transpose()),
    _converter("qk", "query key", ops.Chunk(0)),
    _converter("w13", "gate up", ops.Interleave(1), ops.Chunk(1)),
    _converter("wq", "rotary", ops.PermuteForRope()),
    _converter("conv", "patches", ops.Conv3dToLinear(2, (1, 2, 3))),
    _converter("head", "padded", ops.Inkling2UnpadVocab()),
]
register_checkpoint_conversion_mapping("rearranged", CONVERSIONS, overwrite=True)


def rearranged(width=8, first=1):
    """Its weights count up from `first`, in the order of the parameters."""
    model = Rearranged(RearrangedConfig(width=width))
    for parameter in model.parameters():
        size = parameter.numel()
        parameter.data = torch.arange(first, first + size).float().reshape(parameter.shape)
        first += size
    return model
