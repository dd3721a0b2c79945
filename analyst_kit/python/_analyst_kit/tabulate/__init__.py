"""Defaults for tabulate, which pandas uses for `to_markdown`."""
