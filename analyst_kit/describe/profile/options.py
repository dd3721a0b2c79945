"""Works out the options that pandas and DuckDB need to read a table correctly."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from _analyst_kit.duckdb.quoting import literal

from ..grid import FIGURE
from ..values import masked_name
from ..wording import counted
from . import shapes
from .columns import Column, codes_among_numbers
from .table import LONGEST_NAME, Profile

MOST_SKIPPED = 10
# A word with a digit, such as 3+ or <0.5, is a value, and reading it as missing would lose it.
PLACEHOLDER = re.compile(r"[^\d\\…]*|#DIV/0!")


class Layout(NamedTuple):
    """Where a text table's or a sheet's data is, apart from its totals and second headers."""

    lines_above_header: int
    is_headless: bool
    empty_rows: int  # how many empty rows pandas would keep
    notes: Sequence[int] = ()  # the numbers of the lines with no separator, counted from 1
    has_line_breaks: bool = False  # inside a cell, so pandas' row numbers differ from line numbers


def advice(call: str, profile: Profile, layout: Layout) -> str:
    """Return the profile's "read with ..." line, which recommends the pandas call `call`.

    The line adds `dropna` if there are empty rows. It also says if the call reads only the first of
    several tables, or assumes that there is no header.
    """
    line = f"read with {call}"
    if layout.empty_rows:
        line += f".dropna(how='all'), for {counted(layout.empty_rows, 'empty row')}"
    if end_of_first_table(profile, layout):
        line += "; that is the first table only"
    return f"{line}; if there is no header" if layout.is_headless else line


def pandas_options(profile: Profile, layout: Layout) -> list[str]:
    """Return the `read_csv` or `read_excel` arguments that the table needs, as Python code."""
    columns = profile.columns
    keys = {each.place: key_of(each, columns) for each in columns}
    options = [*skip_options(profile, layout)]
    if layout.is_headless:
        options.append("header=None")
    decimal, thousands = separators_of(columns)
    if decimal != ".":
        options.append(f"decimal={decimal!r}")
    if thousands:
        options.append(f"thousands={thousands!r}")
    as_text = {each.place for each in columns_to_read_as_text(columns)}
    as_text |= {each.place for each in columns if keeps_words(each, profile)}
    if pairs := [f"{keys[place]!r}: str" for place in sorted(as_text)]:
        options.append(f"dtype={{{', '.join(pairs)}}}")
    options += missing_options(profile, layout, keys)
    if formats := {keys[place]: each for place, each in date_formats(columns).items()}:
        distinct = [*{*formats.values()}]
        options.append(f"parse_dates={[*formats]}")
        options.append(f"date_format={distinct[0] if len(distinct) == 1 else formats!r}")
    return options


def duckdb_options(profile: Profile) -> list[str]:
    """Return the arguments, as SQL, that DuckDB's `read_csv` needs for the doubtful columns."""
    columns = profile.columns
    decimal, thousands = separators_of(columns)
    with_separators = [each for each in columns if each.doubt("number_separators")]
    # Left to itself, DuckDB takes 1,000 for an integer, and rounds a later 1,000.25.
    types = {each.place: "DOUBLE" for each in with_separators if has_only_numbers(each)}
    types |= {each.place: "VARCHAR" for each in columns_to_read_as_text(columns)}
    with_words = [each for each in columns if each.doubt("stray_words")]
    types |= {each.place: "VARCHAR" for each in with_words}
    types |= {each.place: "VARCHAR" for each in with_separators if not has_only_numbers(each)}
    options = [f"decimal_separator={literal(decimal)}"] if decimal != "." else []
    with_codes = {each.place: doubt for each in columns for doubt in codes_among_numbers(each)}
    codes = {code for doubt in with_codes.values() for code in doubt["examples"]}
    # `nullstr` applies to every column, so it would lose a category such as NA.
    if any(codes.intersection(codes_to_keep(each)) for each in columns):
        types |= dict.fromkeys(with_codes, "VARCHAR")
    elif codes:
        options.append(f"nullstr={['', *sorted(codes)]}")
    options += [f"thousands={literal(thousands)}"] if thousands else []
    for date_format in {*date_formats(columns).values()}:
        option = "timestampformat" if "%M" in date_format else "dateformat"
        options.append(f"{option}={literal(date_format)}")
    names = {each.place: key_of(each, columns) for each in columns if each.place in types}
    pairs = [
        f"{literal(name.strip())}: '{types[place]}'"
        for place, name in names.items()
        if isinstance(name, str)
    ]
    options += [f"types={{{', '.join(pairs)}}}"] if pairs else []
    is_repeated = len({option.partition("=")[0] for option in options}) < len(options)
    return [] if is_repeated else sorted(options)


def keeps_words(column: Column, profile: Profile) -> bool:
    """Return whether a numeric column will still hold words after `skiprows` and `na_values`."""
    if may_have_slips(profile) or not (column.style and (doubt := column.doubt("stray_words"))):
        return False
    skipped = sum(cell in column.tally.words for cell in cells_in_odd_rows(column, profile))
    has_other_table = any(each.starts_a_table for each in profile.second_headers)
    return doubt["rows"] > skipped and not (has_other_table or placeholders(column, profile))


def has_only_numbers(column: Column) -> bool:
    """Return whether the column is free of words and codes like NA, which DuckDB cannot cast."""
    return not (column.doubt("stray_words") or any(column.tally.missing))


def key_of(column: Column, columns: list[Column]) -> str | int:
    """Return how options should refer to the column: by its name, or else by its position.

    The position is used if the name is blank, repeated, too long or masked. It is also used for a
    name such as 2026, which a sheet may store as a number.
    """
    name = column.name
    is_unique = sum(each.name == name for each in columns) == 1
    is_plain = (
        len(name) <= LONGEST_NAME and masked_name(name) == name and not FIGURE.fullmatch(name)
    )
    return name if name and is_unique and is_plain else column.place


def skip_options(profile: Profile, layout: Layout) -> Iterator[str]:
    """Yield a `skiprows` option for the titles, notes, totals, second headers and later tables."""
    above = layout.lines_above_header
    end = end_of_first_table(profile, layout)
    odd = [*layout.notes, *(row.number for row in profile.totals)]
    odd += [each.row.number for each in profile.second_headers if not each.starts_a_table]
    below = sorted(line - 1 for line in odd if not end or line <= end)
    if layout.has_line_breaks or len(below) > MOST_SKIPPED:
        below = []
    if end:
        also = f" or n in {below}" if below else ""
        yield f"skiprows=lambda n: n not in range({above}, {end}){also}"
    elif below:
        titles = [f"*range({above})"] if above else []
        yield f"skiprows=[{', '.join([*titles, *map(str, below)])}]"
    elif above:
        yield f"skiprows={above}"


def end_of_first_table(profile: Profile, layout: Layout) -> int:
    """Return the last line of the first table, if another table follows it, or else 0.

    It is also 0 if cells have line breaks, since pandas' row numbers then differ from lines.
    """
    ends = (each.line_above for each in profile.second_headers if each.starts_a_table)
    return 0 if layout.has_line_breaks else next(ends, 0)


def separators_of(columns: list[Column]) -> tuple[str, str]:
    """Return the table's decimal mark and thousands separator, or the defaults if columns differ.

    pandas and DuckDB apply these options to every column, so they must suit every column.
    """
    marks = {each.style.decimal for each in columns if each.style and has_marks(each)}
    doubts = [each.doubt("number_separators") for each in columns if not each.doubt("number_signs")]
    if len(marks) != 1 or marks == {""} or not any(doubts):
        return ".", ""
    return marks.pop(), max(doubt["thousands"] for doubt in doubts if doubt)


def has_marks(column: Column) -> bool:
    """Return whether any of the column's numbers has a point or a comma."""
    return not column.tally.numbers.keys() <= shapes.WHOLE_SHAPES


def columns_to_read_as_text(columns: list[Column]) -> list[Column]:
    """Return the columns to read as text: codes, long ids, and values that no option can parse."""
    has_separators = separators_of(columns) != (".", "")
    kinds = ["leading_zeros", "long_ids", "number_signs"]
    kinds += [] if has_separators else ["number_separators"]
    formats = date_formats(columns)
    return [
        each
        for each in columns
        if any(map(each.doubt, kinds)) or (each.doubt("date_order") and each.place not in formats)
    ]


def date_formats(columns: list[Column]) -> dict[int, str]:
    """Return the date format of each column that needs one and has just one, by position."""
    doubts = {each.place: each.doubt("date_order") for each in columns}
    return {
        place: doubt["date_format"]
        for place, doubt in doubts.items()
        if doubt and "date_format" in doubt
    }


def missing_options(profile: Profile, layout: Layout, keys: dict[int, str | int]) -> Iterator[str]:
    """Yield the options that keep a code such as NA, and that read a placeholder as missing."""
    columns = profile.columns
    missing = {each.place: set(placeholders(each, profile)) for each in columns}
    if any(map(codes_to_keep, columns)):
        yield "keep_default_na=False"
        for each in columns:
            missing[each.place] |= each.tally.missing.keys() - codes_to_keep(each)
            missing[each.place] |= {""} if layout.empty_rows else set()
    by_key = {keys[place]: sorted(codes) for place, codes in missing.items() if codes}
    if by_key:
        are_only_blanks = all(codes == [""] for codes in by_key.values())
        yield f"na_values={[''] if are_only_blanks else by_key}"


def codes_to_keep(column: Column) -> list[str]:
    doubt = column.doubt("missing_codes")
    return doubt["examples"] if doubt else []


def placeholders(column: Column, profile: Profile) -> list[str]:
    """Return the words in a column of numbers or dates that can be read as missing, such as "-".

    Return [] if any word may be a real value, if not all the words are known, or if uneven rows may
    have shifted a word in from another column.
    """
    if may_have_slips(profile) or not (doubt := column.doubt("stray_words")):
        return []
    words = doubt["examples"]
    are_all = doubt["rows"] == sum(column.tally.words[word] for word in words)
    skipped = cells_in_odd_rows(column, profile)
    are_placeholders = are_all and all(map(PLACEHOLDER.fullmatch, words))
    return [word for word in words if word not in skipped] if are_placeholders else []


def cells_in_odd_rows(column: Column, profile: Profile) -> list[str]:
    """Return the column's text in each total and each second header."""
    odd_rows = [*profile.totals, *(each.row for each in profile.second_headers)]
    return [str(row.cells[column.place]).strip() for row in odd_rows]


def may_have_slips(profile: Profile) -> bool:
    """Return whether some rows have the wrong number of fields, so cells may have shifted."""
    return any(each.get("fields", 0) > 1 for each in profile.row_doubts)
