"""Tests of analyst_kit, run as a command would run it."""
