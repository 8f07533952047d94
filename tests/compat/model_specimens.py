"""Committed checkpoints of transformers models, whose files have other tensors than their memory.

`python -m compat.model_specimens FOLDER...`, in `tests/`, writes each by its folder's name.
`v1/stacked` is from a release that stored the tensors of memory. None is ever written again.
"""

import sys
from pathlib import Path

import torch
import transformers

import anyshard

SIZES = {"vocab_size": 8, "hidden_size": 4, "intermediate_size": 6, "num_hidden_layers": 1}


def build(name, filled=True):
    """Each tensor counts up from a number that depends on its name."""
    if name == "rearranged":
        from support.rearranged import rearranged

        model = rearranged()
    elif name == "renamed":
        config = transformers.GPTNeoXConfig(**SIZES, num_attention_heads=1)
        model = transformers.GPTNeoXForCausalLM(config)
    else:
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
        config = transformers.MixtralConfig(**SIZES, **heads, num_local_experts=3)
        model = transformers.MixtralForCausalLM(config)
    for path, tensor in model.state_dict().items():
        values = torch.arange(tensor.numel()).reshape(tensor.shape) + sum(path.encode())
        tensor.copy_(values * filled)
    return model


if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        anyshard.save(folder, {"model": build(folder.name)})
