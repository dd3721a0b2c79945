"""Reads a Python script's docstring, to say what the script does."""

import ast
from collections.abc import Iterator
from pathlib import Path

from . import secret, text
from .values import masked
from .wording import counted, cut

LONGEST_PURPOSE = 200
LONGEST_DOCSTRING = 2000


def describe(path: Path, scratch: Path) -> Iterator[str]:
    yield f"Python script, {counted(text.summarize(path).lines, 'line')}"
    yield from cut(docstring_of(path), LONGEST_DOCSTRING).splitlines()


def outline(path: Path, scratch: Path) -> Iterator[str]:
    purpose = docstring_of(path).partition("\n")[0]
    if purpose and not secret.is_mentioned(purpose):
        yield f"docstring: {text.quoted_line(masked(purpose), LONGEST_PURPOSE)}"


def docstring_of(path: Path) -> str:
    try:
        return ast.get_docstring(ast.parse(path.read_bytes())) or ""
    except SyntaxError:
        return ""
