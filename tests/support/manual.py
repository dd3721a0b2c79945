"""Helpers for tests that run the docs' examples exactly as printed."""

import re
import shutil

import pytest

from tests.support.offline import PROJECT


def example(page, heading, language="sh", number=0):
    """Return a code block in that language from below the page's heading. `number` counts such blocks from 0."""
    after = re.split(rf"^#+ {re.escape(heading)}$", (PROJECT / page).read_text(), flags=re.MULTILINE)[1]
    return re.findall(rf"^```{language}\n(.*?)^```", after, re.MULTILINE | re.DOTALL)[number]


def program(name):
    return shutil.which(name) or shutil.which(name, path="/usr/sbin") or pytest.skip(f"{name} is not installed")
