"""Tests that need a command's Python, with the kit's defaults. conftest.py sends each of them there."""

from hypothesis import Phase, settings

seeded = settings(derandomize=True, database=None, deadline=None, phases=[Phase.generate], max_examples=20)
