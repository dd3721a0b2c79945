"""Defaults for pandas: whole printed tables and figures, and cautions about misread files."""
