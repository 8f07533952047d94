"""Imported once by the fork server, so that a rank starts in a tenth of a second."""

import gc
import os
import pkgutil

import peft  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo
import torch.distributed.fsdp
import torch.distributed.optim
import torch.distributed.pipelining
import torch.distributed.tensor.parallel  # noqa: F401
import torchdata.stateful_dataloader  # noqa: F401
from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401

import anyshard.frameworks.torch
import anyshard.run.checkpointer  # noqa: F401
from support.needs import PRELOAD

for name in os.getenv(PRELOAD, "").split():
    pkgutil.resolve_name(name)

gc.freeze()
