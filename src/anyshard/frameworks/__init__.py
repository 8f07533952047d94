"""Turns live state into named boxes and back. One front end for each framework."""
