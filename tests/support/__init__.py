"""What the tests and the tools share."""
