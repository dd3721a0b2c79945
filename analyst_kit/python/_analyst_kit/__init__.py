"""Defaults for a command's Python.

A workspace may have a `json.py` or a `typing.py` of its own. So a module here imports only what is
built into Python, or what the library that it tunes has imported already.
"""
