"""Moved to `interop/writing/model.py`."""

from anyshard.interop.writing.model import model_of

__all__ = ["model_of"]
