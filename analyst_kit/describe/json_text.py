"""Reads JSON and JSON lines."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from . import secret, text
from .values import masked, masked_name
from .wording import (
    LONGEST_HEADER,
    LONGEST_ROW,
    MOST_LISTED,
    OUTLINE_ROWS,
    Signature,
    Unreadable,
    comma_list,
    counted,
    cut,
)

SHOWN_CHARACTERS = 200
SNIFFED_RECORDS = 20_480
MOST_PARSED = 50_000_000  # characters; parsing takes about ten times as many bytes
MOST_LISTS = 10


def describe(path: Path, scratch: Path) -> Iterator[str]:
    whole = text.summarize(path)
    if whole.encoding == text.NOT_UTF8:
        raise Unreadable("it is not UTF-8, as JSON must be")
    with text.open_text(path) as file:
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


def outline(path: Path, scratch: Path) -> Iterator[str | Signature]:
    """Yield a JSON file's top-level keys and its first records.

    Only values in records are shown. Any other value may be a setting, and so a secret.
    """
    if encoding := text.start_of(path).encoding.removesuffix("utf-8"):
        yield f"encoding: {encoding}"
    lines = first_lines(path)
    if len(lines) > 1:
        yield from first_records("JSON lines", lines, path.name)
        return
    document = document_in(path)
    if document is None:
        yield "no outline: it is large, or is not plain JSON from its first line to its last"
    if isinstance(document, dict):
        yield f"JSON, one object with {cut(masked_name(keys_of(document)), LONGEST_ROW)}"
    for place, items in islice(lists_in(document, "$"), MOST_LISTS):
        shown = cut(masked_name(place), SHOWN_CHARACTERS)
        title = f"JSON, {shown!r} has {counted(len(items), 'item')}"
        yield from first_records(title, items[:OUTLINE_ROWS], f"{path.name} {place}")


def first_records(title: str, items: list[object], name: str) -> Iterator[str | Signature]:
    """Yield the records' signature, then the records with possible secrets hidden.

    If `name` suggests secrets, only the first record's keys are shown.
    """
    records = [item for item in items if isinstance(item, dict)]
    if not records:
        return
    yield Signature(sorted(records[0]))
    if secret.is_in_title(name):
        yield f"{title}, with {masked_name(keys_of(records[0]))}"
        yield secret.WITHHELD
        return
    first, *others = (as_json(safe_record(record)) for record in records)
    yield f"{title}, such as {cut(first, LONGEST_HEADER)}"
    yield from (f"and {cut(record, LONGEST_ROW)}" for record in others)


def safe_record(record: object) -> object:
    """Return the record with each value masked, or replaced by a marker if it may be a secret."""
    fields = list(fields_of(record, ""))
    (cells,) = secret.shown_cells([key for key, _ in fields], [[value for _, value in fields]])
    return with_scalars(record, map(masked_scalar, cells))


def masked_scalar(value: object) -> object:
    """Mask a scalar. A number stays a number unless it had to be cut."""
    safe = masked(str(value))
    return safe if safe != str(value) or isinstance(value, secret.Hidden) else value


def with_scalars(value: object, scalars: Iterator[object]) -> object:
    """Return a copy of a JSON value, with its keys masked and its scalars taken from `scalars`.

    `scalars` must be in the order in which `fields_of` yields them.
    """
    if isinstance(value, dict):
        return {masked_name(key): with_scalars(inner, scalars) for key, inner in value.items()}
    if isinstance(value, list):
        return [with_scalars(inner, scalars) for inner in value[:LONGEST_HEADER]]
    return next(scalars)


def document_in(path: Path) -> object:
    """Parse the file as one JSON value. Return None if it is invalid or too large for memory."""
    with text.open_text(path) as file, suppress(json.JSONDecodeError):
        content = file.read(MOST_PARSED)
        if len(content) < MOST_PARSED:
            return json.loads(content)
    return None


def first_lines(path: Path) -> list[object]:
    """Parse the first lines as JSON, one value each, and stop at a line that is invalid."""
    values = []
    lines = filter(str.strip, text.start_of(path).lines)
    with suppress(json.JSONDecodeError):
        for line in islice(lines, OUTLINE_ROWS):
            values.append(json.loads(line))
    return values


def records_by_duckdb(
    path: Path, scratch: Path, whole: text.TextSummary, start: str
) -> Iterator[str]:
    """Yield the count, columns and first rows of a JSON file of records, as DuckDB reads them."""
    import duckdb  # slow to import, and an outline does not need it

    from . import duck

    if whole.encoding == "utf-8":
        source = duck.safe_link(path, scratch)
    else:
        source = str(scratch / "recoded")
        with text.open_text(path) as file, open(source, "w", encoding="utf-8") as copy:
            copy.writelines(iter(lambda: file.read(text.CHUNK_CHARACTERS), ""))
    with duck.connect(scratch) as database:
        database.execute("set threads = 1")  # a second thread doubles the memory for a large array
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
    """Yield each list that nested objects hold, with its path, such as `$.result.items`.

    An API's answer is often one object, whose table is a list somewhere inside.
    """
    if isinstance(value, list):
        yield place, value
    elif isinstance(value, dict):
        for key, inner in islice(value.items(), MOST_LISTED):
            yield from lists_in(inner, f"{place}.{key}")


def fields_of(value: object, key: str) -> Iterator[tuple[str, object]]:
    """Yield each scalar in a JSON value, however deep, with the keys that lead to the scalar."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from fields_of(inner, f"{key} {name}")
    elif isinstance(value, list):
        for inner in value[:LONGEST_HEADER]:
            yield from fields_of(inner, key)
    else:
        yield key, value


def keys_of(record: dict[str, object]) -> str:
    """Return a phrase that counts and names a record's keys."""
    names = comma_list([repr(cut(key, SHOWN_CHARACTERS)) for key in record])
    return f"{counted(len(record), 'key')}: {names}"


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
