"""Defaults for DuckDB: safe settings, untruncated tables, and correct reading of CSV and JSON."""
