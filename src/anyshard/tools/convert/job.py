"""Moved to `interop/writing/job.py`."""

from anyshard.engine.read.scan import WINDOW
from anyshard.interop.writing.job import CASTABLE, Job, Output

__all__ = ["CASTABLE", "WINDOW", "Job", "Output"]
