"""The half of offload that needs no framework: the memory that offloaded state lives in.

A front end reserves bytes from a backend, lays its own tensors over them, and copies them to and
from the device around each update. A backend is also an engine `Device`, so a save reads offloaded
state and a load writes it where it lies.
"""
