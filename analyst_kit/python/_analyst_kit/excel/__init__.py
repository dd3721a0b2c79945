"""Defaults for the libraries that read and write workbooks."""
