"""Installs the kit's defaults in every Python that a command starts.

That may be any version of Python, so this file uses only old syntax.
"""

import os
import sys

if sys.version_info >= (3, 8):  # noqa: UP036
    from _analyst_kit import library_imports, quick_exit
    from analyst_database import inheritance  # a script finds the package only if it is loaded now

    library_imports.install()
    quick_exit.install()
    inheritance.install()

# This file shadows any other sitecustomize, so import that now, and let its settings win. If there
# is none, Python ignores the ImportError, as it does without the kit.
sys.path.remove(os.path.dirname(__file__))
del sys.modules[__name__]
__import__("sitecustomize")
