"""Tests that run the docs' examples, and check the reference pages against real responses."""
