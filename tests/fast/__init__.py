"""Tests that start no server and no engine."""
