"""Every promise, tested by causing the fault. `run.py` and `fuzz.py` are the long versions."""
