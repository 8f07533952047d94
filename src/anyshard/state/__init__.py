"""Turns a state dict into named shards and back, for any framework."""
