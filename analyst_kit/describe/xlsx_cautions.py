"""Finds an .xlsx sheet's error cells, uncalculated formulas, hidden cells and percentages.

It parses the XML itself, since neither workbook library reports these in little memory.
"""

import re
from collections import UserString, defaultdict
from string import digits
from xml.etree.ElementTree import Element
from xml.parsers import expat
from zipfile import ZipFile

from _analyst_kit.excel.xlsx import TRUE, WorkbookIndex, formula_lacks_value, parse_part, shape_of

from .wording import counted, cut

MOST_BYTES = 100_000_000  # a sheet with more XML than this is not scanned whole
START_BYTES = 10_000_000  # how much of such a sheet is scanned
CHUNK_BYTES = 1_000_000
MOST_NAMED = 5
BUILT_IN_PERCENTAGES = {"9", "10"}
LITERALS = re.compile(r'"[^"]*"|\\.')


class UnreadableCell(UserString):
    """A marker for a cell that the libraries would give as empty, or as a false 0."""


NO_VALUE = UnreadableCell("(formula)")


class SheetScan:
    """One sheet's extent, hidden rows and columns, and odd cells, noted in a pass over its XML."""

    def __init__(self, percent_styles: set[str], is_uncalculated: bool) -> None:
        self.is_whole = True
        self.rows = 0
        self.columns: set[str] = set()  # the letters of the columns with a value
        # By row and then by column.
        self.unreadable: defaultdict[int, dict[int, UnreadableCell]] = defaultdict(dict)
        self._percent_styles = percent_styles
        self._is_uncalculated = is_uncalculated
        self._hidden_rows: list[str] = []
        self._hidden_columns: list[str] = []
        self._errors: list[str] = []
        self._valueless: list[str] = []
        self._suspects: list[
            tuple[str, int, str | None]
        ] = []  # possibly valueless formulas: cell, row, and shape if the value is 0
        self._shapes_with_results: set[str] = set()
        self._formula = ""
        self._percentages: set[str] = set()
        self._cell: dict[str, str] = {}
        self._cells_in_row = 0
        self._has_formula = False
        self._text: list[str] = []

    def read(self, archive: ZipFile, part: str) -> None:
        """Parse the sheet's XML and note what it holds, or only its start if it is very large."""
        self.is_whole = archive.getinfo(part).file_size <= MOST_BYTES
        parser = expat.ParserCreate()
        parser.StartElementHandler = self._start
        parser.EndElementHandler = self._end
        parser.CharacterDataHandler = self._text.append
        with archive.open(part) as file:
            for _ in range((MOST_BYTES if self.is_whole else START_BYTES) // CHUNK_BYTES):
                parser.Parse(file.read(CHUNK_BYTES))
        for place, row, shape in self._suspects:
            if shape not in self._shapes_with_results:
                self._valueless.append(place)
                self.unreadable[row].setdefault(column_index(place.rstrip(digits)), NO_VALUE)

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        tag = name.rpartition(":")[2]
        if tag == "c":
            self._cell = attributes
            self._cells_in_row += 1
            self._has_formula = False
            self._text.clear()
        elif tag == "f":
            self._text.clear()
            self._has_formula = True
        elif tag == "row":
            self.rows = int(attributes.get("r", self.rows + 1))
            self._cells_in_row = 0
            if attributes.get("hidden") in TRUE:
                self._hidden_rows.append(str(self.rows))
        elif tag == "col" and attributes.get("hidden") in TRUE:
            columns = range(int(attributes["min"]) - 1, int(attributes["max"]))
            self._hidden_columns += map(column_letters, columns)

    def _end(self, name: str) -> None:
        tag = name.rpartition(":")[2]
        if tag == "f":
            self._formula = "".join(self._text)
            self._text.clear()
        elif tag == "c":
            self._note_cell("".join(self._text).strip())

    def _note_cell(self, value: str) -> None:
        """Record the cell just parsed if it is an error, a percentage or a valueless formula."""
        place = self._cell.get("r") or f"{column_letters(self._cells_in_row - 1)}{self.rows}"
        kind = self._cell.get("t", "n")
        column = place.rstrip(digits)
        if value or self._has_formula:
            self.columns.add(column)
        if self._has_formula and formula_lacks_value(
            value, is_text=kind == "str", is_uncalculated=self._is_uncalculated
        ):
            self._suspects.append((place, self.rows, shape_of(self._formula) if value else None))
        elif self._has_formula and self._is_uncalculated:
            self._shapes_with_results.add(shape_of(self._formula))
        if kind == "e":
            self._errors.append(f"{place} {value}")
            self.unreadable[self.rows][column_index(column)] = UnreadableCell(value)
        elif value and kind == "n" and self._cell.get("s") in self._percent_styles:
            self._percentages.add(column)

    def cautions(self) -> list[str]:
        """Return a phrase for each kind of finding, which names the first few places."""
        hidden_columns = [column for column in self._hidden_columns if column in self.columns]
        percentages = sorted(self._percentages, key=column_index)
        found = [
            (self._valueless, "formula", " with no stored value, read as empty or 0"),
            (self._errors, "error cell", ", read as empty"),
            (self._hidden_rows, "hidden row", ", read like any other"),
            (hidden_columns, "hidden column", ""),
            (percentages, "column", " with percentages, where 5% is read as 0.05"),
        ]
        said = [
            f"{counted(len(places), noun)}{effect} ({first_few(places)})"
            for places, noun, effect in found
            if places
        ]
        return said if self.is_whole else [*said, f"only {self.rows:,} rows were checked"]


class Scanner:
    """A scanner for the sheets of one .xlsx, with the index and the styles that they share."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        self._index = WorkbookIndex(archive)
        self._percent_styles = percent_styles(parse_part(archive, "xl/styles.xml"))

    def scan(self, sheet_name: str) -> SheetScan | None:
        """Scan the named sheet's XML. Return None if the workbook lists no XML for that sheet."""
        if sheet_name not in self._index.sheet_parts:
            return None
        scan = SheetScan(self._percent_styles, self._index.is_uncalculated)
        scan.read(self._archive, self._index.sheet_parts[sheet_name])
        return scan


def percent_styles(styles: Element) -> set[str]:
    """Return the numbers of the cell styles that display a percentage."""
    formats = BUILT_IN_PERCENTAGES | {
        each.get("numFmtId")
        for each in styles.iterfind("{*}numFmts/{*}numFmt")
        if "%" in LITERALS.sub("", each.get("formatCode", ""))
    }
    cell_styles = enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
    return {str(number) for number, style in cell_styles if style.get("numFmtId") in formats}


def first_few(places: list[str]) -> str:
    named = ", ".join(cut(place, 30) for place in places[:MOST_NAMED])
    return named + (", …" if len(places) > MOST_NAMED else "")


def column_letters(column: int) -> str:
    """Return a column's letters from its index: A for 0, and AA for 26."""
    before, place = divmod(column, 26)
    return (column_letters(before - 1) if before else "") + chr(ord("A") + place)


def column_index(name: str) -> int:
    """Return a column's index from its letters: 0 for A, and 26 for AA."""
    return (column_index(name[:-1]) + 1) * 26 + ord(name[-1]) - ord("A") if name else -1
