"""Keeps an installed package that is also named `tests` from taking the place of these."""
