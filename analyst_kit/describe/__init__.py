"""The `describe FILE...` command, which says in one call what each file holds.

Each format has a module with `describe(path, scratch)`, which yields lines, the most useful first.
`scratch` is an empty folder, removed afterwards.
"""
