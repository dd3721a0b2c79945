"""Reads a PDF: how many pages it has, and how the first few begin."""

import re
from collections.abc import Iterator
from pathlib import Path
from textwrap import dedent
from typing import IO

from pypdf import PageObject, PdfReader

from . import secret
from .values import masked
from .wording import Unreadable, counted, cut

FIRST_PAGES = 3
PAGE_CHARACTERS = 1500
OUTLINE_CHARACTERS = 300
NO_TEXT = "(no text: it is blank or a scan)"


def describe(path: Path, scratch: Path) -> Iterator[str]:
    with path.open("rb") as file:  # given a path, pypdf would read it all into memory
        pages = open_pdf(file).pages
        yield f"PDF, {counted(len(pages), 'page')}"
        for number, page in enumerate(pages[:FIRST_PAGES], 1):
            lines = cut(page_text(page), PAGE_CHARACTERS).splitlines()
            yield f"page {number}:" if lines else f"page {number}: {NO_TEXT}"
            yield from (f"  {line}" for line in lines)


def outline(path: Path, scratch: Path) -> Iterator[str]:
    with path.open("rb") as file:
        pages = open_pdf(file).pages
        yield f"PDF, {counted(len(pages), 'page')}"
        for page in pages[:1]:
            words = cut(masked(re.sub(" {2,}", "  ", page_text(page))), OUTLINE_CHARACTERS)
            if not secret.is_mentioned(words):
                yield f"page 1: {words!r}" if words else f"page 1: {NO_TEXT}"


def open_pdf(file: IO[bytes]) -> PdfReader:
    reader = PdfReader(file)
    if reader.is_encrypted and not reader.decrypt(""):
        raise Unreadable("it has a password")
    return reader


def page_text(page: PageObject) -> str:
    """Extract a page's text with its columns aligned, and without blank lines.

    pypdf's layout mode misses text in a form, so the plain mode is the fallback.
    """
    if page.get_contents() is None:
        return ""
    words = page.extract_text(extraction_mode="layout", layout_mode_strip_rotated=False)
    lines = (words if words.strip() else page.extract_text()).splitlines()
    return dedent("\n".join(line.rstrip() for line in lines if line.strip()))
