"""A Python script: what it says that it does."""

import ast
from collections.abc import Iterator
from pathlib import Path

from . import secret, text
from .wording import counted, cut

LONGEST_PURPOSE = 200
LONGEST_DOCSTRING = 2000


def describe(path: Path, scratch: Path) -> Iterator[str]:
    yield f"Python script, {counted(text.read_through(path).lines, 'line')}"
    yield from cut(docstring_of(path), LONGEST_DOCSTRING).splitlines()


def outline(path: Path, scratch: Path) -> Iterator[str]:
    purpose = docstring_of(path).partition("\n")[0]
    if purpose and not secret.is_mentioned(purpose):
        yield f"docstring: {text.quoted_line(purpose, LONGEST_PURPOSE)}"


def docstring_of(path: Path) -> str:
    try:
        return ast.get_docstring(ast.parse(path.read_bytes())) or ""
    except SyntaxError:
        return ""
