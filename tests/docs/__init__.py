"""Tests that run the docs' examples, and hold the reference to the real answers."""
