"""The PyTorch front end."""

from anyshard.frameworks.torch.framework import Torch

FRAMEWORK = Torch()
