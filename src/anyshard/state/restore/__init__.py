"""Decides what each live value gets from a checkpoint, and installs it."""
