"""Tests of the running service, on the real engine and the offline model."""
