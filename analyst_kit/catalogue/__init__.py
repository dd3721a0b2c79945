"""The catalogue: the inputs with their outlines and profiles, which saves the model round trips.

`python -m catalogue [HIDDEN_PATH...]` runs in the workspace, and prints JSON objects, one a line:

- `{"stamps": {path: ctime}}`, for each folder that it listed and then each input. While none of
  them has moved, the catalogue is current. If the program is refused an input, it prints the
  stamps again with 0 for the top folder, which asks for another run.
- `{"text": ..., "short_text": ..., "entries": {path: ...}}`, at once, and again as outlines and
  profiles arrive. `text` is the catalogue within its limit, and `short_text` within half of that.
  `entries` has the entries one by one, whatever room there was.
- `{"settled": true}`, once only large files and those known to be slow are left. A question need
  wait no longer.

The outlines and profiles of unchanged files are kept in `$TMPDIR`. Each text table's doubts are
written to `$ANALYST_DOUBTS_FOLDER`, where `describe.doubts` finds them. Once it has settled, so are
the findings of DuckDB's scan of each CSV and JSON file.
"""
