"""The `describe FILE...` command, and the readers that it shares with the catalogue.

Each format has a module, named in `formats`, with two functions of `(path, scratch)`. Both yield
lines, the most useful first. `scratch` is an empty folder, removed afterwards.

- `describe` answers the command, so it may read the whole file and show any of it.
- `outline` is sent unasked, so it is brief, shows no secret and quotes no library's error.
"""
