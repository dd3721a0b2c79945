"""Defaults for a command's Python.

A workspace may have a `json.py` or a `typing.py` of its own. So a module here imports only what is
built into Python, or what the library that it tunes has imported already.

Each library has a folder, which is imported only when that library is. Within a folder, `import
duckdb` still means the library, and the kit's own modules are imported by relative names.
"""
