"""A PDF: how many pages, and how the first few begin."""

import logging
from collections.abc import Iterator
from pathlib import Path

from pypdf import PdfReader

from .wording import counted, cut

FIRST_PAGES = 3
PAGE_CHARACTERS = 600


def describe(path: Path, scratch: Path) -> Iterator[str]:
    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # it logs each flaw that it gets past
    with path.open("rb") as file:  # given a path, pypdf would read it all into memory
        pages = PdfReader(file).pages
        yield f"PDF, {counted(len(pages), 'page')}"
        for number, page in enumerate(pages[:FIRST_PAGES], 1):
            words = cut(page.extract_text().strip(), PAGE_CHARACTERS)
            yield f"page {number}: {words or '(no text: it is blank or a scan)'}"
