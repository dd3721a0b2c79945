"""Tests that test_figures.py runs in a command's Python. Their names keep the suite from collecting them."""

from hypothesis import Phase, settings

seeded = settings(derandomize=True, database=None, deadline=None, phases=[Phase.generate], max_examples=20)
