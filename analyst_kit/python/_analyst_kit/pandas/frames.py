"""Makes pandas attribute its warnings to the script, and not to the kit's wrappers."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

Wrapper = TypeVar("Wrapper", bound=Callable[..., Any])


def as_part_of_pandas(wrapper: Wrapper) -> Wrapper:
    """Give a function a file name inside pandas' folder.

    pandas blames a warning on the first caller outside that folder, which should be the script.
    """
    name = os.path.join(sys.modules["pandas"].__path__[0], "<defaults>")
    wrapper.__code__ = wrapper.__code__.replace(co_filename=name)
    return wrapper
