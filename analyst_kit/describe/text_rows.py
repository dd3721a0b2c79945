"""Streams a text table's rows in batches, and notes the lines that do not fit its header.

Arrow parses each chunk in which every line is one whole row. The csv module parses any other
chunk, since Arrow cannot say on which line a row begins.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.csv as arrow_csv  # type: ignore[import-untyped]

from . import grid, text
from .doubts import Doubt
from .grid import Row, TableTop
from .profile.batches import MOST_COLUMNS, Batch, text_array, transposed
from .wording import counted

FEWEST_CHARACTERS = 2_000_000  # in a chunk
CHARACTERS_FOR_A_COLUMN = 20_000  # each column of a batch has a fixed cost
LONGEST_FIELD = 10_000_000
MOST_WIDTHS_NAMED = 3
MOST_LINES_KEPT = 11  # for each width: one more than the advice ever lists


class TextRows:
    """The rows below a text table's header, and the irregularities found in them.

    The counts and flags are complete only once `batches` has been exhausted.
    """

    def __init__(self, path: Path, lines: list[str], separator: str, top: TableTop) -> None:
        self._path = path
        self._separator = separator
        self._blank_row = re.compile(rf'\n[\s"{re.escape(separator)}]*\n')
        self.skips_spaces = has_spaces_after_separators(lines, separator, top)
        header = self._reader(f"{line}\n" for line in lines[top.header.number - 1 :])
        self.header: list[str] = next(header)
        # The number of lines consumed so far, starting with those above the first data row.
        self._line = top.header.number - 1 + (0 if top.may_be_headless else header.line_num)
        self.has_line_breaks = header.line_num > 1
        widths = Counter(len(row.cells) for row in top.data if len(row.cells) > 1)
        self._usual_width = max(widths, key=widths.__getitem__, default=len(self.header))
        self.has_row_names = has_row_names(top)
        self.width = len(self.header) + self.has_row_names
        self.widths: Counter[int] = Counter()
        self.lines_by_width: dict[int, list[int]] = {}
        self.bare_rows = 0  # with separators and nothing else
        self.open_quote = 0  # the line of the row with an unclosed quote, or 0
        self._quotes_text = quotes_all_text(lines, separator, top)
        self._has_quoted_na = False
        self.has_bad_bytes = False
        self.is_whole = True

    def batches(self) -> Iterator[Batch]:
        size = max(FEWEST_CHARACTERS, min(self.width, MOST_COLUMNS) * CHARACTERS_FOR_A_COLUMN)
        with text.open_text(self._path) as file, long_fields():
            for _ in islice(file, self._line):
                pass
            while self.is_whole and (chunk := self._next_chunk(file, size)):
                batch = self._regular_rows(chunk) or self._irregular_rows(chunk, file)
                if batch.numbers:
                    yield batch

    def _next_chunk(self, file: IO[str], size: int) -> str:
        """Read the next chunk of whole lines. NUL padding or an overlong line ends the reading."""
        start = file.read(size)
        rest = file.readline(LONGEST_FIELD)
        chunk, padding, _ = (start + rest).partition(text.PADDING)
        if padding or len(rest) == LONGEST_FIELD:
            self.is_whole = False
            chunk = chunk[: chunk.rfind("\n") + 1]
        self._has_quoted_na |= self._quotes_text and '"NA"' in chunk
        if not text.is_unicode(chunk):
            self.has_bad_bytes = True
            chunk = text.escape_bad_bytes(chunk)
        return chunk and chunk.removesuffix("\n") + "\n"

    def _regular_rows(self, chunk: str) -> Batch | None:
        """Parse a chunk with Arrow. Return None unless each line is one row of the usual width."""
        last_line = chunk[chunk.rfind("\n", 0, -1) + 1 :]
        is_short = self._usual_width < self.width
        if is_short or self.skips_spaces or last_line.count('"') % 2:
            return None
        if self._blank_row.search(f"\n{chunk}"):
            return None
        data = chunk.encode()
        names = [str(place) for place in range(self._usual_width)]
        wanted = names[: min(self.width, MOST_COLUMNS)]
        try:
            pa.enable_signal_handlers(False)  # they would leave a thread and a pipe in a script
            table = arrow_csv.read_csv(
                pa.py_buffer(data),
                arrow_csv.ReadOptions(column_names=names, block_size=len(data), use_threads=False),
                arrow_csv.ParseOptions(delimiter=self._separator, newlines_in_values=True),
                arrow_csv.ConvertOptions(
                    column_types=dict.fromkeys(wanted, pa.string()), include_columns=wanted
                ),
            )
        except pa.ArrowInvalid:
            return None
        if table.num_rows != chunk.count("\n"):
            return None
        numbers = range(self._line + 1, self._line + 1 + table.num_rows)
        self._line += table.num_rows
        self._note_width(self._usual_width, numbers)
        return Batch([column.combine_chunks() for column in table.columns], numbers)

    def _irregular_rows(self, chunk: str, file: IO[str]) -> Batch:
        """Parse a chunk with the csv module, reading further if its last row is unfinished."""
        rows = []
        for row in self._parse(chunk, file):
            if not "".join(map(str, row.cells)).strip():
                self.bare_rows += len(row.cells) > 1
                continue
            self._note_width(len(row.cells), range(row.number, row.number + 1))
            if len(row.cells) > 1 or self.width == 1:
                rows.append(row)
        columns = transposed(rows, min(self.width, MOST_COLUMNS)) if rows else []
        return Batch([*map(text_array, columns)], [row.number for row in rows])

    def _parse(self, chunk: str, file: IO[str]) -> Iterator[Row]:
        def note_open_quote() -> Iterator[str]:
            """Record an unclosed quote. Only then does the parser read past the last line."""
            self.open_quote = self._line + 1
            yield from ()

        before, count = self._line, chunk.count("\n")
        further = map(text.escape_bad_bytes, file)
        reader = self._reader(chain(io.StringIO(chunk), further, note_open_quote()))
        while reader.line_num < count:
            try:
                row = Row(self._line + 1, next(reader))
            except csv.Error:  # a field of millions of characters
                self.open_quote = self._line + 1
                self.is_whole = False
                return
            self._line = before + reader.line_num
            self.has_line_breaks |= self._line > row.number
            yield row

    def _reader(self, lines: Iterable[str]) -> Any:
        return csv.reader(lines, delimiter=self._separator, skipinitialspace=self.skips_spaces)

    def _note_width(self, width: int, lines: range) -> None:
        self.widths[width] += len(lines)
        kept = self.lines_by_width.setdefault(width, [])
        kept += lines[: MOST_LINES_KEPT - len(kept)]

    def is_na_missing(self) -> bool:
        """Return whether the file quotes its text but never NA, as R writes missing values."""
        return self._quotes_text and not self._has_quoted_na

    def has_slips(self) -> bool:
        """Return whether the rows differ in width, so that a cell may be in the wrong column."""
        return len(self.widths.keys() - {1}) > 1

    def notes(self) -> list[int]:
        """Return the numbers of the first lines with no separator, in a multi-column table."""
        return self.lines_by_width.get(1, []) if self.width > 1 else []

    def doubts(self) -> Iterator[Doubt]:
        """Yield doubts for rows whose width differs from the header's, and for an open quote."""
        fields = len(self.header)
        others = [each for each in self.widths.most_common() if each[0] != fields]
        for width, rows in others[:MOST_WIDTHS_NAMED]:
            lines = self.lines_by_width[width]
            said = f"{counted(rows, 'row')} with {width} fields and not {fields}"
            if width == 1:
                said = f"not counted: {counted(rows, 'line')} with no separator"
            said += f", the first on line {lines[0]}"
            yield Doubt(kind="row_width", text=said, rows=rows, lines=lines, fields=width)
        if line := self.open_quote:
            said = f"the row on line {line} runs to the end: is a quote left open?"
            yield Doubt(kind="open_quote", text=said, rows=1, lines=[line])


@contextmanager
def long_fields() -> Iterator[None]:
    """Raise the csv module's field size limit, and then restore it, since a script shares it."""
    usual = csv.field_size_limit(LONGEST_FIELD)
    try:
        yield
    finally:
        csv.field_size_limit(usual)


def has_spaces_after_separators(lines: list[str], separator: str, top: TableTop) -> bool:
    """Return whether the first rows have a space after each separator, as people type them."""
    first = [lines[row.number - 1] for row in top.data[:2] or [top.header]]
    rows = csv.reader(first, delimiter=separator)
    cells = [cell for row in rows for cell in row[1:] if cell]
    return bool(cells) and all(cell.startswith(" ") for cell in cells)


def quotes_all_text(lines: list[str], separator: str, top: TableTop) -> bool:
    """Return whether the first data row quotes a cell that needs no quotes."""
    return any(
        f'"{cell}"' in lines[row.number - 1].split(separator)
        for row in top.data[:1]
        for cell in grid.cell_texts(row)
    )


def has_row_names(top: TableTop) -> bool:
    """Return whether each row has one more filled field than the header, as R writes them."""
    widths = {len(grid.cell_texts(row)) for row in top.data}
    stored = {len(row.cells) for row in top.data}
    return stored == {len(top.header.cells) + 1} and stored <= widths
