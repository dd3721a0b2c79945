"""Defaults for numpy."""
