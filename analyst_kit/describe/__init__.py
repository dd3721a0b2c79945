"""The `describe FILE...` command, and the readers that it shares with the catalogue.

Each format has a module, named in `formats`, with two functions of `(path, scratch)`. Both yield
lines, the most useful first. `scratch` is an empty folder, removed afterwards.

- `describe` answers the command, so it may read the whole file and show any of it.
- `outline` is sent unasked, so it is brief, shows no secret and quotes no library's error.

The formats in `formats.WITH_PROFILES` have a third, `profile`, which reads every row. It is sent
unasked too, once it is ready, and `describe` ends with the same lines.
"""

import os
import sys

# The readers share `excel.xlsx` and `sqlite.wal` with a script's defaults. Python has started by
# now, so that folder's sitecustomize.py does not run, and no default is applied.
sys.path.append(os.path.join(os.path.dirname(os.path.dirname(__file__)), "python"))
