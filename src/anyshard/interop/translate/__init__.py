"""Presents what one framework saved as the other would have saved it. Imports neither."""

from anyshard.interop.translate.converting import as_paddlenlp, as_transformers
from anyshard.interop.translate.loading import cross
from anyshard.interop.translate.modules import Transpose, patterns_judge

__all__ = ["Transpose", "as_paddlenlp", "as_transformers", "cross", "patterns_judge"]
