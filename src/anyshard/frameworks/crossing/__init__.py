"""Presents what one framework saved as the other would have saved it. Imports neither."""

from anyshard.frameworks.crossing.converting import as_paddlenlp, as_transformers
from anyshard.frameworks.crossing.loading import cross
from anyshard.frameworks.crossing.modules import Transpose, patterns_judge

__all__ = ["Transpose", "as_paddlenlp", "as_transformers", "cross", "patterns_judge"]
