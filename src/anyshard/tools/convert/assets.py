"""Moved to `interop/writing/assets.py`."""

from anyshard.interop.writing.assets import DESCRIPTIONS

__all__ = ["DESCRIPTIONS"]
