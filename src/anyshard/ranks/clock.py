"""The clock of timeouts. It stands still while the process is suspended.

A scheduler may suspend a whole job for hours, and its hosts do not continue at the same instant.
"""

import time

_LONGEST_GAP = 2.0  # whoever waits reads the clock far more often

_last = time.monotonic(), 0.0  # replaced as a whole, so that threads need no lock


def awake() -> float:
    """Seconds from some start. A long gap between two readings counts as a short one."""
    global _last
    then, seconds = _last
    now = time.monotonic()
    seconds += min(now - then, _LONGEST_GAP)
    _last = now, seconds
    return seconds
