"""python -P font_cache.py FOLDER

Builds matplotlib's list of fonts in FOLDER, which appears only once the list is whole.
"""

import os
import sys
import tempfile
from contextlib import suppress
from importlib import import_module

if __name__ == "__main__":
    folder = sys.argv[1]
    # An OSError means that another replica was first, or that a cleaner has removed the parent.
    with suppress(OSError), tempfile.TemporaryDirectory(dir=os.path.dirname(folder)) as parent:
        os.environ["MPLCONFIGDIR"] = draft = os.path.join(parent, "fonts")
        os.environ["MATPLOTLIBRC"] = os.devnull
        import_module("matplotlib.font_manager")
        os.rename(draft, folder)
