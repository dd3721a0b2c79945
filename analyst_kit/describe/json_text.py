"""JSON, and JSON lines."""

import json
from collections.abc import Iterator
from pathlib import Path

import duckdb

from . import duck, text
from .wording import counted, cut, listed

SHOWN_CHARACTERS = 200
SNIFFED_RECORDS = 20_480


def describe(path: Path, scratch: Path) -> Iterator[str]:
    content = text.read(path)
    if content.encoding == text.NOT_UTF8:
        raise ValueError("it is not UTF-8, as JSON must be")
    whole = (
        text.save_start(content, scratch) if content.is_whole else duck.plain_link(path, scratch)
    )
    with duck.connect(scratch) as database:
        database.execute("set threads = 1")  # a second doubles the memory for a large array
        try:
            # With no formats, DuckDB would guess at 01/02/2026, and show its guess.
            table = database.read_json(
                whole, sample_size=SNIFFED_RECORDS, date_format="iso", timestamp_format="iso"
            )
            records = duck.count_rows(table)
        except duckdb.Error as error:
            raise ValueError(str(error).replace(whole, path.name)) from error
        yield f"JSON, {content.encoding}, {counted(records, 'record')} at the top level"
        yield f"begins: {cut(content.start, SHOWN_CHARACTERS)}"
        if records == 1 and content.is_whole:
            document = json.loads(content.start)
            if lists := list(lists_in(document, "$")):
                yield f"lists: {listed(lists)}"
        yield from duck.columns_and_first_rows(table)
    if records > SNIFFED_RECORDS:
        yield "(names and types are from the first records only)"


def lists_in(value: object, place: str) -> Iterator[str]:
    """An API's answer is one record, and its table is a list somewhere inside."""
    if isinstance(value, list):
        yield f"{place} has {counted(len(value), 'item')}"
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from lists_in(inner, f"{place}.{key}")
