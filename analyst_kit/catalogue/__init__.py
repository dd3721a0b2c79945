"""The catalogue of a workspace, which saves the model the round trips that would find its columns.

`python -m catalogue [HIDDEN_PATH...]` runs in the workspace, and prints JSON objects, one a line:

- `{"stamps": {path: ctime}}`, for each folder that it listed and then each input. While none of
  them has moved, the catalogue is current.
- `{"text": ..., "entries": {path: ...}}`, at once, and again as outlines arrive. `text` is the
  catalogue within its limit. `entries` has the entries one by one, whatever room there was.

The outlines of unchanged files are kept in `$TMPDIR`.
"""
