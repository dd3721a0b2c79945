"""JSON, and JSON lines."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from . import secret, text
from .wording import (
    LONGEST_HEADER,
    LONGEST_ROW,
    MOST_LISTED,
    OUTLINE_ROWS,
    Header,
    Unreadable,
    counted,
    cut,
    listed,
)

SHOWN_CHARACTERS = 200
SNIFFED_RECORDS = 20_480
MOST_PARSED = 50_000_000  # characters. Parsed, they take some ten times that.
MOST_LISTS = 10


def describe(path: Path, scratch: Path) -> Iterator[str]:
    whole = text.read_through(path)
    if whole.encoding == text.NOT_UTF8:
        raise Unreadable("it is not UTF-8, as JSON must be")
    with text.opened(path) as file:
        start = file.read(SHOWN_CHARACTERS)
    # DuckDB would make a column of each key of one object, in far more memory.
    document = document_in(path) if start.lstrip().startswith("{") else None
    if not isinstance(document, dict):
        yield from records_by_duckdb(path, scratch, whole, start)
        return
    yield f"JSON, {whole.encoding}, one object with {keys_of(document)}"
    yield f"begins: {start}"
    for place, items in islice(lists_in(document, "$"), MOST_LISTS):
        yield f"{place} has {counted(len(items), 'item')}"
        yield from (f"  {cut(as_json(item), LONGEST_ROW)}" for item in items[:OUTLINE_ROWS])


def outline(path: Path, scratch: Path) -> Iterator[str | Header]:
    """Only records are shown. Any other value may be a setting, and so a secret."""
    if encoding := text.start_of(path).encoding.removesuffix("utf-8"):
        yield f"encoding: {encoding}"
    lines = first_lines(path)
    if len(lines) > 1:
        yield from first_records("JSON lines", lines, path.name)
        return
    document = document_in(path)
    if isinstance(document, dict):
        yield f"JSON, one object with {cut(keys_of(document), LONGEST_ROW)}"
    for place, items in islice(lists_in(document, "$"), MOST_LISTS):
        title = f"JSON, {cut(place, SHOWN_CHARACTERS)!r} has {counted(len(items), 'item')}"
        yield from first_records(title, items[:OUTLINE_ROWS], f"{path.name} {place}")


def first_records(title: str, items: list[object], name: str) -> Iterator[str | Header]:
    records = [item for item in items if isinstance(item, dict)]
    if not records:
        return
    yield Header(sorted(records[0]))
    fields = [field for record in records for field in fields_of(record, "")]
    if secret.is_in_table(name, [key for key, _ in fields], [[value for _, value in fields]]):
        yield f"{title}, with {keys_of(records[0])}"
        yield secret.WITHHELD
        return
    yield f"{title}, such as {cut(as_json(records[0]), LONGEST_HEADER)}"
    yield from (f"and {cut(as_json(record), LONGEST_ROW)}" for record in records[1:])


def document_in(path: Path) -> object:
    """None unless the file is one value, of a size that fits in memory."""
    with text.opened(path) as file, suppress(json.JSONDecodeError):
        content = file.read(MOST_PARSED)
        if len(content) < MOST_PARSED:
            return json.loads(content)
    return None


def first_lines(path: Path) -> list[object]:
    values = []
    lines = filter(str.strip, text.start_of(path).lines)
    with suppress(json.JSONDecodeError):
        for line in islice(lines, OUTLINE_ROWS):
            values.append(json.loads(line))
    return values


def records_by_duckdb(path: Path, scratch: Path, whole: text.Whole, start: str) -> Iterator[str]:
    import duckdb  # an outline does without it

    from . import duck

    if whole.encoding == "utf-8":
        source = duck.plain_link(path, scratch)
    else:
        source = str(scratch / "recoded")
        with text.opened(path) as file, open(source, "w", encoding="utf-8") as copy:
            copy.writelines(iter(lambda: file.read(text.CHUNK_CHARACTERS), ""))
    with duck.connect(scratch) as database:
        database.execute("set threads = 1")  # a second doubles the memory for a large array
        try:
            # With no formats, DuckDB would guess at 01/02/2026, and show its guess.
            table = database.read_json(
                source, sample_size=SNIFFED_RECORDS, date_format="iso", timestamp_format="iso"
            )
            records = duck.count_rows(table)
        except duckdb.Error as error:
            raise ValueError(str(error).replace(source, path.name)) from error
        yield f"JSON, {whole.encoding}, {counted(records, 'record')} at the top level"
        yield f"begins: {start}"
        yield from duck.columns_and_first_rows(table)
    if records > SNIFFED_RECORDS:
        yield "(names and types are from the first records only)"


def lists_in(value: object, place: str) -> Iterator[tuple[str, list[object]]]:
    """An API's answer is one record, and its table is a list somewhere inside."""
    if isinstance(value, list):
        yield place, value
    elif isinstance(value, dict):
        for key, inner in islice(value.items(), MOST_LISTED):
            yield from lists_in(inner, f"{place}.{key}")


def fields_of(value: object, key: str) -> Iterator[tuple[str, object]]:
    """Each plain value, however deep, with the keys that lead to it."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from fields_of(inner, f"{key} {name}")
    elif isinstance(value, list):
        for inner in value[:LONGEST_HEADER]:
            yield from fields_of(inner, key)
    else:
        yield key, value


def keys_of(record: dict[str, object]) -> str:
    names = listed([repr(cut(key, SHOWN_CHARACTERS)) for key in record])
    return f"{counted(len(record), 'key')}: {names}"


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
