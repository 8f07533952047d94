"""Replacements for the classes that people train with. Each module needs the extra of its name."""
