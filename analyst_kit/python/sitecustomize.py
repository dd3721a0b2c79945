"""Every Python that a command starts runs this first, of whatever version. So it stays plain."""

import os
import sys

if sys.version_info >= (3, 8):  # noqa: UP036
    from _analyst_kit import library_imports, quick_exit

    library_imports.install()
    quick_exit.install()

# This file hides the operator's or the system's own, which runs now and so has the last word.
# If there is none, Python passes over the ImportError, as it does without the kit.
sys.path.remove(os.path.dirname(__file__))
del sys.modules[__name__]
__import__("sitecustomize")
