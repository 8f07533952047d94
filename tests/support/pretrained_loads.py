"""Compares `anyshard.load` of a Hugging Face folder with `from_pretrained`."""

import copy

import torch
from transformers import PreTrainedModel

import anyshard
from support.oracle import assert_same

# Constants that from_pretrained sets again after it has loaded them. We give what the file has,
# which differs only because the test's models have random numbers there.
_RESET = {"chinese_clip": ("word_embeddings.weight", 0), "zaya": ("balancing_biases", -1)}


def assert_like_from_pretrained(folder, model, **options):
    """Load the folder into a model that was built from its config. Returns the report."""
    expected = type(model).from_pretrained(folder, dtype=model.dtype).state_dict()
    report = anyshard.load(folder, {"model": model}, **options)
    assert_same(dict(model.state_dict()), dict(expected))
    return report


def check_load(name, model, folder):
    """`folder` is `model`'s. Raises CheckpointError if it is refused, AssertionError if wrong."""
    torch.manual_seed(1)
    ours = type(model)(type(model.config).from_pretrained(folder))
    before = copy.deepcopy(ours.state_dict())
    if name == "qwen2_5_omni":  # its own from_pretrained also wants a file of speakers
        theirs = PreTrainedModel.from_pretrained.__func__(type(model), folder).state_dict()
    else:
        theirs = type(model).from_pretrained(folder).state_dict()
    if name in _RESET:
        suffix, at = _RESET[name]
        for key in [key for key in theirs if key.endswith(suffix)]:
            theirs[key][at] = model.state_dict()[key][at]
    anyshard.load(folder, {"model": ours})
    assert ours.state_dict().keys() == theirs.keys(), name
    for key, tensor in ours.state_dict().items():
        if key in (model._keys_to_ignore_on_save or ()):  # both leave it as it was initialised
            assert_same(tensor, before[key], f"{name}: {key}")
        else:
            assert_same(tensor.to(theirs[key].dtype), theirs[key], f"{name}: {key}")
