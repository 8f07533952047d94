"""Gives other tools' tensors our names, and one framework's tensors the other's form.

For foreign state dicts, start at `interop.source.source_of`. Between Paddle and PyTorch, start at
`loading` if there is a live state, and at `converting` if there is none. For a Hugging Face folder
and a live model, start at `pretrained`. Nothing here imports either framework.
"""

from anyshard.interop.translate.loading import cross
from anyshard.interop.translate.modules import Transpose, transpose_rule

__all__ = ["Transpose", "cross", "transpose_rule"]
