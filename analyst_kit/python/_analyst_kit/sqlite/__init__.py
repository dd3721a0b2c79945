"""Defaults for sqlite3, which let a script read an input that is in WAL mode."""
