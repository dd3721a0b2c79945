"""Profiles a text table, and says how pandas and DuckDB should read it."""

from collections.abc import Iterator
from functools import cached_property
from math import inf
from pathlib import Path

from . import text
from .doubts import ColumnDoubts, Doubt, FileDoubts
from .grid import TableTop
from .profile import options
from .profile.columns import Column, codes_among_numbers, type_of
from .profile.table import Source, profile_of
from .text_layout import NO_SEPARATOR
from .text_rows import TextRows
from .values import masked_name

ONE_COLUMN = "one column, unless spaces separate them"
LIKELIEST_ENCODING = "cp1252"  # of a file that is not Unicode


class TextProfile:
    """A text table's profile, made from its rows until they end or the `deadline` comes."""

    def __init__(self, path: Path, separator: str, top: TableTop, deadline: float = inf) -> None:
        start = text.start_of(path)
        self._separator = separator
        self._top = top
        self._rows = rows = TextRows(path, start.lines, separator, top)
        names = [""] * rows.width
        if not top.may_be_headless:
            names = [""] * rows.has_row_names + [*map(decoded, rows.header)]
        source = Source(path.name, names, rows.batches(), top, separator, rows.is_na_missing)
        profile = profile_of(source, deadline)
        if rows.has_slips() and top.has_secret(path.name):
            profile = profile._replace(columns=[])  # a secret may have shifted into any column
        self._profile = profile._replace(
            is_whole=profile.is_whole and rows.is_whole,
            row_doubts=[*rows.doubts(), *profile.row_doubts],
        )
        self._encoding = text.NOT_UTF8 if rows.has_bad_bytes else start.encoding
        # pandas counts a title that has line breaks as one row.
        breaks = sum(str(cell).count("\n") for title in top.titles for cell in title.cells)
        self._layout = options.Layout(
            lines_above_header=top.header.number - 1 - breaks,
            is_headless=top.may_be_headless,
            empty_rows=rows.bare_rows,
            notes=rows.notes(),
            has_line_breaks=bool(breaks) or rows.has_line_breaks,
        )

    def row_lines(self) -> Iterator[str]:
        """Yield the layout with the count of rows, and then the doubts about rows."""
        layout = ONE_COLUMN if self._separator == NO_SEPARATOR else f"separator {self._separator!r}"
        if self._profile.is_whole:
            below_header = self._profile.rows - self._top.may_be_headless
            yield f"{layout}, {self._top.format_count(below_header, 'line')}"
        else:
            place = f"header on line {self._top.header.number}"
            yield f"{layout}, {place}; {self._profile.extent()} could be read here"
        yield from (doubt["text"] for doubt in self._profile.row_doubts)

    def column_lines(self) -> Iterator[str]:
        """Yield the advice on reading, and a line for each column."""
        yield from self._advice()
        yield from self._profile.column_lines()

    def doubts(self) -> FileDoubts | None:
        """Return the table's doubts, or None unless every row could be read."""
        if not self._profile.is_whole:
            return None
        columns = map(column_doubts, self._profile.columns)
        return FileDoubts(
            separator=self._separator.replace(NO_SEPARATOR, ""),
            header_line=0 if self._top.may_be_headless else self._top.header.number,
            fields=len(self._rows.header),
            rows=self._profile.rows,
            names=[masked_name(each.name) for each in self._profile.columns],
            of_columns=[each for each in columns if each["doubts"]],
            of_rows=[*self._title_doubts(), *self._profile.row_doubts],
            pandas_options=self._pandas_options,
            duckdb_options=self._duckdb_options,
        )

    def _title_doubts(self) -> Iterator[Doubt]:
        """Yield a doubt if titles precede the header.

        Only the stored doubts need this, since the profile's text says where the header is.
        """
        if self._top.has_sure_titles():
            said = f"a title was taken for the header, which is on line {self._top.header.number}"
            lines = [row.number for row in self._top.titles]
            yield Doubt(kind="titles", text=said, rows=len(lines), lines=lines)

    def _advice(self) -> Iterator[str]:
        """Yield a suggested `read_csv` call for each library whose defaults misread the file."""
        if (for_pandas := self._pandas_options) or self._layout.empty_rows:
            call = f"pd.read_csv({', '.join(['f', *for_pandas])})"
            advice = options.advice(call, self._profile, self._layout)
            yield advice + ("; the encoding is a guess" if self._encoding == text.NOT_UTF8 else "")
        if for_duckdb := self._duckdb_options:
            yield f"in DuckDB, read_csv(f, {', '.join(for_duckdb)})"

    @cached_property
    def _pandas_options(self) -> list[str]:
        found = []
        if self._separator not in (",", NO_SEPARATOR):
            found.append(f"sep={self._separator!r}")
        if not self._encoding.startswith("utf-8"):
            encoding = self._encoding.replace(text.NOT_UTF8, LIKELIEST_ENCODING)
            found.append(f"encoding={encoding!r}")
        if self._rows.skips_spaces:
            found.append("skipinitialspace=True")
        return found + options.pandas_options(self._profile, self._layout)

    @cached_property
    def _duckdb_options(self) -> list[str]:
        """The options for DuckDB's `read_csv`, or [] if none are needed or can be given."""
        if self._top.may_be_headless or not self._encoding.startswith("utf-8"):
            return []
        found = options.duckdb_options(self._profile)
        # DuckDB itself skips a title that is narrower than the table.
        if not found and all(len(row.cells) < self._rows.width for row in self._top.titles):
            return []
        layout = []
        if self._separator not in (",", NO_SEPARATOR):
            layout.append(f"delim={self._separator!r}")
        if skipped := self._top.header.number - 1:
            layout.append(f"skip={skipped}")
        return layout + found


def column_doubts(column: Column) -> ColumnDoubts:
    """Return a column's doubts in the form stored for scripts, without redundant ones."""
    doubts = [*column.doubts, *codes_among_numbers(column)]
    if column.doubt("number_signs"):  # no separator option can parse these numbers
        doubts = [each for each in doubts if each["kind"] != "number_separators"]
    name, kind = masked_name(column.name), type_of(column.tally)
    return ColumnDoubts(name=name, place=column.place, type=kind, doubts=doubts)


def decoded(name: str) -> str:
    """Return a column's name as pandas will decode it, using the recommended encoding."""
    if text.is_unicode(name):
        return name
    return name.encode(errors="surrogateescape").decode(LIKELIEST_ENCODING, errors="replace")
