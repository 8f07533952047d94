"""The half of offload that needs no framework."""
